"""`bench`, `compile` and `explain` with FP8, sparse and grouped operands."""

import json
import os
import re
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from distgemm.cuda import round_kernels
from distgemm.errors import DistGemmError
from distgemm.gemms.hopper import precompile
from distgemm.gemms.hopper.config import Variant
from distgemm.schedules import build_programs
from distgemm.schedules.program import Chunking
from distgemm.tools.bench import local, rivals, symmetric, timing
from distgemm.tools.bench.case import Case
from distgemm.tools.bench.data import Data
from tests.commands import assert_refused, output_of
from tests.ranks import run_python, run_ranks

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CPU = torch.device("cpu")
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
QUICK = "--iterations 1 --warmup-iterations 0 --rounds 1"
FORMS = ["--dtype fp8", "--dtype e5m2 --scaling row", "--dtype e4m3 --scaling block", "--sparse"]
GROUPED = ["--groups 3 --layout nn", "--groups 9 --skew", "--groups 4 --dtype e4m3 --scaling row"]

EACH_COMMAND = """
import sys
from tests.commands import output_of
for line in sys.argv[1:]:
    print(output_of(line))
"""


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, threads that wait for each other take ten times as long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def results_in(path):
    return json.loads(path.read_text())["results"]


@pytest.mark.parametrize(
    "form", [*FORMS, *GROUPED, "--groups 5 --skew --dtype fp8 --scaling block"]
)
def test_a_local_product(tmp_path, form):
    shapes, saved = "--shape 37x150x301 --shape 1x2x3", tmp_path / "results.json"
    output = output_of(f"bench --op gemm --backend cpu {shapes} {form} {QUICK} --json {saved}")
    assert [line.split()[-1] for line in output.splitlines() if "x150x" in line] == ["ok"]
    assert "Note: torch multiplies plain dense matrices" in output
    assert "2 same" in output_of(f"compare {saved} {saved}")


def test_the_collectives_and_their_baselines(tmp_path):
    lines = [
        f"bench --shape 37x150x601 {form} {QUICK} --json {tmp_path / str(index)}"
        for index, form in enumerate(FORMS)
    ]
    result = run_ranks(2, ["-c", EACH_COMMAND, *lines])
    assert result.returncode == 0, result.stderr
    for index, form in enumerate(["scaled", "scaled", "block-scaled", "sparse"]):
        found = results_in(tmp_path / str(index))
        assert [(Case(**r["case"]).form, r["wrong_elements"]) for r in found] == [(form, 0)] * 3


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_the_check_allows_short_sums_but_no_wrong_scale_or_lost_block(scaling):
    data = Data(Case("gemm", 32, 256, 8192, dtype=E4M3, scaling=scaling), CPU, 0)
    a, b = data.factors.decoded(torch.float64)
    exact = a @ b
    noise = 1.2e-4 * torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))
    assert data.count_wrong((exact + 3 * noise).bfloat16()) == 0
    assert data.count_wrong((a[:, 128:] @ b[128:]).bfloat16()) > 0.8 * exact.numel()
    # The neighbouring row's scales, or for a tensor an error as small as theirs.
    scale = data.factors.a_scale
    other = data.factors._replace(a_scale=scale.roll(1, 0) if scale.dim() else 1.05 * scale)
    assert data.count_wrong(torch.mm(*other.decoded(torch.float64)).bfloat16()) > exact.numel() / 2


def test_a_rigs_peers_send_each_row_behind_its_scales():
    case = Case("all_gather_gemm", 8, 16, 300, ranks=2, dtype=E4M3, scaling="block")
    data, (program, _) = Data(case, CPU, 0), build_programs(case.problem(), "rotate", Chunking())
    (chunk,) = [chunk for chunk in program.arrivals if chunk.travels]
    words = data.contents_of(program, chunk)
    assert torch.equal(words.view(torch.float32)[:, :3], data.factors.a_scale[4:])
    assert torch.equal(words.view(torch.uint8)[:, 128:428], data.a[4:].view(torch.uint8))


def test_skewed_groups_are_heavy_tailed_unaligned_and_partly_empty():
    sizes = Case("gemm", 16384, 8, 8, groups=64, skew=True).group_sizes()
    assert (len(sizes), sum(sizes), sizes.count(0)) == (64, 16384, 8)
    assert max(sizes) > 10 * 16384 / 64
    assert sum(size % 8 > 0 for size in sizes) > 32
    assert list(sizes) != sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    "fields",
    [{"dtype": E4M3, "scaling": "tensor"}, {"dtype": E4M3, "scaling": "row"}, {"groups": 3}],
)
def test_torchs_own_forms_compute_the_same_product(monkeypatch, fields):
    monkeypatch.setattr(rivals, "_has_libraries", lambda data: True)
    data = Data(Case("gemm", 24, 16, 32, **fields), CPU, 0)
    assert data.count_wrong(rivals.contenders(data)["torch"](0)) == 0
    assert data.notes == []


def test_a_rival_that_refuses_is_replaced_with_a_note(monkeypatch):
    monkeypatch.setattr(rivals, "_has_libraries", lambda data: True)
    data = Data(Case("gemm", 24, 16, 32, sparse=True), CPU, 0)
    found = rivals.contenders(data)
    assert {name: data.count_wrong(call(0)) for name, call in found.items()} == {
        "torch": 0,
        "dense": 0,
    }
    assert data.notes[0].startswith("cuSPARSELt is left out: ")


def test_a_call_that_is_slow_on_the_host_is_captured_again():
    calls = mock.Mock(untimed=0)
    calls.time.side_effect = [lambda: 1e-3] * 2 + [lambda: 2e-5] * 5
    with mock.patch.object(timing, "_Calls", return_value=calls):
        timing.compare({"slow": print}, CPU, timing.Effort(rounds=1))
    assert [call.args[0] for call in calls.capture.call_args_list] == [1e-3, 2e-5]


@pytest.mark.parametrize("form", [{}, {"dtype": E4M3, "scaling": "row"}, {"sparse": True}], ids=str)
def test_a_named_backend_is_the_one_that_is_timed(form):
    data = Data(Case("gemm", 16, 16, 32, **form), CPU, 0)
    with mock.patch.object(local, "run_locally", wraps=local.run_locally) as run:
        result = local.contenders(data, "cpu")["distgemm"](0)
    assert (run.call_args.args[-1], data.count_wrong(result)) == ("cpu", 0)


def test_groups_are_not_timed_in_the_name_of_cublas():
    with pytest.raises(DistGemmError, match="--groups needs the hopper backend"):
        local.contenders(Data(Case("gemm", 16, 16, 32, groups=2), CPU, 0), "portable")


@pytest.mark.parametrize(("layout", "suits"), [("nt", True), ("nn", True), ("tn", False)])
def test_async_tp_gathers_only_contiguous_shards(layout, suits):
    group = mock.Mock()
    group.runtime.transport.name = "peer memory"
    assert symmetric.suit(Case("all_gather_gemm", 8, 8, 8, 2, layout=layout), group) == suits
    assert symmetric.suit(Case("gemm_reduce_scatter", 8, 8, 8, 2, layout=layout), group)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench --scaling row", "--scaling needs --dtype e4m3"),
        ("bench --dtype e4m3 --scaling column", "--scaling must be"),
        ("bench --dtype e4m3 --sparse", "--sparse needs"),
        ("bench --dtype e4m3 --layout nn", "FP8 needs --layout nt"),
        ("bench --dtype e4m3 --op mlp", "does not take FP8"),
        ("bench --sparse --op gemm --bias", "--sparse is measured without"),
        ("bench --sparse --op gemm --l 2", "without --l"),
        ("bench --sparse --schedule AllGather1D_TilingCD_RotatingB", "gathers of A only"),
        ("bench --sparse --groups 2", "no --groups"),
        ("bench --op experts --groups 2 --top-k 3", "a --top-k from 1 to that"),
        ("bench --op gemm --backward", "are for --op experts"),
        ("bench --skew", "--skew needs --groups"),
        ("bench --groups 2 --op all_gather_gemm", "--groups needs --op gemm"),
        ("bench --groups 2 --groups 3", "once for each"),
        ("tune --dtype e4m3 --shape 8x8x8", "--dtype must be one of bf16, fp16, fp32,"),
        ("compile --dtype e4m3 --layout tn --groups 2", "FP8 needs --layout nt"),
        ("compile --sparse --training", "--training"),
        ("compile --groups 2 --bias", "--groups does not go with"),
        ("explain --dtype fp8 --shape 8x8x8 --op gemm_all_reduce --reduce-dtype fp16", "bf16"),
    ],
)
def test_a_bad_combination_gives_one_line(line, cause):
    assert_refused(line, cause)


def variants_compiled_by(flags):
    with mock.patch.object(precompile, "recipes_for", return_value=[]) as recipes_for:
        output_of(f"compile {flags}")
    return recipes_for.call_args.args[0]


def test_compile_covers_the_roles_of_each_form():
    local = Variant(E5M2, form="block-scaled", b_dtype=E4M3)
    partial = local._replace(output="float32")
    assert variants_compiled_by("--dtype e5m2 --scaling block --reduce-dtype fp32") == {
        local,
        local._replace(role="gather"),
        partial,
        partial._replace(role="scatter"),
    }
    assert {variant.form for variant in variants_compiled_by("--sparse")} == {"sparse"}
    assert variants_compiled_by("--groups 8 --layout nt --layout tn --amax") == {
        Variant(grouping="rows", reports_amax=True),
        Variant(a_k_major=False, b_k_major=False, grouping="depth", reports_amax=True),
    }


def test_an_fp8_gather_needs_only_the_rounds_of_bfloat16():
    recipes = precompile.recipes_for([Variant(E4M3, "float32", "gather", form="scaled")])
    assert [recipe for recipe in recipes if "round.cu" in recipe] == [
        round_kernels.recipe("bfloat16")
    ]


def test_explain_counts_fp8_bytes_and_their_scales():
    output = output_of("explain --ranks 2 --dtype fp8 --shape 2048x1024x896 --schedule sequential")
    assert "in float8_e4m3fn with each row's scales" in output
    assert output.splitlines()[-1].endswith("1 MiB")  # 1024 rows of 128 + 896 bytes


def test_the_pages_show_the_stored_results():
    script = runpy.run_path(str(BENCHMARKS / "tables.py"))
    for page in script["PAGES"]:
        text = page.read_text()
        emptied = re.sub(r"(<!-- (table|output): .*? -->).*?(<!-- end)", r"\1\3", text, flags=re.S)
        assert emptied != text
        assert script["refreshed"](emptied) == text, "run benchmarks/run.sh tables"


def test_a_table_compares_with_the_fastest_rival_and_refuses_wrong_results():
    def result(m, ours, wrong=0):
        seconds = {"distgemm": ours, "torch": 3e-4, "torch, other": 2e-4, "dense": 1e-5}
        return {
            "case": {"op": "gemm"},
            "local": [m, 9, 9],
            "seconds": seconds,
            "wrong_elements": wrong,
        }

    files = {
        "good": [result(64, 1), result(512, 1e-4), result(2048, 25e-6)],
        "bad": [result(8, 1, 3)],
    }
    script = runpy.run_path(str(BENCHMARKS / "tables.py"))
    with mock.patch.dict(script["chosen"].__globals__, results_of=files.get):
        ratios = script["speed_ups"](script["chosen"]("good", rows=512), "torch")
        assert script["summary"](ratios) == (2, "4.00", "2.00", "8.00")
        with pytest.raises(SystemExit, match="wrong at"):
            script["chosen"]("bad")


def test_a_page_is_not_written_without_all_of_its_results(tmp_path):
    (tmp_path / "one.txt").write_text("7 us\n")
    refreshed = runpy.run_path(str(BENCHMARKS / "tables.py"))["refreshed"]
    with mock.patch.dict(refreshed.__globals__, RESULTS=tmp_path):
        assert "7 us" in refreshed("<!-- output: one --><!-- end -->")
        for marker, missing in ("output: one two", "two.txt"), ("table: async_tp", "async-tp-2"):
            with pytest.raises(FileNotFoundError, match=missing):
                refreshed(f"<!-- {marker} --><!-- end -->")


def test_the_script_runs_the_parts_that_are_named_with_flags_that_bench_takes(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)

    def run(*parts):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["sh", BENCHMARKS / "run.sh", *parts]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    mistyped = run("sparse", "fp8-rows")
    assert (mistyped.returncode, mistyped.stdout) == (2, "")
    with mock.patch("distgemm.tools.bench.job.run") as job:
        for line in run("fp8-block", "grouped", "sparse").stdout.splitlines():
            output_of(line.removeprefix("-m distgemm "))
    fp8, grouped, sparse = (call.args[0] for call in job.call_args_list)
    assert (len(fp8), fp8[0].scaling, sparse[0].sparse) == (21, "block", True)
    assert [(case.groups, case.skew) for case in grouped[::3]] == [(8, True), (128, True)]


@pytest.mark.gpu
def test_each_form_beside_its_rival_on_a_gpu():
    lines = [f"bench --op gemm --shape 512x512x512 {form}" for form in FORMS + GROUPED]
    lines.append("bench --rig paced --ranks 4 --schedule rotate --shape 1024x1024x512 --dtype fp8")
    arguments = ["-c", EACH_COMMAND, *(f"{line} {QUICK}" for line in lines)]
    result = run_python(arguments, gpus=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.split().count("ok") == len(lines)
    assert "left out" not in result.stdout
    assert "widen" not in result.stdout
