"""Whatever happens to a rank, the others do not hang and take no unfinished result for valid."""

import signal
import threading
import time
from unittest import mock

import pytest

from distgemm.comm.agreement import FAILURE_WORD, FIRST_RUNNING_WORD, Agreement
from distgemm.comm.nccl import NcclTransport
from distgemm.launch import SingleWorld
from tests.jobs import Job
from tests.programs.faults import FAULTS
from tests.ranks import (
    PROGRAMS,
    eventually,
    run_python,
    run_ranks,
    run_under_mpiexec,
    start_python,
    surviving_ranks,
)

ENDINGS = PROGRAMS / "endings.py"


@pytest.mark.parametrize("case", Job(None).cases("faults", FAULTS))
def test_a_fault_on_cpu_ranks(case):
    case.run()


def test_an_exception_before_a_call_ends_the_job(tmp_path):
    job = run_ranks(2, [ENDINGS, "raise", tmp_path], launcher="mpi", timeout=120)
    assert time.time() - (tmp_path / "0.ready").stat().st_mtime < 10
    assert job.returncode != 0
    assert "KeyError: 'the cause'" in job.stderr
    assert (tmp_path / "0.drained").exists()
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)


def test_exiting_from_a_with_block_fails_the_group_under_a_bare_mpiexec(tmp_path):
    job = run_under_mpiexec(2, [ENDINGS, "exit", tmp_path], timeout=120)
    assert job.returncode != 0
    assert "rank 0 raised an exception" in job.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_every_rank_drains_when_the_job_is_interrupted(tmp_path, number):
    with start_python(["-m", "distgemm", "run", "-n", 2, ENDINGS, "hang", tmp_path]) as process:
        ready = eventually(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        process.send_signal(number)
        _, stderr = process.communicate(timeout=60)
    assert ready, stderr
    assert process.returncode == 128 + number
    assert len(list(tmp_path.glob("*.drained"))) == 2, stderr
    assert eventually(lambda: not surviving_ranks(tmp_path), timeout=10)


_SIGTERM_IS_LEFT_ALONE = """
import os, signal, time
from distgemm.comm.shutdown import drain_on_sigterm

def own(number, frame):
    print("handled")
    if callable(earlier):
        earlier(number, frame)

earlier = signal.signal(signal.SIGTERM, own)
drain_on_sigterm()
signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGTERM, signal.SIG_DFL)
drain_on_sigterm()
if os.fork() == 0:
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
time.sleep(0.2)

earlier = signal.signal(signal.SIGTERM, own)
signal.raise_signal(signal.SIGTERM)
time.sleep(0.2)
print("alive", flush=True)
signal.signal(signal.SIGTERM, earlier)
signal.set_wakeup_fd(-1)
signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_spares_a_program_with_a_handler_and_a_workers_parent():
    job = run_python(["-c", _SIGTERM_IS_LEFT_ALONE])
    assert job.stdout.split() == ["handled", "-15", "handled", "alive"], job.stderr
    assert job.returncode == -signal.SIGTERM


def test_nccls_watchdog_minds_its_own_rank():
    """Ranks on one host share a board, and one that is idle must not hide one that is stuck."""
    agreement = Agreement(SingleWorld(), 0.2, one_host=True)
    agreement.words[FIRST_RUNNING_WORD + 1] = 1
    for rank, gives_up in [(0, False), (1, True)]:
        transport = mock.Mock(agreement=agreement, rank=rank, _closed=threading.Event())
        timer = threading.Timer(30 if gives_up else 0.6, transport._closed.set)
        timer.start()
        with mock.patch("distgemm.comm.nccl.leave") as leave:
            NcclTransport._watch(transport)
        timer.cancel()
        assert bool(agreement.words[FAILURE_WORD]) == gives_up
        assert leave.called == gives_up
