"""Training in FP8, on real ranks."""

import pytest

from tests.jobs import Job
from tests.programs import fp8_training

GRADIENTS = ["linears", "mlps"]
ELSEWHERE = fp8_training.captured, fp8_training.with_fsdp
ON_TWO = [case for case in fp8_training.CASES if case not in ELSEWHERE]


@pytest.mark.parametrize(
    "case",
    Job(None).cases("fp8_training", GRADIENTS)
    + Job(2, launcher="torch").cases("fp8_training", ON_TWO)
    + Job(4, launcher="torch").cases("fp8_training", [*GRADIENTS, "with_fsdp"])
    + Job(2, gpus=True).cases("fp8_training", ["mlps", "captured"]),
)
def test_ranks(case):
    case.run()
