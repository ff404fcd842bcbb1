"""Starts real ranks for tests, from an installed package or a bare checkout."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "tests" / "programs"
STARTUP = ROOT / "tests" / "startup"
LAUNCHERS = ("mpi", "torch")

# start_ranks runs in a child, so that the job's output can be captured and its time limited.
_START = """
import json, sys
from distgemm.launch.start import start_ranks
sys.exit(start_ranks(**json.loads(sys.argv[1])))
"""
_MPIEXEC = """
import os, sys
from distgemm.launch.launchers import find_launcher
_, command, defaults = find_launcher("mpi", int(sys.argv[1]), os.environ)
os.execve(command[0], [*command, sys.executable, *sys.argv[2:]], defaults | os.environ)
"""


class Overrun(AssertionError):
    """A process was stopped at its time limit."""


def run_ranks(count, program, *, launcher=None, environment=None, timeout=300, gpus=False):
    """Run a script, or a list of arguments to python, on `count` ranks.

    Returns a CompletedProcess with text output. GPUs are hidden unless `gpus` is true.
    """
    arguments = [program] if isinstance(program, str | os.PathLike) else program
    request = {
        "count": count,
        "arguments": [str(argument) for argument in arguments],
        "launcher": launcher,
        "use_gpus": gpus,
    }
    return run_python(
        ["-c", _START, json.dumps(request)], environment=environment, timeout=timeout, gpus=gpus
    )


def run_under_mpiexec(count, arguments, **options):
    """A bare `mpiexec -n count python *arguments`, without `distgemm run`."""
    return run_python(["-c", _MPIEXEC, count, *arguments], **options)


def run_python(arguments, *, environment=None, timeout=300, gpus=False):
    """Run one plain python process. One that overruns fails the test, showing its output."""
    with start_python(arguments, environment=environment, gpus=gpus) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            stdout, stderr = _stop(process)
            raise Overrun(f"still running after {timeout} s:\n{stdout}\n{stderr}") from None
        except BaseException:
            _stop(process)
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def start_python(arguments, *, environment=None, gpus=False):
    """Start python with the checkout importable and its output piped."""
    variables = {**os.environ, **{name: str(value) for name, value in (environment or {}).items()}}
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT), variables.get("PYTHONPATH")])
    )
    if not gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def surviving_ranks(folder):
    def is_running(pid):
        try:
            return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return False

    return [path.stem for path in folder.glob("*.pid") if is_running(path.stem)]


def _stop(process):
    # SIGTERM first, so that start_ranks ends the ranks and any MPS daemon.
    process.terminate()
    try:
        return process.communicate(timeout=90)
    finally:
        process.kill()
