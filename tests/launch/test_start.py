"""Starting ranks, ending them, and the command line that does so."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from distgemm.launch import LaunchError
from distgemm.launch.launchers import find_launcher
from tests.ranks import (
    LAUNCHERS,
    PROGRAMS,
    eventually,
    run_python,
    run_ranks,
    run_under_mpiexec,
    start_python,
    surviving_ranks,
)

FAILURE = PROGRAMS / "launch_failure.py"
REPORT = PROGRAMS / "launch_report.py"
AWKWARD_ARGUMENTS = ["--m", "8", "--n=4", "-n", "9", ":", "--help", "--", "a  'b'", "$$HOME", ""]


def distgemm(*arguments, environment=None):
    return run_python(["-m", "distgemm", *arguments], environment=environment)


@pytest.mark.parametrize(
    ("launcher", "how", "status"),
    [
        ("mpi", "raise", 1),
        ("mpi", "raise-early", 1),
        ("mpi", "exit", 7),
        ("mpi", "exit-early", 7),
        ("mpi", "system-exit", 7),
        ("torch", "exit", 7),
    ],
)
def test_one_failing_rank_ends_the_job(tmp_path, launcher, how, status):
    result = run_ranks(2, [FAILURE, how, tmp_path], launcher=launcher, timeout=60)
    assert result.returncode == status, result.stderr
    assert ("KeyError: 'the cause'" in result.stderr) == how.startswith("raise")
    assert (tmp_path / "1.cleaned").exists()
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)


def test_a_crash_before_the_script_uses_mpi_ends_the_job(tmp_path):
    result = run_ranks(2, [FAILURE, "crash-early", tmp_path], launcher="mpi", timeout=60)
    assert result.returncode != 0
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)


@pytest.mark.parametrize(
    ("prefix", "how", "status"),
    [
        ("", "raise", 1),
        ("", "raise-early", 1),
        ("-m mpi4py", "exit", 7),
        ("-m distgemm run", "exit", 7),
        ("-m distgemm run", "exit-early", 7),
    ],
)
def test_one_failing_rank_ends_the_job_of_the_users_own_mpiexec(tmp_path, prefix, how, status):
    result = run_under_mpiexec(2, [*prefix.split(), FAILURE, how, tmp_path], timeout=60)
    assert result.returncode == status, result.stderr
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)


def test_a_command_that_fails_on_one_rank_ends_the_job():
    program = """
import sys
from distgemm.launch import connect, launched_rank
from distgemm.tools.cli import main
sys.argv[1:] = ["run", "no-such-script.py"]
main() if launched_rank() else connect(timeout=600)
"""
    result = run_under_mpiexec(2, ["-c", program], timeout=60)
    assert result.returncode == 2, result.stderr


def test_exiting_is_left_as_python_made_it():
    program = """
import sys
before = sys.exit, dict(vars(SystemExit))
import distgemm
distgemm.launch.connect(timeout=60)
assert (sys.exit, dict(vars(SystemExit))) == before
"""
    result = run_under_mpiexec(2, ["-c", program])
    assert result.returncode == 0, result.stderr


def test_a_rank_that_finishes_first_does_not_end_the_job(tmp_path):
    result = run_ranks(2, [FAILURE, "succeed", tmp_path], launcher="mpi", timeout=60)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "0.finished").exists()


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("mpi", signal.SIGINT),
        ("mpi", signal.SIGTERM),
        ("mpi", signal.SIGKILL),
        ("torch", signal.SIGTERM),
    ],
)
def test_a_signal_ends_every_rank(tmp_path, launcher, number):
    command = ["-m", "distgemm", "run", "-n", 2, "--launcher", launcher, FAILURE, "hang", tmp_path]
    with start_python(command) as process:
        ready = eventually(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        process.send_signal(number)
        _, stderr = process.communicate(timeout=60)
    assert ready, stderr
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)
    segments = re.findall(r"/dev/shm/\S+", (tmp_path / "0.maps").read_text())
    assert eventually(lambda: not any(Path(name).exists() for name in segments), 10), segments


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_arguments_reach_the_script_untouched(tmp_path, launcher, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = os.path.relpath(REPORT)
    result = distgemm("run", "-n", 3, "--launcher", launcher, script, tmp_path, *AWKWARD_ARGUMENTS)
    assert result.returncode == 0, result.stderr
    for rank in range(3):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert report["arguments"] == AWKWARD_ARGUMENTS
        assert int(report["environment"]["OMP_NUM_THREADS"]) >= 1
        assert (report["file"], report["path"][0]) == (str(Path.cwd() / script), str(PROGRAMS))


_TORCH_SCRIPT = """
import os, sys, torch, torch.distributed as dist
from distgemm.launch import connect
world = connect(timeout=60)
assert world.launcher == "mpi"
dist.init_process_group("gloo")
assert dist.get_rank() == int(os.environ["LOCAL_RANK"]) == world.rank
assert dist.get_world_size() == int(os.environ["LOCAL_WORLD_SIZE"]) == 3
dist.all_reduce(total := torch.tensor(world.rank + 1))
sys.stdout.write(f"{total} at {os.environ['MASTER_ADDR']}\\n")
dist.destroy_process_group()
"""


def test_under_mpi_a_script_can_initialise_a_process_group(tmp_path):
    (script := tmp_path / "script.py").write_text(_TORCH_SCRIPT)
    stale = {"MASTER_ADDR": "127.0.0.2", "MASTER_PORT": "none"}
    result = distgemm("run", "-n", 3, "--launcher", "mpi", script, environment=stale)
    assert result.stdout.splitlines() == ["6 at 127.0.0.1"] * 3, result.stderr


def test_under_the_users_own_mpiexec_the_users_address_is_kept(tmp_path):
    command = ["-m", "distgemm", "run", REPORT, tmp_path]
    result = run_under_mpiexec(2, command, environment={"MASTER_ADDR": "127.0.0.2"})
    assert result.returncode == 0, result.stderr
    found = [json.loads(path.read_text())["environment"] for path in sorted(tmp_path.iterdir())]
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    assert [[variables[name] for name in names] for variables in found] == [
        [rank, "2", "127.0.0.2", found[0]["MASTER_PORT"]] for rank in "01"
    ]


def test_a_module_runs_with_the_users_thread_count(tmp_path):
    module = "tests.programs.launch_report"
    result = distgemm("run", "-m", module, tmp_path, "-m", environment={"OMP_NUM_THREADS": 5})
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "rank-1.json").read_text())
    assert (report["arguments"], report["environment"]["OMP_NUM_THREADS"]) == (["-m"], "5")


def test_under_a_launcher_run_starts_no_more_ranks(tmp_path):
    result = run_ranks(2, ["-m", "distgemm", "run", "--ranks", 2, REPORT, tmp_path])
    assert result.returncode == 0, result.stderr
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["rank-0", "rank-1"]


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["-n", 0, REPORT], {}, "at least 1, not 0"),
        (["no-such-script.py"], {}, "there is no script 'no-such-script.py'"),
        (["--launcher", "ssh", REPORT], {}, "launcher must be 'mpi' or 'torch'"),
        (["-n", 4, REPORT], {"PMI_RANK": 0, "PMI_SIZE": 2}, "is 4, but the launcher has started 2"),
    ],
)
def test_a_mistake_is_one_line_and_status_two(arguments, environment, message):
    result = distgemm("run", *arguments, environment=environment)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert message in line


def test_without_mpi_torchrun_is_the_default(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    environment = {"PYTHONPATH": str(tmp_path)}
    assert "--nproc-per-node=3" in find_launcher(None, 3, environment).command
    with pytest.raises(LaunchError, match="pip install mpich"):
        find_launcher("mpi", 3, environment)


@pytest.mark.parametrize(("option", "expected"), [("--help", "run"), ("--version", "distgemm 0.")])
def test_the_command_starts_without_torch(option, expected):
    result = run_python(["-X", "importtime", "-m", "distgemm", option])
    assert expected in result.stdout, result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "mpi4py"}
