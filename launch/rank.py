"""What `distgemm run` starts on each MPI rank: `python -m mpi4py`, with torchrun's variables."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from .abort import whole_program
from .environment import DERIVED_VARIABLE
from .hosts import physical_host_id
from .mpi_world import MpiWorld

_TIMEOUT = 300.0


@contextlib.contextmanager
def _torch_variables() -> Iterator[None]:
    """This starts MPI, so the launcher also notices a crash in a script that never uses MPI."""
    with socket.socket() as reservation:
        # Bound but not listening: nobody else is given the port, and torch can still take it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        own = physical_host_id(), socket.gethostname(), reservation.getsockname()[1]
        with contextlib.closing(MpiWorld(None, _TIMEOUT)) as world:
            replies = world.exchange(json.dumps(own).encode(), _TIMEOUT)
        hosts, names, ports = zip(*map(json.loads, replies), strict=True)
        neighbours = hosts.count(own[0])
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1" if neighbours == world.size else names[0])
        os.environ.setdefault("MASTER_PORT", str(ports[0]))
        os.environ.update(
            {DERIVED_VARIABLE: "1"},
            RANK=str(world.rank),
            WORLD_SIZE=str(world.size),
            LOCAL_RANK=str(world.local_rank),
            LOCAL_WORLD_SIZE=str(neighbours),
        )
        yield


def main() -> None:
    with whole_program(), _torch_variables():
        from mpi4py import run

        # As in plain Python: the first entry is the program's, and `__file__` is absolute.
        sys.path.insert(0, str(Path.cwd()))
        if not sys.argv[1].startswith("-"):
            sys.argv[1] = str(Path(sys.argv[1]).absolute())
        run.main()


if __name__ == "__main__":
    main()
