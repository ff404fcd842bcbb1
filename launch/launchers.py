"""Finds a launcher that works here, and knows how each one is told to start local ranks."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .world import LaunchError

_FAMILIES = {
    "mpi": "mpi",
    "mpirun": "mpi",
    "mpiexec": "mpi",
    "torch": "torch",
    "torchrun": "torch",
}
# Debian installs several MPIs side by side, under suffixed names.
_MPI_PROGRAMS = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra")
_PRINT_MPI_LIBRARY = (
    "import mpi4py; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; print(MPI.Get_library_version())"
)
_PROBE_TIMEOUT = 60.0


class Launcher(NamedTuple):
    """A command to put before the program, and defaults for the environment."""

    family: str  # "mpi" or "torch"
    command: list[str]
    defaults: dict[str, str]


def find_launcher(name: str | None, count: int, environment: Mapping[str, str]) -> Launcher:
    """The named launcher. With no name, MPI's if it suits mpi4py, and otherwise torchrun."""
    if name is not None and name not in _FAMILIES:
        raise ValueError(f"launcher must be 'mpi' or 'torch', not {name!r}")
    if name is None or _FAMILIES[name] == "mpi":
        try:
            return _mpi_launcher(count, environment)
        except LaunchError:
            if name is not None:
                raise
    script = str(Path(__file__).with_name("torchrun.py"))
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", "--no-python"]
    return Launcher("torch", [sys.executable, "-P", script, *options], {})


def _mpi_launcher(count: int, environment: Mapping[str, str]) -> Launcher:
    """Another MPI's launcher would start `count` lone jobs, so match it to mpi4py's library."""
    library = _output([sys.executable, "-c", _PRINT_MPI_LIBRARY], environment)
    if not library:
        raise LaunchError(
            "mpi4py cannot load an MPI library: install Open MPI or MPICH (`pip install mpich`), "
            "or use the torch launcher"
        )
    is_open_mpi = "Open MPI" in library
    for program in _mpi_programs(environment):
        version = _output([program, "--version"], environment)
        if is_open_mpi and ("Open MPI" in version or "OpenRTE" in version):
            return _open_mpi(program, count, environment)
        if not is_open_mpi and ("HYDRA" in version or "Intel(R) MPI" in version):
            local = ["-launcher", "fork", "-hosts", "localhost"]
            return Launcher("mpi", [program, *local, "-n", str(count)], {})
    raise LaunchError(
        f"mpi4py loads {'Open MPI' if is_open_mpi else 'MPICH'}, but its mpiexec is neither "
        "beside Python nor on PATH: add it to PATH, or use the torch launcher"
    )


def _open_mpi(program: str, count: int, environment: Mapping[str, str]) -> Launcher:
    # Unbound, because Open MPI would pin each rank, with all its threads, to one core.
    command = [program, "--host", f"localhost:{count}", "--oversubscribe", "--bind-to", "none"]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    # Containers forbid the cross-process reads that this mechanism needs.
    defaults = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    if count > len(os.sched_getaffinity(0)):
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if shutil.which("ssh", path=environment.get("PATH")) is None:
        # Open MPI insists on finding a remote shell, although local ranks never use it.
        defaults["OMPI_MCA_plm_rsh_agent"] = "/bin/false"
    return Launcher("mpi", [*command, "-n", str(count)], defaults)


def _mpi_programs(environment: Mapping[str, str]) -> Iterator[str]:
    # A wheel's mpiexec lies beside Python, which is not on PATH until the environment is activated.
    for folder in (str(Path(sys.executable).parent), *os.get_exec_path(environment)):
        for name in _MPI_PROGRAMS:
            if program := shutil.which(name, path=folder):
                yield program


def _output(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """What `command` prints, or nothing if it fails."""
    try:
        return subprocess.check_output(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PROBE_TIMEOUT,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
