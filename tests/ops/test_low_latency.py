"""Few tokens, and the residual and norm. The cases are in tests/programs/low_latency.py."""

import pytest

from tests.jobs import Job
from tests.programs.low_latency import ON_ANY_DEVICE, ON_GPUS

JOBS = [
    (Job(1), ["residual_and_norm", "the_norm_has_gradients_and_compiles"]),
    (Job(3), ON_ANY_DEVICE),
    (Job(2, gpus=True), ON_ANY_DEVICE + ON_GPUS),
    (Job(3, gpus=True), ["residual_and_norm", *ON_GPUS]),
    (Job(8, gpus=True), ["residual_and_norm", "any_bit_pattern", "any_shape", "a_million_rounds"]),
]


@pytest.mark.parametrize(
    "case", [c for job, cases in JOBS for c in job.cases("low_latency", cases)]
)
def test_on_ranks(case):
    case.run()
