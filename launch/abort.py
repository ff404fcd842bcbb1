"""Ends the whole MPI job when one rank fails.

Left alone, a failing rank waits in MPI_Finalize for peers that are waiting for it.
"""

import atexit
import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator

from .mpi_world import mpi_is_running, start_mpi
from .world import LaunchError

# Peers often fail for the same reason. This lets them report it and drain their GPUs.
_GRACE_SECONDS = 1.0

_exits: list[SystemExit] = []


@contextlib.contextmanager
def whole_program() -> Iterator[None]:
    """Wrap a program in this so that `sys.exit(1)` fails the job too. Python has no hook for it."""
    try:
        yield
    except SystemExit as ending:
        _exits.append(ending)
        raise


@atexit.register
def _abort_if_failed() -> None:
    status = _exit_status()
    if status and _hydra_is_listening():
        # MPICH's launcher overlooks a rank that fails before MPI_Init, where its peers then wait.
        with contextlib.suppress(LaunchError):
            start_mpi()
    if status and mpi_is_running():
        from mpi4py.run import set_abort_status

        # mpi4py acts on this once the interpreter has shut down, in place of MPI_Finalize.
        set_abort_status(status)
        time.sleep(_GRACE_SECONDS)


def _hydra_is_listening() -> bool:
    with contextlib.suppress(KeyError, ValueError, OSError):
        channel = int(os.environ["PMI_FD"])
        # A rank's subprocess inherits the variable but not the socket, and may reuse its number.
        inherited = os.get_inheritable(channel) and stat.S_ISSOCK(os.fstat(channel).st_mode)
        return inherited and "MPI_LOCALRANKID" in os.environ
    return False


def _exit_status() -> int:
    if _exits:
        code = _exits[-1].code
        return code % 256 if isinstance(code, int) else int(code is not None)
    # An excepthook could be displaced by another, so read what the interpreter left behind.
    traceback = getattr(sys, "last_traceback", None)
    # Prompts and test runners set this too, for exceptions that they survived.
    return int(traceback is not None and not traceback.tb_frame.f_back and not hasattr(sys, "ps1"))
