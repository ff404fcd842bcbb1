"""A study's stored forms, what is concluded from them, its report, and `distgemm compare`."""

import csv
import dataclasses
import html.parser
import io
import json
import shutil
import sys

import pytest

from distgemm.tools import machine
from distgemm.tools.study import folder, plots, report, tables
from distgemm.tools.study.analysis import curves_of
from distgemm.tools.study.points import Point
from distgemm.tools.study.results import Method, Outcome, Study
from tests.commands import assert_refused, output_of, run_command
from tests.ranks import ROOT

DATA = ROOT / "tests" / "data"
KILLED = DATA / "study-version-1"  # after one point had failed, with another in its journal
BENCH = DATA / "bench-version-1.json"


def study_of(times, *, name="", scaling="strong", rig=None, spread=0.0):
    """`times` has, by rank count, our time and the transfer's as a multiple of the GEMM's."""
    study = Study([], Method(rig), 0.7, environment={"hardware": "a GPU"})
    for ranks, (time, load) in times.items():
        point = Point(
            name, "all_gather_gemm", 1000, 1000, 500, "bfloat16", "auto", scaling, ranks, False
        )
        seconds = {"distgemm": time}
        if ranks > 1:
            seconds |= {"our gemm": 2, "library gemm": 1, "transfer": load, "sequential": 3 * time}
        study.points.append(point)
        study.measured[point.case] = Outcome.of_run(
            rig, seconds=seconds, spreads={"distgemm": spread}
        )
    return study


def table_of(study):
    text = tables.as_csv(tables.records_of(study, curves_of(study)))
    return list(csv.DictReader(io.StringIO(text)))


def test_version_1_opens_with_its_journal_and_gives_the_same_table():
    rows = table_of(folder.load(KILLED))
    with (KILLED / "results.csv").open() as file:
        for stored, row in zip(csv.DictReader(file), rows, strict=True):
            assert stored.items() <= row.items()
    on_two = [(row["source"], row["status"]) for row in rows if row["ranks"] == "2"]
    assert on_two[::2] == [("measured", "failed"), ("measured", "ok"), ("", "pending")]
    assert on_two[1::2] == [("projected", "ok")] * 3


def test_a_kill_at_any_byte_of_the_journal_loses_only_that_line(tmp_path):
    shutil.copy(KILLED / "results.json", tmp_path)
    written = (KILLED / "journal.jsonl").read_bytes()
    for length in [*range(0, len(written), 37), len(written) - 1, len(written)]:
        (tmp_path / "journal.jsonl").write_bytes(written[:length])
        assert len(folder.load(tmp_path).measured) == 4 + (length == len(written))


def test_efficiency_and_advice_in_strong_scaling():
    times = {1: (8e-3, 0), 2: (4e-3, 0.5), 4: (2.5e-3, 0.9), 8: (2e-3, 1.1), 16: (2.5e-3, 3)}
    study = study_of(times)
    rows = table_of(study)
    assert [float(row["efficiency"]) for row in rows] == [1, 1, 0.8, 0.5, 0.2]
    assert (float(rows[3]["tflops"]), float(rows[3]["speedup_sequential"])) == (0.5, 3)
    (advice,) = tables.advice(study, curves_of(study))
    assert (advice["recommended"], advice["fastest"], advice["link-bound from"]) == ("4", "8", "8")


def test_weak_scaling_is_efficient_while_the_time_stays_put():
    rows = table_of(study_of({1: (1e-3, 0), 4: (1.25e-3, 1)}, scaling="weak"))
    assert [(row["m"], float(row["efficiency"])) for row in rows] == [("1000", 1), ("4000", 0.8)]


def test_ranks_that_share_a_gpu_give_no_advice():
    (curve,) = curves_of(study_of({2: (2e-3, 1), 4: (1e-3, 1)}, rig="mps"))
    assert curve.recommended(0.7) is None


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1"])
def test_a_name_is_never_a_formula(name):
    (row,) = table_of(study_of({1: (1, 0)}, name=name))
    assert row["name"] == f"'{name}"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_tells_sources_apart(tmp_path, monkeypatch):
    name = r"<script>x</script> & $\bad{$"
    study = study_of({1: (2e-3, 0), 2: (1e-3, 0.5)}, name=name, rig="scaled")
    study.machine = dataclasses.replace(machine.H200, name="<i>mine</i> $_$")
    for ranks, hosts in ((2, 1), (16, 2)):
        point = dataclasses.replace(study.points[0], ranks=ranks, projected=True)
        study.points.append(point)
        study.projected[point.case] = Outcome("projected", seconds={"distgemm": 1}, hosts=hosts)
    figures, draw = [], plots._draw
    monkeypatch.setattr(plots, "_draw", lambda *given: figures.append(draw(*given)) or figures[-1])
    folder.save(tmp_path, study)
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots" / "speed-up-chunked.png").write_text(f"of an earlier {folder.PLOT_MARK}")
    report.write_page(tmp_path, study)

    page, pngs = Page(tmp_path / "report.html"), sorted((tmp_path / "plots").iterdir())
    assert [png.stem for png in pngs] == [
        *("efficiency", "link-bound", "recommended", "speed-up-sequential", "throughput")
    ]
    assert all(png.read_bytes().startswith(b"\x89PNG") for png in pngs)
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * len(pngs)
    assert not page.tags & {"script", "i"}
    sources = ["scaled rig", "projected", "projected across hosts"]
    assert {name, *sources} <= set(page.texts)

    throughput = figures[0]
    assert {text.get_text() for text in throughput.legends[0].texts} == {"M = 1000", *sources}
    lines = throughput.axes[0].lines
    assert len({line.get_linestyle() for line in lines}) == len(lines) == 3
    heading = throughput.texts[1].get_text()
    assert "not a multi-GPU measurement" in heading
    assert "nothing validates these" in heading


def test_without_matplotlib_only_the_plots_are_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run_command(f"study --project h100 --ranks 1,2 --shape 64x64x64 --out {tmp_path}")
    assert result.returncode == 0
    assert "matplotlib is not installed" in result.stderr
    assert "How many ranks to use" in Page(tmp_path / "report.html").texts
    assert len(folder.load(tmp_path).projected) == 3
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 5


def saved(path, study):
    path.mkdir()
    folder.save(path, study)
    return path


@pytest.mark.parametrize(
    ("time", "spread", "verdict", "status"),
    [(1.02, 0, "same", 0), (1.1, 0, "slower", 1), (1.1, 0.3, "same", 0), (0.9, 0, "faster", 0)],
)
def test_compare_flags_changes_beyond_the_noise(tmp_path, time, spread, verdict, status):
    old = saved(tmp_path / "old", study_of({2: (1, 1), 4: (1, 1)}))
    new = saved(tmp_path / "new", study_of({2: (time, 1)}, spread=spread))
    result = run_command(f"compare {old} {new}/results.json")
    assert result.returncode == status
    assert result.stdout.splitlines()[-1] == f"Points: 1 {verdict}, 1 only in OLD."


def test_compare_flags_a_new_failure_and_other_hardware(tmp_path):
    study = study_of({2: (1, 1)})
    old = saved(tmp_path / "old", study)
    study.measured[study.points[0].case] = Outcome("measured", error="it hung")
    study.environment = {"hardware": "another"}
    result = run_command(f"compare {old} {saved(tmp_path / 'new', study)}")
    assert result.returncode == 1
    assert "hardware was a GPU and is another" in result.stdout
    assert "1 now fails" in result.stdout


def test_compare_matches_a_bench_file_with_a_study_of_the_same_source(tmp_path):
    result = json.loads(BENCH.read_text())["results"][0]
    sizes = {size: result["case"][size] for size in "mnk"}
    study = study_of({8: (1, 1)})
    study.points = [point] = [dataclasses.replace(study.points[0], **sizes)]
    seconds = {"distgemm": result["seconds"]["distgemm"] / 2}
    study.measured = {point.case: Outcome.of_run("paced", seconds=seconds)}
    assert "-50.0%" in output_of(f"compare {BENCH} {saved(tmp_path / 'rig', study)}")
    study.measured = {point.case: Outcome.of_run(None, seconds=seconds)}
    real = saved(tmp_path / "real", study)
    assert_refused(f"compare {BENCH} {real}", "(old: paced rig; new: measured)")


@pytest.mark.parametrize("original", [BENCH, KILLED / "results.json"])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ('"seconds"', '"secs"', "it is damaged"),
        ('"distgemm": 0', '"distgemm": -0', "times must be positive"),
        ("{", "", "not valid JSON"),
    ],
)
def test_damaged_results_are_refused(tmp_path, original, old, new, cause):
    (tmp_path / "bad.json").write_text(original.read_text().replace(old, new))
    assert_refused(f"compare {original} {tmp_path}/bad.json", cause)


def test_a_name_is_not_markup_in_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "can_plot", lambda: False)
    name = "[bold]a[/b] :smile: \\[x] " + "long " * 60 + "end"
    (tmp_path / "in.csv").write_text(f"name,m,n,k\n{name},8,8,8")
    line = f"study --project h100 -n 1,2 --shapes {tmp_path}/in.csv --out {tmp_path}"
    assert name in output_of(line)
