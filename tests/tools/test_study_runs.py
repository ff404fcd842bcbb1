"""Studies on real ranks: kills, crashes, hangs, resuming, and a cluster's launcher."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from distgemm.tools.study import folder, journal, report
from distgemm.tools.study.layers import Layer
from distgemm.tools.study.points import points_of
from distgemm.tools.study.results import Method, Study
from tests.commands import assert_refused, output_of, run_command
from tests.ranks import ROOT, STARTUP, start_python

TINY = "--n 16 --k 24 --op gemm_reduce_scatter --iterations 1 --warmup-iterations 0 --rounds 2"
ON_CPU = f"{TINY} --backend cpu"

# Python runs this at start-up. The last of two ranks meets the fault that FAULTS gives for an M.
FAULTS = """
import json, os, sys, time
import tests.startup.sitecustomize  # which this file displaces
if "distgemm.tools.study.worker" in sys.orig_argv[:3] and sys.orig_argv[-1] == "2":
    from distgemm.tools.bench import job
    measure, faults = job.measure, json.loads(os.environ["FAULTS"])

    def faulty(case, group, *arguments):
        if group.rank == 1:
            exec(faults.get(str(case.m), ""))
        return measure(case, group, *arguments)

    job.measure = faulty
"""


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "can_plot", lambda: False)


@pytest.fixture
def inject(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    return lambda faults: monkeypatch.setenv("FAULTS", json.dumps(faults))


def rows_of(out):
    with (out / "results.csv").open() as file:
        return {(int(row["m"]), int(row["ranks"])): row for row in csv.DictReader(file)}


def assert_mentions(result, status, text):
    assert result.returncode == status, result.stderr
    assert text in result.stderr


def test_experts(tmp_path):
    flags = ON_CPU.replace("gemm_reduce_scatter", "experts --groups 4 --top-k 2")
    output_of(f"study --ranks 2 --m 8 {flags} --out {tmp_path}")
    row = rows_of(tmp_path)[8, 2]
    assert (row["op"], row["status"]) == ("experts", "ok"), row


def test_a_killed_study_resumes_and_gives_the_same_points(tmp_path, inject):
    out = tmp_path / "out"
    line = f"study --ranks 1,2 --m 8:32:8 {ON_CPU} --out {out}"
    inject({24: "time.sleep(600)"})
    with start_python(["-m", "distgemm", *line.split()]) as process:
        try:
            assert any("16x16x24 ranks=2" in progress for progress in process.stderr)
            assert_refused(line, "another study is running")
        finally:
            process.kill()
    before = folder.load(out).measured
    assert len(before) == 6

    inject({})
    resumed = run_command(line)
    assert resumed.returncode == 0, resumed.stderr
    assert "2 of 8 cases to measure" in resumed.stderr
    assert before.items() < folder.load(out).measured.items()
    rows = rows_of(out)
    assert rows.keys() == {(m, ranks) for m in (8, 16, 24, 32) for ranks in (1, 2)}
    for (_, ranks), row in rows.items():
        assert (row["status"], row["source"], row["backend"]) == ("ok", "measured", "cpu")
        assert (row["local_k"], bool(row["transfer_us"])) == (str(24 // ranks), ranks == 2)
        assert float(row["spread"]) > 0
    assert (out / "ranks.log").read_text().count("$ ") == 3
    assert {"hardware", "torch", "distgemm"} <= folder.load(out).environment.keys()

    assert_refused(f"{line} --rounds 3", "--rounds was 2 and is 3")
    assert_refused(f"{line} --ranks 2", "4 measurements that these flags leave out")
    elsewhere = tmp_path / "elsewhere.jsonl"
    elsewhere.write_text('{"version": 1, "environment": {"hardware": "another"}}\n')
    launcher = f"sh -c 'cp {elsewhere} {out}/journal.jsonl' {{ranks}}"
    assert_mentions(run_command(f'{line} --m 8:40:8 --start-with "{launcher}"'), 2, "is another")
    assert folder.load(out).measured.keys() == {
        case for case in folder.load(out).cases(projected=False) if case.m < 40
    }


def test_points_that_crash_or_raise_fail_and_the_study_goes_on(tmp_path, inject):
    inject({8: "os.kill(os.getpid(), 9)", 24: "raise MemoryError('no room')"})
    result = run_command(f"study --ranks 2 --m 8,16,24 {ON_CPU} --out {tmp_path}/out")
    assert_mentions(result, 1, "2 of 3 cases failed")
    rows = rows_of(tmp_path / "out")
    assert [row["status"] for row in rows.values()] == ["failed", "ok", "failed"]
    assert rows[24, 2]["error"] == "MemoryError: no room"
    assert "MemoryError: no room" in (tmp_path / "out" / "report.html").read_text()


def test_a_point_that_hangs_fails_and_its_ranks_are_ended(tmp_path, inject):
    inject({8: "time.sleep(600)"})
    result = run_command(f"study --ranks 2 --m 8 {ON_CPU} --timeout 0.5 --out {tmp_path}/out")
    assert_mentions(result, 1, "FAILED: no result within 0.5 s")
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert os.fsencode(tmp_path / "out") not in path.read_bytes()


def test_ranks_that_cannot_start_fail_their_points_until_they_are_retried(tmp_path):
    launcher = "sh -c 'echo no {ranks} nodes; exit 3'"
    line = f'study --ranks 2 --m 8,16 {TINY} --start-with "{launcher}" --out {tmp_path}'
    result = run_command(line)
    assert_mentions(result, 1, "could not start: the ranks ended with status 3: no 2 nodes")
    assert [row["status"] for row in rows_of(tmp_path).values()] == ["failed"] * 2
    assert_mentions(run_command(line), 1, "0 of 2 cases to measure")
    assert_mentions(run_command(f"{line} --retry"), 1, "2 of 2 cases to measure")


def test_an_interruption_fails_no_point(tmp_path):
    launcher = "sh -c 'kill -TERM $PPID; exec sleep 600' {ranks}"
    flags = ["study", "--ranks", "2", "--start-with", launcher, "--out", tmp_path]
    with start_python(["-m", "distgemm", *flags]) as process:
        assert "The same command resumes" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert {row["status"] for row in rows_of(tmp_path).values()} == {"pending"}


# It notes its options, refuses more nodes than the job has, and starts the tasks on this host.
SRUN = """#!/bin/sh
options=
while [ "$1" != "$PYTHON" ]; do
    case $1 in --nodes) nodes=$2 ;; --ntasks) tasks=$2 ;; esac
    options="$options $1"
    shift
done
echo $options >> "$0.log"
[ "$nodes" -le "$SLURM_JOB_NUM_NODES" ] || { echo "srun: error: too many nodes" >&2; exit 1; }
shift
exec "$PYTHON" -m distgemm run -n "$tasks" "$@"
"""


def test_the_slurm_script_starts_each_rank_count_with_srun(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    # sbatch runs a copy, under another name.
    script = tmp_path / "slurm script"
    script.write_bytes((ROOT / "launch" / "study.sbatch").read_bytes())
    (tmp_path / "matplotlib.py").write_text("raise ImportError('broken')")  # plots take seconds
    variables = os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT, STARTUP))),
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_JOB_NUM_NODES": "1",
    }
    flags = [*f"--ranks 2,4 --m 8 {ON_CPU} --out".split(), tmp_path / "my study"]
    result = subprocess.run(["sh", script, *flags], env=variables, capture_output=True, text=True)
    assert_mentions(result, 1, "srun: error: too many nodes")
    assert [row["status"] for row in rows_of(tmp_path / "my study").values()] == ["ok", "failed"]
    assert [line.split()[:6] for line in (tmp_path / "srun.log").read_text().splitlines()] == [
        ["--nodes", "1", "--ntasks", "2", "--ntasks-per-node", "2"],
        ["--nodes", "2", "--ntasks", "4", "--ntasks-per-node", "2"],
    ]


def run_one_rank(out, rig=None, **fields):
    """In this process, with a CPU group for any rig. Returns the rig opened, and the outcomes."""
    from distgemm import init
    from distgemm.tools.study import worker

    choices = {"schedules": ["auto"], "dtypes": ["float32"], "scalings": ["strong"]}
    points = points_of([Layer("", 8, 8, 8)], ops=[], measured=[1], projected=[], **choices)
    folder.save(out, Study(points, Method(rig, iterations=1, warmup_iterations=0), 0.7, **fields))
    with mock.patch(
        "distgemm.tools.bench.job._open_group", return_value=init(device="cpu")
    ) as opening:
        worker.main(out, 1)
    return opening.call_args.args[1], journal.read(out).outcomes


@pytest.mark.parametrize(
    ("rig", "opened", "source"), [("scaled", "scaled", "scaled rig"), ("paced", None, "measured")]
)
def test_one_rank_runs_on_the_rig_only_if_that_is_smaller(tmp_path, rig, opened, source):
    found, outcomes = run_one_rank(tmp_path, rig)
    assert found == opened
    assert [(case.op, outcome.source) for case, outcome in outcomes.items()] == [("gemm", source)]


def test_ranks_measure_nothing_on_other_hardware(tmp_path):
    assert run_one_rank(tmp_path, environment={"hardware": "another"}) == (None, {})


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["paced", "scaled"])
def test_a_study_on_a_rig(tmp_path, rig):
    output_of(f"study --rig {rig} --ranks 1,4 --shape 512x1024x1024 --rounds 1 --out {tmp_path}")
    rows = rows_of(tmp_path)
    assert (rows[512, 4]["status"], rows[512, 4]["source"]) == ("ok", f"{rig} rig")
    assert rows[512, 1]["status"] == "ok"
