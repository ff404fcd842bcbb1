"""One rank lets the others down. Each section opens a group of its own, with a short timeout."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm import launch
from distgemm.comm.agreement import FAILURE_WORD
from distgemm.cuda.arguments import Control
from tests.exact import Numbers, check_gather, check_scatter, pose_as_hosts
from tests.jobs import reported
from tests.ranks import eventually

TIMEOUT = 2
NCCL_TIMEOUT = 6  # it has to connect within that, too


def meet(everyone):
    """Outside the group under test."""
    everyone.exchange(b"", 120)


def assert_unusable(group, kind):
    a = torch.ones(8, 8, dtype=torch.bfloat16, device=group.device)
    with pytest.raises(kind, match="can no longer be used"):
        dg.all_gather_gemm(a, a, group)
    assert (a @ a == 8).all()  # the device still works
    group.close()


def warm_up(group, everyone):
    """Compiling is no part of what the short timeout is for."""
    numbers = Numbers(group.device)
    meet(everyone)
    check_gather(group, numbers, (64, 64), 64, schedule="rotate")
    check_scatter(group, numbers, (64, 64), 64, schedule="direct")
    return numbers


def skipped_call(group, everyone):
    numbers, culprit = warm_up(group, everyone), group.size - 1
    if group.rank != culprit:
        with pytest.raises(dg.PeerTimeout, match=f"all_gather_gemm: .*rank {culprit}"):
            check_gather(group, numbers, (64, 64), 64)
    meet(everyone)
    assert_unusable(group, dg.PeerTimeout)


def closed_early(group, everyone):
    numbers = warm_up(group, everyone)
    if group.rank == 0:
        agreement = group.runtime.agreement

        def leave_slowly(leave=agreement.close):
            """The peers' complaint is about no work of this rank's, however soon it comes."""
            leave()
            assert eventually(lambda: agreement.words[FAILURE_WORD])

        with mock.patch.object(agreement, "close", leave_slowly):
            group.close()
        with pytest.raises(dg.DistGemmError, match="the group is closed"):
            group.synchronize()
    else:
        with pytest.raises(dg.PeerTimeout, match="rank 0 closed the group"):
            check_scatter(group, numbers, (64, 64), 64)
        assert_unusable(group, dg.PeerTimeout)


def withheld_chunk(group, everyone):
    """Rank 0 agrees to a gather but sends nothing, so the others stall inside the operation."""
    numbers = warm_up(group, everyone)
    a, b = numbers(32, 64), numbers(64, 64).T
    amax = torch.zeros((), device=group.device)
    dg.all_gather_gemm(a, b, group, schedule="rotate", amax=amax)
    withholding = contextlib.ExitStack()
    if group.rank == 0:
        group.runtime.forget()
        for silent in ("comm.transport.Round", "comm.mapped.MappedRound"):
            withholding.enter_context(mock.patch(f"distgemm.{silent}.send_copies"))
        withholding.enter_context(mock.patch("distgemm.runtime.fused._queue", return_value=0))
    out = torch.zeros(32 * group.size, 64, dtype=a.dtype, device=group.device)

    def gather():
        dg.all_gather_gemm(a, b, group, schedule="rotate", out=out, amax=amax)
        group.synchronize()

    if group.rank == 0:
        with withholding:
            dg.all_gather_gemm(a, b, group, schedule="rotate", amax=amax)
    else:
        with pytest.raises(dg.PeerTimeout, match=r"all_gather_gemm: .* for rank 0"):
            gather()
        assert out.isnan().all()
        assert amax.isnan()
    meet(everyone)
    with pytest.raises(dg.PeerTimeout):
        group.synchronize()
    assert_unusable(group, dg.PeerTimeout)


def captured(group, everyone):
    numbers = warm_up(group, everyone)
    a, b = numbers(64, 64), numbers(64, 64).T
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    results = []
    for graph in graphs:
        dg.gemm_reduce_scatter(a, b, group, schedule="direct")
        meet(everyone)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results.append(dg.gemm_reduce_scatter(a, b, group, schedule="direct"))
    meet(everyone)
    return graphs, results


def skipped_replay(group, everyone):
    graphs, results = captured(group, everyone)
    if group.rank != 0:
        graphs[0].replay()
        with pytest.raises(dg.PeerTimeout, match=r"gemm_reduce_scatter: .* for (rank 0|a rank)"):
            group.synchronize()
        assert results[0].isnan().all()
        assert_unusable(group, dg.PeerTimeout)
    meet(everyone)


def replays_out_of_order(group, everyone):
    graphs, results = captured(group, everyone)
    for graph in graphs[:: -1 if group.rank == 0 else 1]:
        graph.replay()
    with pytest.raises(dg.MismatchError, match="same order"):
        group.synchronize()
    assert all(result.isnan().all() for result in results)
    meet(everyone)
    assert_unusable(group, dg.MismatchError)


def failure_on_another_host(group, everyone):
    """A rank whose wait gave up sends on what it has, so the other hosts must not trust that."""
    graphs, results = captured(group, everyone)
    if group.rank == 0:
        group.runtime.transport.memory[Control.poisoned.offset] = 1
    graphs[0].replay()
    with pytest.raises(dg.PeerTimeout, match="gemm_reduce_scatter"):
        group.synchronize()
    assert results[0].isnan().all()


def late_rank(group, everyone, act, operation, culprit=1):
    """The culprit comes once the others have given up, and is told so."""
    if group.rank == culprit:
        meet(everyone)
    with pytest.raises(dg.PeerTimeout, match=f"{operation}: .*rank {culprit}"):  # noqa: PT012
        act()
        group.synchronize()
    if group.rank != culprit:
        meet(everyone)


def late_call(group, everyone):
    numbers = warm_up(group, everyone)
    late_rank(group, everyone, lambda: check_scatter(group, numbers, (64, 64), 64), "scatter")
    assert_unusable(group, dg.PeerTimeout)


def late_replay(group, everyone):
    graphs, results = captured(group, everyone)
    late_rank(group, everyone, graphs[0].replay, "scatter")
    assert results[0].isnan().all()
    assert_unusable(group, dg.PeerTimeout)


def late_device(group, everyone):
    """The hosts agree in time, but one rank's GPU is busy past the timeout."""
    numbers = warm_up(group, everyone)
    a, b = numbers(32, 64), numbers(64, 64).T
    dg.all_gather_gemm(a, b, group, schedule="rotate")
    if group.rank == 1:
        torch.cuda._sleep(int(3e9 * TIMEOUT))
    result = dg.all_gather_gemm(a, b, group, schedule="rotate")
    with pytest.raises(dg.PeerTimeout, match=r"all_gather_gemm: .* for rank 1"):
        group.synchronize()
    assert result.isnan().all()
    assert_unusable(group, dg.PeerTimeout)


def growth_in_capture(group, everyone):
    numbers = warm_up(group, everyone)
    a, b = numbers(1 << 15, 1024), numbers(64, 1024).T
    with (
        pytest.raises(dg.DistGemmError, match="make this call once before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        dg.all_gather_gemm(a, b, group)
    warm_up(group, everyone)


def lost_writes(group, everyone):
    """`init` notices a link that drops its data, and leaves nothing behind that stops a retry."""
    from distgemm.comm.mapped import MappedRound

    carry = MappedRound.carry

    def lossy(round, source, pitch, chunk, stream):
        if (chunk.sender, chunk.rank) != (0, 1):
            carry(round, source, pitch, chunk, stream)

    with (
        mock.patch.object(MappedRound, "carry", lossy),
        pytest.raises(dg.DistGemmError, match="rank 0 writes to rank 1"),
    ):
        dg.init(timeout=TIMEOUT, transport="peer")
    with dg.init(timeout=TIMEOUT) as again:
        warm_up(again, everyone)
        transport = again.runtime.transport
        assert transport.copies_run_beside_kernels
        transport.copies_run_beside_kernels = False
        again.runtime.forget()
        for _ in range(3):
            warm_up(again, everyone)
        again.synchronize()
        meet(everyone)
        if again.rank == 0:
            # Copies within one GPU need SMs, so the probe must fail once its kernel takes them all.
            with mock.patch.object(transport, "_sms", transport.gpu.sms):
                assert not transport._copies_run_beside_a_kernel()
        meet(everyone)


def main():
    pose_as_hosts()
    everyone = launch.connect(timeout=120)
    # A first group with time to spare compiles the kernels and measures the link.
    with dg.init(timeout=30 if torch.cuda.is_available() else 120) as group:
        numbers = warm_up(group, everyone)
        dg.all_gather_gemm(numbers(32, 64), numbers(64, 64).T, group, schedule="rotate")
        dg.gemm_reduce_scatter(numbers(64, 64), numbers(64, 64).T, group, schedule="direct")
    timeout = NCCL_TIMEOUT if "nccl" in group.last_plan.transport else TIMEOUT
    for name in sys.argv[1:]:
        with reported(name):
            meet(everyone)
            group = dg.init(timeout=timeout)
            globals()[name](group, everyone)
            meet(everyone)
            group._abandon()


if __name__ == "__main__":
    main()
