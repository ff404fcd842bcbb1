"""The same bits at any batch size and rank count. The cases are in tests/programs/invariance.py."""

import pytest

from tests.jobs import Job
from tests.programs.invariance import CORE, ON_ANY_DEVICE, ON_CPUS, ON_GPUS

CONTROL = "it_fails_without_invariant"
ON_HOPPER = [*ON_ANY_DEVICE, CONTROL, *ON_GPUS]

# One, three and four CPU ranks run some cases in the launches of test_operations.py.
JOBS = [
    (Job(2), [*ON_ANY_DEVICE, CONTROL, *ON_CPUS]),
    (Job(8), [*CORE, "epilogues", "plain_collectives"]),
    (Job(1, gpus=True), ON_HOPPER),
    *((Job(ranks, gpus=True), [*ON_HOPPER, "fused_tilings"]) for ranks in (2, 4, 8)),
]
PORTABLE = Job(2, "--backend=portable", gpus=True, launcher="torch")


@pytest.mark.parametrize("case", [c for job, cases in JOBS for c in job.cases("invariance", cases)])
def test_on_ranks(case):
    print(case.run()[0])


@pytest.mark.parametrize("case", PORTABLE.cases("invariance", [*CORE, "epilogues", "graphs"]))
def test_portable_backend(case):
    assert all(" on portable" in output for output in case.run())
