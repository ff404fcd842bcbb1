"""`distgemm run`: starts a Python program on several ranks."""

from pathlib import Path
from typing import Annotated

import typer

from ...launch.environment import placement
from ...launch.gpus import visible_gpus
from ...launch.start import become_rank, start_ranks

_RANKS_WITHOUT_GPUS = 2


def run(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="The script and its own arguments."),
    ],
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", help="How many ranks. Default: one per GPU, or else 2."),
    ] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT names a module, as in python -m.")
    ] = False,
    launcher: Annotated[
        str | None, typer.Option(help="mpi or torch. Default: mpi where it works.")
    ] = None,
) -> None:
    """Run a Python script on several ranks of this host."""
    if not module and not Path(program[0]).exists():
        raise ValueError(f"there is no script {program[0]!r}; to run a module, use -m")
    arguments = ["-m", *program] if module else program

    if (place := placement()) is not None:
        if ranks not in (None, place.size):
            raise ValueError(f"--ranks is {ranks}, but the launcher has started {place.size} ranks")
        become_rank(place.launcher, arguments)
    if ranks is None:
        ranks = len(visible_gpus()) or _RANKS_WITHOUT_GPUS
    raise typer.Exit(start_ranks(ranks, arguments, launcher=launcher))
