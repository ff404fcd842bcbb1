"""Faults that users of similar libraries have reported, and random calls."""

import pytest

from tests.programs import cases
from tests.ranks import ROOT, run_python, run_sections

GPUS = pytest.mark.parametrize("gpus", [False, pytest.param(True, marks=pytest.mark.gpu)])


def names(sections):
    return [section.__name__ for section in sections]


@GPUS
def test_on_four_ranks(gpus):
    run_sections(4, "cases.py", names(cases.ON_FOUR_RANKS), gpus=gpus)


@GPUS
def test_on_two_ranks(gpus):
    run_sections(2, "cases.py", names(cases.ON_TWO_RANKS + cases.ON_GPUS * gpus), gpus=gpus)


@GPUS
def test_random_calls(gpus):
    run_sections(5, "properties.py", ["random_calls"], launcher="mpi", gpus=gpus)


@pytest.mark.gpu
def test_a_gemm_finishes_while_another_kernel_holds_some_sms():
    job = run_python([ROOT / "benchmarks" / "beside_another_kernel.py"], gpus=True)
    assert job.returncode == 0, job.stderr


@pytest.mark.gpu
def test_a_late_rank_with_a_cold_cache(tmp_path):
    environment = {"DISTGEMM_CACHE_DIR": tmp_path}
    run_sections(2, "cases.py", ["late_with_a_cold_cache"], environment=environment, gpus=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "environment",
    [
        {"CUDA_DEVICE_MAX_CONNECTIONS": 1},
        {"CUDA_DEVICE_MAX_CONNECTIONS": 32},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ],
    ids=str,
)
def test_settings_that_change_how_cuda_works(environment):
    sections = ["graphs", "two_streams"]
    run_sections(2, "gpu_operations.py", sections, environment=environment, gpus=True)
