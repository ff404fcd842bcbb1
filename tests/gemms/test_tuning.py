"""The tuning file, and `distgemm tune`."""

import json
import re
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.gemms.families import FAMILIES
from distgemm.gemms.hopper import local, tuning
from distgemm.gemms.hopper.choice import Shape, ranked
from distgemm.gemms.hopper.config import Tiling, Variant
from distgemm.gemms.hopper.tilings import TILINGS
from distgemm.runtime.runtime import forget_calls
from distgemm.tools.bench import case as bench_case
from distgemm.tools.bench import local as bench_local
from distgemm.tools.bench import tuner
from distgemm.tools.bench.data import Data
from distgemm.tools.bench.timing import Timing
from tests.commands import assert_refused, output_of
from tests.ranks import ROOT, start_python

SAMPLE = (ROOT / "tests" / "data" / "tuning-version-1.json").read_text()
CASE = tuning.Case("NVIDIA H200", 132, Shape(512, (1280,), 8192), Variant())
STORED = Tiling(128, 256, 2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def analytic(case):
    return ranked(case.variant, case.shape, case.sms)[0].tiling


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_is_read_however_an_editor_saved_it(path, encoding, newline):
    path.write_text(SAMPLE, encoding=encoding, newline=newline)
    assert tuning.read(path) == {CASE: STORED}


def test_odd_spaces_in_a_name_do_not_hide_an_entry(path):
    path.write_text(SAMPLE.replace("NVIDIA H200", "NVIDIA\N{NO-BREAK SPACE}H200 "), "utf-8")
    assert tuning.read(path) == {CASE: STORED}


def test_version_1_is_what_is_written(path):
    tuning.add(path, {CASE: STORED})
    assert json.loads(path.read_text()) == json.loads(SAMPLE)


def test_a_winner_applies_to_its_own_case_only(path):
    assert tuning.choose(CASE).tiling == analytic(CASE) != STORED
    tuning.add(path, {CASE: STORED})
    assert tuning.choose(CASE).tiling == STORED
    for change in ({"gpu": "NVIDIA H100"}, {"sms": 130}, {"variant": Variant(has_bias=True)}):
        other = CASE._replace(**change)
        assert tuning.choose(other).tiling == analytic(other) != STORED


@pytest.mark.parametrize(("sms", "tiling"), [(132, Tiling(32, 32)), (1, STORED)])
def test_a_tiling_that_cannot_run_gives_way(path, sms, tiling):
    case = CASE._replace(sms=sms)
    tuning.add(path, {case: tiling})
    assert tuning.choose(case).tiling == analytic(case)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE[:200], "not valid JSON"),
        ("[]", "it must hold one JSON object"),
        ('{"version": 2, "winners": {}}', "it has version 2"),
        ('{"entries": []}', 'lacks the field "version"'),
        (SAMPLE.replace("512", '"512"'), '"m" in entry 1 must be a positive integer, not "512"'),
        (SAMPLE.replace("NVIDIA H200", ""), "must be a GPU's name"),
        (SAMPLE.replace("132", "0"), '"sms" in entry 1 must be a positive integer'),
        (SAMPLE.replace("has_bias", "bias"), 'lacks the field "has_bias"'),
        (SAMPLE.replace('"l": 1,', '"l": 1, "note": 1,'), 'unknown field "note"'),
        (SAMPLE.replace('"l": 1,', '"l": 1, "l": 2,'), '"l" is given 2 times'),
        (SAMPLE.replace("bfloat16", "bf16"), '"dtype" in "variant" in entry 1 must be one of'),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_file_is_refused_and_kept(path, content, cause):
    path.write_text(content)
    message = f"{re.escape(str(path))}.*{re.escape(cause)}"
    with pytest.raises(ValueError, match=message):
        tuning.choose(CASE)
    with pytest.raises(ValueError, match=message):
        tuning.add(path, {CASE: STORED})
    assert_refused("tune --shape 8x8x8", cause)
    assert path.read_text() == content


def test_two_tilings_for_one_gemm_are_refused(path):
    document = json.loads(SAMPLE)
    document["entries"] += json.loads(SAMPLE.replace("256", "224"))["entries"]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="entry 2"):
        tuning.read(path)


def test_adding_keeps_a_link_and_the_permissions(path):
    shared = path.with_name("shared.json")
    shared.write_text(SAMPLE)
    shared.chmod(0o644)
    path.symlink_to(shared)
    tuning.add(path, {CASE._replace(sms=64): STORED})
    assert path.is_symlink()
    assert len(tuning.read(shared)) == 2
    assert shared.stat().st_mode & 0o777 == 0o644


ADD_ENTRIES = """
import sys
from distgemm.gemms.hopper import tuning
from distgemm.gemms.hopper.choice import Shape, Variant
from distgemm.gemms.hopper.tilings import TILINGS
for rows in range(1, 26):
    case = tuning.Case(sys.argv[1], 132, Shape(rows, (8,), 8), Variant())
    tuning.add(tuning.tuning_path(), {case: TILINGS[0]})
"""


def test_concurrent_writers_lose_nothing(path):
    writers = [start_python(["-c", ADD_ENTRIES, name]) for name in "abcd"]
    assert [writer.communicate()[1] for writer in writers] == [""] * 4
    assert len(tuning.read(path)) == 100


@pytest.mark.parametrize(
    ("seconds", "spread", "wins"), [(0.9, 0.01, True), (0.995, 0, False), (0.9, 0.3, False)]
)
def test_a_rival_must_win_beyond_the_noise(seconds, spread, wins):
    incumbent, rival = TILINGS[:2]
    timings = {incumbent: Timing(1, 0, None), rival: Timing(seconds, spread, None)}
    assert tuner.pick_winner(timings, incumbent) == (rival if wins else incumbent)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((64, 48, 32), {}),
        ((1, 48, 32), {"layout": "tn"}),
        ((13, 7, 5), {"layout": "nn", "dtype": "float16"}),
        ((64, 48, 32), {"batches": 3, "beta": 0.5, "activation": "gelu"}),
        ((64, 46, 32), {"layout": "nn", "bias": True, "activation": "swiglu"}),
    ],
)
def test_what_is_stored_is_what_gemm_looks_up(monkeypatch, size, options):
    class LookedUp(Exception):
        pass

    def choose(case, crowded):
        raise LookedUp(case)

    forget_calls()
    gpu, cpu = mock.MagicMock(sms=77), torch.device("cpu")
    monkeypatch.setattr(tuning, "choose", choose)
    monkeypatch.setattr(FAMILIES["cpu"], "_bind", lambda _, __, *call: local.bind(gpu, 77, *call))
    case = bench_case.Case("gemm", *size, **options)
    with dg.limit_sms(77), pytest.raises(LookedUp) as looked_up:
        bench_local.contenders(Data(case, cpu, 0))["distgemm"](0)
    assert looked_up.value.args == (tuner.Trial(case, cpu).lookup(gpu.name, 77),)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape 64x64x64", "needs a Hopper GPU"),
        ("--m 64", "all of --m, --n and --k"),
        ("--shape 64x64x64 --dtype fp32", "cuBLAS"),
    ],
)
def test_refusals(path, monkeypatch, flags, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_refused(f"tune {flags}", cause)
    assert not path.exists()


@pytest.mark.gpu
def test_a_tuned_shape_is_chosen_afterwards(path):
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    if gpu.major != 9:
        pytest.skip("needs a Hopper GPU")
    assert "256x512x1024" in output_of("tune --shape 256x512x1024 --candidates 3")
    case = tuning.Case(gpu.name, gpu.multi_processor_count, Shape(256, (512,), 1024), Variant())
    assert tuning.read(path) == {case: tuning.choose(case).tiling}
