"""What a launcher tells each process through environment variables."""

import os
from typing import NamedTuple

from .world import LaunchError

# Set where torchrun's variables only repeat what an MPI launcher said.
DERIVED_VARIABLE = "DISTGEMM_RANK_FROM_MPI"


class Placement(NamedTuple):
    """Where a launcher put this process. `size_variable` says who claims so, for messages."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    size_variable: str


class _Convention(NamedTuple):
    launcher: str
    marker: str
    rank: str
    size: str
    local_rank: str


# Launchers nest, as in `srun torchrun`, and the inner one counts. Those that run inside come first.
_CONVENTIONS = (
    _Convention("torch", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    _Convention(
        "mpi",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    _Convention("mpi", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Convention("torch", "MASTER_ADDR", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    # Not SLURM_NTASKS: a batch script has that too, though it is one process.
    _Convention("mpi", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    _Convention("mpi", "PMI_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK"),
)


def placement() -> Placement | None:
    """This process's place in its job, or None if no launcher started it."""
    for names in _CONVENTIONS:
        if not all(os.environ.get(name) for name in (names.marker, names.rank, names.size)):
            continue
        if names.marker == "MASTER_ADDR" and DERIVED_VARIABLE in os.environ:
            continue
        rank, size = _integer(names.rank), _integer(names.size)
        if not 0 <= rank < size:
            raise LaunchError(f"{names.rank}={rank} is not a rank of {names.size}={size}")
        if size == 1 and names.marker == "SLURM_STEP_ID":
            # A one-task step is how people get a shell on a node, to start ranks from there.
            return None
        local_rank = _integer(names.local_rank) if os.environ.get(names.local_rank) else None
        return Placement(names.launcher, rank, size, local_rank, names.size)
    return None


def launched_size() -> int | None:
    """The number of ranks that the launcher started, or None without a launcher."""
    place = placement()
    return None if place is None else place.size


def launched_rank() -> int | None:
    """This process's rank according to the launcher, or None without a launcher."""
    place = placement()
    return None if place is None else place.rank


def _integer(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise LaunchError(f"{variable}={os.environ[variable]!r} is not an integer") from None
