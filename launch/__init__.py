"""How ranks start and find each other. MPI and torch are imported only when they are used."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from . import abort as abort  # its exit handler must be there even if a rank never connects
from .environment import launched_rank, launched_size, placement
from .mpi_world import MpiWorld, mpi_is_running
from .world import LaunchError, RanksAbsent, SingleWorld, World

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch.distributed import ProcessGroup

__all__ = [
    "LaunchError",
    "RanksAbsent",
    "SingleWorld",
    "World",
    "connect",
    "launched_rank",
    "launched_size",
]


def connect(
    *, comm: Intracomm | None = None, process_group: ProcessGroup | None = None, timeout: float
) -> World:
    """Join the other ranks, all of which must call this within `timeout` seconds.

    They are those of `comm` or `process_group` if one is given, else those of the program's own
    torch.distributed, else those that the launcher started, else this process alone.
    """
    if comm is not None and process_group is not None:
        raise ValueError("pass comm or process_group, not both")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if comm is not None:
        return MpiWorld(comm, timeout)
    if process_group is not None or _program_initialised_torch():
        from .torch_world import from_process_group

        return from_process_group(process_group, timeout)
    place = placement()
    if place is None:
        return MpiWorld(None, timeout) if mpi_is_running() else SingleWorld()
    if place.launcher == "torch":
        from .torch_world import from_launcher

        return from_launcher(place, timeout)
    return MpiWorld(None, timeout)


def _program_initialised_torch() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return False
    from .mesh import default_group_is_ours

    # A default group made for a mesh may cover only part of the job.
    return not default_group_is_ours()
