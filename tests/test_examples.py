"""The examples run as their docstrings say. The other two are in nn/test_layers.py."""

import re

import pytest

from tests.ranks import ROOT, run_python, run_ranks

EXAMPLES = ROOT / "examples"


def losses_of(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]


def test_training_learns_the_same_alone_and_on_two_ranks():
    arguments = [EXAMPLES / "train.py", "--steps", 10]
    first, last = alone = losses_of(run_python(arguments))
    assert last < 0.7 * first
    assert losses_of(run_ranks(2, arguments, launcher="torch")) == pytest.approx(alone, abs=0.005)
