"""No tool overwrites a file that it did not write, and the first release's files open whole."""

import json
import os
import shutil
import stat

import pytest

from distgemm import files
from distgemm.gemms.hopper import tuning
from distgemm.tools import machine
from distgemm.tools.study import comparison, folder, report, results
from tests.commands import assert_refused, output_of
from tests.ranks import ROOT

# Written by release 0.1.0. Of the study's plots one is kept, in its folder and in its page.
RELEASED = ROOT / "tests" / "data" / "release-0.1.0"
PROJECT = "study --project h100 -n 1,2 --shape 8x8x8 --out"
QUICK = "--iterations 1 --warmup-iterations 0 --rounds 2"
OWN = "region,sales\nnorth,12\n"
NAMES = ["results.csv", "report.html", "ranks.log", "journal.jsonl", "plots/throughput.png"]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "can_plot", lambda: False)


def contents(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("beside_a_study", [False, True])
@pytest.mark.parametrize("name", [*NAMES, "results.json"])
def test_a_study_leaves_the_users_file_intact(tmp_path, name, beside_a_study):
    if beside_a_study:
        output_of(f"{PROJECT} {tmp_path}")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(OWN)
    before = contents(tmp_path)
    assert_refused(f"{PROJECT} {tmp_path}", name)
    assert contents(tmp_path) | {tmp_path / ".lock": b""} == before | {tmp_path / ".lock": b""}


@pytest.mark.parametrize(
    ("source", "name"), [("bench.json", "results.json"), ("study/results.csv", "results.csv")]
)
def test_the_results_of_another_run_are_not_its_own(tmp_path, source, name):
    shutil.copy(RELEASED / source, tmp_path / name)
    assert_refused(f"{PROJECT} {tmp_path}", "did not write")
    assert (tmp_path / name).read_bytes() == (RELEASED / source).read_bytes()


@pytest.mark.usefixtures("no_plots")
def test_a_file_that_appears_while_measuring_is_kept_too(tmp_path):
    output_of(f"{PROJECT} {tmp_path}")
    (tmp_path / "results.csv").write_text(OWN)
    with pytest.raises(ValueError, match="did not write"):
        report.write_table(tmp_path, folder.load(tmp_path))


def test_a_released_study_resumes_beside_the_users_plots(tmp_path):
    out = shutil.copytree(RELEASED / "study", tmp_path / "study")
    (out / "plots" / "throughput-for-slides.png").write_text(OWN)
    flags = f"--shape 32x24x16 --op all_gather_gemm --project {RELEASED}/machine.json {QUICK}"
    output_of(f"study --ranks 1,2 {flags} --measure-up-to 2 --out {out}")
    assert folder.load(out).measured == folder.load(RELEASED / "study").measured
    assert (out / "plots" / "throughput-for-slides.png").read_text() == OWN
    (out / "report.html").unlink()
    folder.check_ownership(out)


@pytest.mark.parametrize("text", [OWN, '{"version": 1, "results": []}'])
@pytest.mark.parametrize(
    "command", ["bench --json", "bench --trace", "doctor --report", "doctor --machine"]
)
def test_a_named_output_is_not_written_over_another_file(tmp_path, monkeypatch, command, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.json").write_text(text)
    assert_refused(f"{command} own.json", "would overwrite own.json, which it did not write")
    assert contents(tmp_path) == {tmp_path / "own.json": text.encode()}


def test_two_outputs_cannot_share_a_file(tmp_path):
    assert_refused(f"bench --json {tmp_path}/a --trace {tmp_path}/a", "name the same file")


def test_bench_replaces_its_own_results(tmp_path):
    path = shutil.copy(RELEASED / "bench.json", tmp_path / "bench.json")
    output_of(f"bench --op gemm --backend cpu --shape 2x3x4 {QUICK} --json {path}")
    assert [each["local"] for each in json.loads(path.read_text())["results"]] == [[2, 3, 4]]


def test_the_released_files_open_whole():
    def stored(name):
        return json.loads((RELEASED / name).read_text())

    study = stored("study/results.json")
    study["machine"]["memory_gb"] = None
    study["points"] = [point | {"groups": 0, "top_k": 0} for point in study["points"]]
    assert results.to_document(folder.load(RELEASED / "study")) == study
    described = vars(machine.load(RELEASED / "machine.json"))
    assert described | {"version": 1} == stored("machine.json") | {"memory_gb": None}
    outcomes = comparison.read(RELEASED / "bench.json").outcomes
    newer = {"top_k": 0, "backward": False, "invariant": False}
    assert [(vars(case), outcome.seconds) for (case, _), outcome in outcomes.items()] == [
        (each["case"] | newer, each["seconds"]) for each in stored("bench.json")["results"]
    ]
    ((case, tiling),) = tuning.read(RELEASED / "tuning.json").items()
    (entry,) = stored("tuning.json")["entries"]
    assert (case.gpu, case.shape.rows) == (entry["gpu"], 512)
    assert tiling._asdict() == entry["tiling"] | {"swapped": False}


def test_replacing_keeps_a_link_and_a_mode_and_leaves_nothing_else(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    files.replace(target, b"old", mode=0o600)
    link.symlink_to(target)
    files.replace(link, b"new")
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    with pytest.raises(TypeError):
        files.replace(link, "not bytes")
    assert contents(tmp_path) == {target: b"new", link: b"new"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.replace(pipe, b"through")
        assert reader.read() == b"through"
