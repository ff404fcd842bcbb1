"""Tells which ranks share a host."""

import contextlib
import os
import socket
from pathlib import Path

_POSING = "#distgemm-process-"


def host_id() -> str:
    """A name that is equal for processes that can share memory and Unix sockets.

    NCCL_HOSTID overrides it, as in NCCL, so that one machine can stand in for several.
    """
    return os.environ.get("NCCL_HOSTID", "").partition(_POSING)[0] or physical_host_id()


def pose_as_a_host() -> None:
    """Makes NCCL take this process for a host of its own. `host_id` stays what it was."""
    os.environ["NCCL_HOSTID"] = f"{host_id()}{_POSING}{os.getpid()}"


def physical_host_id() -> str:
    """The same name, whatever NCCL_HOSTID says."""
    # A host name alone is not enough: containers share names across machines, and containers on
    # one machine may each have their own abstract sockets and shared memory.
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(str(Path("/proc/self/ns/net").readlink()))
    with contextlib.suppress(OSError):
        parts.append(str(Path("/dev/shm").stat().st_dev))
    return "/".join(parts)
