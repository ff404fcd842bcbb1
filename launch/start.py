"""Starts the ranks of a Python program on this host."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from .children import run_child
from .environment import placement
from .gpus import visible_gpus
from .launchers import find_launcher
from .mps import private_mps
from .world import LaunchError

# Launchers take some of a program's arguments for their own: `--n` under torchrun, `:` under
# mpiexec. So the command travels in the environment, and each rank's shell turns into it.
_COMMAND_VARIABLE = "DISTGEMM_RANK_COMMAND"
_RUN_COMMAND = ("/bin/sh", "-c", f'eval "exec ${_COMMAND_VARIABLE}"')


def start_ranks(
    count: int,
    arguments: Sequence[str],
    *,
    launcher: str | None = None,
    environment: Mapping[str, str] | None = None,
    use_gpus: bool = True,
) -> int:
    """Run `python *arguments` on `count` ranks, and return the job's exit status.

    Args:
        count: The number of ranks. More ranks than GPUs share them, under MPS.
        arguments: A script or `-m module`, and its arguments.
        launcher: "mpi" or "torch". By default MPI where it works, and otherwise torchrun.
        environment: Variables to set on top of this process's own.
        use_gpus: False hides every GPU from the ranks.
    """
    if count < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {count}")
    if isinstance(arguments, str) or not arguments:
        raise ValueError(f"arguments must be a list that names a program, not {arguments!r}")
    if (place := placement()) is not None:
        raise LaunchError(f"cannot start ranks from within a rank ({place.size_variable} is set)")

    variables = {**_defaults(count), **os.environ, **(environment or {})}
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        variables.pop(name, None)  # they would be those of another job
    _keep_checkout_importable(variables)
    if not use_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    family, command, launcher_defaults = find_launcher(launcher, count, variables)
    variables = launcher_defaults | variables
    variables[_COMMAND_VARIABLE] = shlex.join(_rank_command(family, arguments))

    gpus = visible_gpus(variables)
    with contextlib.ExitStack() as stack:
        if 0 < len(gpus) < count:
            variables = stack.enter_context(private_mps(variables, gpus))
        return run_child([*command, *_RUN_COMMAND], variables)


def become_rank(family: str, arguments: Sequence[str]) -> NoReturn:
    """Turn this process, which a launcher of that family started, into `python *arguments`."""
    variables = dict(os.environ)
    _keep_checkout_importable(variables)
    os.execve(sys.executable, _rank_command(family, arguments), variables)


def _rank_command(family: str, arguments: Sequence[str]) -> list[str]:
    # distgemm's own programs end a failed job themselves, and need no variables.
    is_ours = re.match(r"-m distgemm\b", shlex.join(arguments))
    if family == "mpi" and not is_ours:
        return [sys.executable, "-P", "-m", f"{__package__}.rank", *arguments]
    return [sys.executable, *arguments]


def _defaults(count: int) -> dict[str, str]:
    # Otherwise every rank starts a thread for every core.
    defaults = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count))}
    if os.isatty(1):
        # Ranks may write to a pipe, where Python would hold their output back until they exit.
        defaults["PYTHONUNBUFFERED"] = "1"
    return defaults


def _keep_checkout_importable(variables: dict[str, str]) -> None:
    """If we were imported from the working folder, a script elsewhere would not find us."""
    root = Path(__file__).absolute().parents[2]
    if root == Path(sys.path[0]).absolute():
        variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [variables.get("PYTHONPATH"), str(root)])
        )
