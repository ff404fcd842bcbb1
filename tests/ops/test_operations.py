"""The distributed operations on real ranks. The cases are in tests/programs/."""

import pytest

from tests.jobs import Job
from tests.programs import encoded_operations, experts, gpu_operations, invariance, operations
from tests.ranks import LAUNCHERS

ENCODED = encoded_operations.SECTIONS
FAILURES = ["skipped_call", "closed_early", "withheld_chunk", "late_call"]
GRAPH_FAILURES = ["skipped_replay", "replays_out_of_order"]
GPU_FAILURES = ["late_replay", "late_device", "growth_in_capture", "lost_writes"]
WITHOUT_INBOX = {"TEST_WITHOUT_INBOX": 1}
TWO_HOSTS = {"TEST_HOSTS": 2}

CPU_JOBS = [Job(None), *(Job(n, launcher=launcher) for n in (2, 3, 4) for launcher in LAUNCHERS)]
SOME_EXPERTS = ["experts_in_slabs", "experts_captured"]
ON_ANY_BACKEND = ["schedules", "slabs", "shapes", "epilogues", "same_bits", "graphs"]
PORTABLE = [*ON_ANY_BACKEND, "layouts", "lists", "encoded_gathers", "encoded_reductions"]

AMPERE = [*ON_ANY_BACKEND, "layouts", "lists", "regather", "tilings", "ampere_refusals"]


def on_gpus(ranks, cases, *flags, **options):
    return Job(ranks, *flags, gpus=True, **options).cases("gpu_operations", cases)


@pytest.mark.parametrize(
    "case", [case for job in CPU_JOBS for case in job.cases("operations", operations.SECTIONS)]
)
def test_cpu_ranks(case):
    outputs = case.run()
    if case.name != "subgroups":  # under torchrun it calls nothing
        assert all(" on cpu" in output for output in outputs)


@pytest.mark.parametrize(
    "case",
    CPU_JOBS[0].cases("invariance", [*invariance.CORE, "epilogues", "rms_norm"])
    + CPU_JOBS[3].cases("invariance", ["refusals", "plain_collectives"])
    + CPU_JOBS[5].cases("invariance", [*invariance.CORE, "epilogues", "rms_norm"]),
)
def test_invariance_on_one_three_and_four_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case",
    Job(3).cases("encoded_operations", ENCODED)
    + Job(1).cases("encoded_operations", [c for c in ENCODED if c.__name__ != "encoded_mistakes"]),
)
def test_fp8_and_sparse_on_cpu_ranks(case):
    case.run()


@pytest.mark.parametrize("case", Job(3).cases("failures", FAILURES))
def test_failures_on_cpu_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case", [case for ranks in (2, 3, 4, 8) for case in on_gpus(ranks, gpu_operations.SECTIONS)]
)
def test_gpu_ranks(case):
    outputs = case.run()
    if case.name == "thousand_calls":
        assert all(" on hopper over peer memory" in output for output in outputs)


@pytest.mark.parametrize(
    "case",
    [
        case
        for ranks, others in [(2, SOME_EXPERTS), (3, experts.SECTIONS), (8, SOME_EXPERTS)]
        for case in on_gpus(ranks, [*ENCODED, "encoded_tilings", *others])
    ],
)
def test_fp8_sparse_and_experts_on_gpu_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case", on_gpus(3, [*PORTABLE, "experts_in_slabs"], "--backend=portable", launcher="torch")
)
def test_portable_backend(case):
    assert all(" on portable" in output for output in case.run())


@pytest.mark.parametrize(
    "case",
    on_gpus(1, AMPERE, "--backend=ampere")
    + on_gpus(2, [*AMPERE, "copied_and_pushed", "two_streams"], "--backend=ampere")
    + on_gpus(8, AMPERE, "--backend=ampere"),
)
def test_ampere_backend(case):
    assert all(" on ampere" in output for output in case.run())


@pytest.mark.parametrize(
    "case", Job(3, gpus=True).cases("failures", [*FAILURES, *GRAPH_FAILURES, *GPU_FAILURES])
)
def test_failures_on_gpu_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case",
    on_gpus(3, [*ON_ANY_BACKEND, "layouts", "lists", "dtypes"], environment=WITHOUT_INBOX),
)
def test_small_calls_without_the_low_latency_kernel(case):
    case.run()


@pytest.mark.parametrize(
    "case", Job(2, environment=TWO_HOSTS, gpus=True).cases("failures", GRAPH_FAILURES[::-1])
)
def test_failures_over_nccl(case):
    case.run()
