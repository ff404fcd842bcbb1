"""Breaks the library in one way after another, and sees that the doctor's checks notice.

Usage: diagnoses.py SECTION...
"""

import contextlib
import sys
import time
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.comm.agreement import Agreement
from distgemm.comm.host import HostRound
from distgemm.cuda import jit
from distgemm.launch import launched_rank
from distgemm.tools.doctor import job, pairs
from distgemm.tools.doctor.report import Report
from distgemm.tools.doctor.soak import soak
from tests.jobs import reported

TIMEOUT = 60


def failures(operations=20):
    report = Report(None)
    job.examine(report, operations, TIMEOUT, None)
    return [finding for finding in report.findings if finding["status"] == "FAILED"]


@contextlib.contextmanager
def corrupting(least_elements):
    """The last element of rank 0's larger chunks reaches rank 1 changed."""
    send = HostRound.send

    def faulty(round, frame, source, chunk):
        if (chunk.sender, chunk.rank) == (0, 1) and source.numel() >= least_elements:
            frame.copy(changed := torch.empty(source.shape, dtype=source.dtype), source)
            source = changed
            frame.call(torch.Tensor.zero_, source[-1, -1])
        send(round, frame, source, chunk)

    with mock.patch.object(HostRound, "send", faulty):
        yield


def lost_writes_at_init():
    with corrupting(1):
        with pytest.raises(dg.DistGemmError, match="rank 0 writes to rank 1 does not arrive"):
            dg.init(timeout=TIMEOUT)
        (failure,) = failures()
    assert failure["check"] == "ranks"
    assert "rank 0 writes to rank 1" in failure["summary"]


def one_wrong_element():
    with corrupting(1 << 20):
        (failure,) = failures()
    assert (failure["check"], failure["summary"].count("WRONG")) == ("links", 1), failure
    assert "rank 0 writes to rank 1" in failure["advice"]
    damaged = [pair for pair in failure["details"] if pair["wrong_elements"]]
    assert [(p["sender"], p["receiver"], p["wrong_elements"]) for p in damaged] == [(0, 1, 1)]


def error_on_another_rank():
    broken = mock.patch.object(pairs, "pattern", side_effect=OSError("the GPU fell off the bus"))
    with broken if launched_rank() == 2 else contextlib.nullcontext():
        (failure,) = failures()
    assert failure["summary"] == "rank 2: OSError: the GPU fell off the bus"
    assert "_try_pair" in failure["details"][2]


def leak():
    kept, exchange = [], Agreement.exchange

    def leaky(*arguments):
        if launched_rank() == 1:
            kept.append(b"x" * (1 << 20) if arguments[0].sequence > 1 << 31 else None)
        return exchange(*arguments)

    with mock.patch.object(Agreement, "exchange", leaky):
        (failure,) = failures(100)
    assert failure["summary"] == "memory did not stay flat"


def counters_wrap():
    with dg.init(timeout=TIMEOUT) as group:
        (finding,) = soak(group, 200)
        assert finding.status == "ok"
        assert 0 < group.runtime.agreement.sequence - (1 << 32) < 200


def assert_soak_fails(group):
    """A broken protocol may also lose a flag, and then ends in a timeout."""
    try:
        (finding,) = soak(group, 2000)
    except dg.PeerTimeout:
        return
    finally:
        group._abandon()
    assert finding.status == "FAILED"
    assert "wrong elements in" in finding.summary


def without_flag_waits():
    group = dg.init(timeout=TIMEOUT)
    with mock.patch.object(HostRound, "wait"):
        assert_soak_fails(group)


def without_the_release():
    """On CPU ranks, the agreement on a call is what says that the last call's memory is free."""
    group = dg.init(timeout=TIMEOUT)
    a, b = torch.ones(2, 8, 8)
    dg.all_gather_gemm(a, b, group, schedule="sequential")
    group.runtime.forget()

    def without_waiting(agreement, message):
        return (message,) * agreement.size

    def slowly(round, frame, chunks, wait=HostRound.wait):
        wait(round, frame, chunks)
        frame.call(time.sleep, 0.5 * (group.rank == 0))

    def results():
        try:
            for value in (2, 3):
                yield dg.all_gather_gemm(value * a, b, group, schedule="sequential") / (8 * value)
        except dg.PeerTimeout:
            return

    with mock.patch.object(HostRound, "wait", slowly):
        assert all((result == 1).all() for result in results())
        group.runtime.agreement.confirm(None)
        group.runtime.agreement.timeout = 2
        with mock.patch.object(Agreement, "_exchange_on_board", without_waiting):
            first = next(calls := results(), None)
            next(calls, None)
    assert group.rank != 0 or first is None or (first != 1).any()
    group._abandon()


def remove_from_kernels(name, line, replacement=b""):
    """Before any kernel is loaded, so each of these sections needs a job of its own."""
    files = jit._files()
    assert files[name].count(line) == 1
    files[name] = files[name].replace(line, replacement)


KERNEL_LINES = {
    "inbox_without_waiting": ("inbox.cuh", b"low != kVacant && high != kVacant", b"true"),
    "inbox_without_vacating": ("inbox.cuh", b"post_parcel(address, {kVacant, kVacant});"),
    "kernel_without_flag_waits": ("loader.cuh", b"wait_for_flag(tables.control, wait);"),
    "kernel_without_the_release": (
        "round.cu",
        b"if (hear(control, peer, plan, round))\n"
        b"        acquire(reinterpret_cast<const u32*>(&control->entered[peer][round % 2]));",
    ),
}


def without_kernel_line(name):
    remove_from_kernels(*KERNEL_LINES[name])
    with contextlib.suppress(dg.PeerTimeout):  # `init` runs rounds too
        assert_soak_fails(dg.init(timeout=10))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with reported(name):
            without_kernel_line(name) if name in KERNEL_LINES else globals()[name]()
