"""Projection: how it follows a machine's description, and its error on published times."""

import dataclasses
import runpy
import statistics

import pytest

from distgemm.runtime import planner
from distgemm.tools.bench.case import COLLECTIVES, Case
from distgemm.tools.explain import task_of
from distgemm.tools.machine import BUILT_IN, H200
from distgemm.tools.study import projection
from distgemm.tools.study.projection_pool import project_all
from tests.ranks import ROOT

GATHER = Case("all_gather_gemm", 2048, 28672, 8192, 4)


def seconds_of(case, machine=H200, **changes):
    ((_, outcome),) = project_all([case], dataclasses.replace(machine, **changes))
    return outcome.seconds


@pytest.mark.parametrize("op", COLLECTIVES)
def test_on_the_models_own_gpu_it_agrees_with_the_planner(op):
    case = Case(op, 1024, 8192, 8192, 4)
    setting = projection.setting_on(H200, case)
    plan = planner.plan(task_of(case, case.dtype), setting, "auto")
    found = projection.predict(case, setting, projection._modelled_gemm(case, setting))
    assert found == (pytest.approx(plan.predicted_seconds), plan.schedule)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("sms", [78, 132])
def test_one_rank_runs_at_the_described_rates(backend, sms):
    gpu = {"backend": backend, "sms": sms, "bf16_tflops": 300, "memory_gb_per_s": 1000}
    square, thin = Case("gemm", 8192, 8192, 8192), Case("gemm", 16, 32768, 8192)
    assert square.flops / seconds_of(square, **gpu)["distgemm"] == pytest.approx(300e12, rel=0.01)
    weights = 2 * thin.n * thin.k
    assert weights / seconds_of(thin, **gpu)["distgemm"] == pytest.approx(1000e9, rel=0.2)


def test_a_slow_link_sets_the_time():
    seconds = seconds_of(GATHER, link_gb_per_s=10)
    on_the_wire = 3 / 4 * 2 * GATHER.m * GATHER.k / 10e9
    assert seconds["transfer"] == pytest.approx(on_the_wire, rel=0.01)
    assert seconds["distgemm"] == pytest.approx(on_the_wire, rel=0.05)


@pytest.mark.parametrize("case", [GATHER, Case("gemm_all_reduce", 3, 64, 256, 4, dtype="float32")])
def test_sequential_is_the_gemm_and_then_the_transfer(case):
    seconds = seconds_of(case)
    assert 0 < seconds["sequential"] - seconds["our gemm"] - seconds["transfer"] < 30e-6


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.parametrize("op", ["all_gather_gemm", "gemm_reduce_scatter"])
def test_playing_fewer_rows_gives_the_same_time(monkeypatch, op, columns):
    case, slow = Case(op, 8192, 4096, 4096, 2, columns=columns), {"link_gb_per_s": 60}
    whole = seconds_of(case, **slow)["distgemm"]
    monkeypatch.setattr(projection, "_MOST_ELEMENTS", case.local()[0] * case.local()[1] // 2)
    assert projection.shrunk(case).m == 4096
    assert seconds_of(case, **slow)["distgemm"] == pytest.approx(whole, rel=0.1)


def test_many_ranks_in_one_domain_and_across_hosts():
    inside, across = (dataclasses.replace(GATHER, ranks=ranks) for ranks in (72, 80))
    outcomes = dict(project_all([GATHER, inside, across], BUILT_IN["h200-nvl72"]))
    assert outcomes[GATHER].seconds == seconds_of(GATHER)
    assert (outcomes[inside].source, outcomes[inside].transport) == ("projected", "peer memory")
    assert (outcomes[across].source, outcomes[across].hosts) == ("projected across hosts", 2)
    # The second host's 8 ports carry all the other shards.
    assert outcomes[across].time > 2 * GATHER.m * GATHER.k * 0.9 / (8 * 50e9)


@pytest.mark.parametrize("op", COLLECTIVES)
def test_across_hosts_both_links_count(op):
    case = Case(op, 8192, 8192, 8192, 16)
    usual, slow = seconds_of(case), seconds_of(case, network_gb_per_s=2)
    crossing = 2 * case.m * case.k / 16 / 2e9 * (2 if op == "gemm_all_reduce" else 1)
    assert slow["transfer"] == pytest.approx(crossing, rel=0.01)
    assert crossing < slow["distgemm"] < 1.5 * crossing
    assert usual["distgemm"] < seconds_of(case, link_gb_per_s=100)["distgemm"]


def test_the_manual_gives_the_error_on_published_times_as_computed():
    script = runpy.run_path(str(ROOT / "benchmarks" / "cost_model.py"))
    checks = [check for row in script["PUBLISHED"] for check in script["checks_of"](row)]
    assert statistics.median(abs(check.error) for check in checks) < 0.15
    summary, _ = script["published_tables"](checks)
    manual = (ROOT / "docs" / "tools.md").read_text()
    assert summary in manual, "run benchmarks/cost_model.py, and update docs/tools.md"
