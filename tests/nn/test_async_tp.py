"""torch's fused operations on distgemm give what torch's own fallbacks give."""

import pytest

from tests.jobs import Job
from tests.programs.async_tp import SECTIONS


@pytest.mark.parametrize(
    "case",
    Job(2, launcher="mpi").cases("async_tp", SECTIONS)
    + Job(3, launcher="torch").cases("async_tp", SECTIONS)
    + Job(2, gpus=True).cases("async_tp", SECTIONS),
)
def test_on_ranks(case):
    case.run()
