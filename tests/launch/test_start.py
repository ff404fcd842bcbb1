"""Starting ranks, ending them, and the command line that does so."""

import json
import signal

import pytest

from distgemm.launch import LaunchError
from distgemm.launch.launchers import find_launcher
from tests.ranks import (
    LAUNCHERS,
    PROGRAMS,
    eventually,
    run_python,
    run_ranks,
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


def test_a_rank_that_finishes_first_does_not_end_the_job(tmp_path):
    result = run_ranks(2, [FAILURE, "succeed", tmp_path], launcher="mpi", timeout=60)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "0.finished").exists()


@pytest.mark.parametrize(
    ("launcher", "number"),
    [("mpi", signal.SIGINT), ("mpi", signal.SIGKILL), ("torch", signal.SIGTERM)],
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


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_arguments_reach_the_script_untouched(tmp_path, launcher, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    result = distgemm("run", "-n", 3, "--launcher", launcher, REPORT, tmp_path, *AWKWARD_ARGUMENTS)
    assert result.returncode == 0, result.stderr
    for rank in range(3):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert report["arguments"] == AWKWARD_ARGUMENTS
        assert int(report["environment"]["OMP_NUM_THREADS"]) >= 1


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
