"""The layers, `parallelize`, and what torch and Hugging Face do with them, on real ranks.

The cases share few launches, because a rank takes ten seconds to import transformers.
"""

import pytest

from tests.jobs import Job
from tests.programs import ecosystem, experts, layers, models, quantized_layers

GRADIENTS = ["gathers", "reductions", "lists", "autocast", "bad_arguments", "compiled"]
TWO, THREE = Job(2, launcher="torch", timeout=580), Job(3, launcher="mpi", timeout=580)


@pytest.mark.parametrize(
    "case",
    THREE.cases("gradients", GRADIENTS)
    + THREE.cases("experts", experts.SECTIONS)
    + THREE.cases("layers", layers.CASES)
    + THREE.cases("quantized_layers", quantized_layers.CASES)
    + THREE.cases("models", models.CASES)
    + TWO.cases("ecosystem", ecosystem.CASES),
)
def test_cpu_ranks(case):
    case.run()
