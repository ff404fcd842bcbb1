"""Faults that users of similar libraries have reported, and random calls."""

import pytest

from tests.jobs import Job
from tests.programs import cases
from tests.ranks import ROOT, run_python

SETTINGS = [
    {"CUDA_DEVICE_MAX_CONNECTIONS": 1},
    {"CUDA_DEVICE_MAX_CONNECTIONS": 32},
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
]


@pytest.mark.parametrize(
    "case",
    [
        case
        for gpus in (False, True)
        for case in Job(4, gpus=gpus).cases("cases", cases.ON_FOUR_RANKS)
        + Job(2, gpus=gpus).cases("cases", cases.ON_TWO_RANKS + cases.ON_GPUS * gpus)
        + Job(5, launcher="mpi", gpus=gpus).cases("properties", ["random_calls"])
    ],
)
def test_on_ranks(case):
    case.run()


@pytest.mark.gpu
def test_a_gemm_finishes_while_another_kernel_holds_some_sms():
    job = run_python([ROOT / "benchmarks" / "beside_another_kernel.py"], gpus=True)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("case", Job(2, gpus=True).cases("cases", ["late_with_a_cold_cache"]))
def test_a_late_rank_with_a_cold_cache(case, tmp_path):
    case.run(DISTGEMM_CACHE_DIR=tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        case
        for job in (Job(2, environment=setting, gpus=True) for setting in SETTINGS)
        for case in job.cases("gpu_operations", ["graphs", "two_streams"])
    ],
)
def test_settings_that_change_how_cuda_works(case):
    case.run()
