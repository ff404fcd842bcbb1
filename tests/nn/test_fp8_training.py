"""Training in FP8 and FP8 checkpoints, on real ranks."""

import pytest

from tests.jobs import Job
from tests.programs import fp8_checkpoints, fp8_training

GRADIENTS = ["linears", "mlps"]
ELSEWHERE = fp8_training.captured, fp8_training.with_fsdp
ON_TWO = [case for case in fp8_training.CASES if case not in ELSEWHERE]
ONE, TWO, FOUR = Job(None), Job(2, launcher="torch"), Job(4, launcher="torch")
ON_GPUS = Job(2, gpus=True)


@pytest.mark.parametrize(
    "case",
    ONE.cases("fp8_training", GRADIENTS)
    + ONE.cases("fp8_checkpoints", ["round_trips", "from_another_number_of_ranks"])
    + TWO.cases("fp8_training", ON_TWO)
    + TWO.cases("fp8_checkpoints", fp8_checkpoints.CASES)
    + FOUR.cases("fp8_training", [*GRADIENTS, "with_fsdp"])
    + FOUR.cases("fp8_checkpoints", ["round_trips", "from_another_number_of_ranks"])
    + ON_GPUS.cases("fp8_training", ["mlps", "captured"])
    + ON_GPUS.cases("fp8_checkpoints", ["from_another_number_of_ranks"]),
)
def test_ranks(case):
    case.run()
