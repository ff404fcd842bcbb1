"""Several hosts, and one whose peer memory does not work: on GPUs, or else on tests/fake_gpu.py."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as cu

import distgemm as dg
from distgemm.comm import mapped, peer, vmm
from distgemm.cuda.driver import CudaError
from distgemm.functional import all_gather, reduce_scatter
from distgemm.launch import launched_rank, launched_size
from distgemm.ops import exchange
from distgemm.runtime import link
from distgemm.schedules.cost import Link
from distgemm.schedules.program import Chunking
from distgemm.spec.leaves import add_pairwise
from distgemm.tools.bench import baselines
from distgemm.tools.bench.case import COLLECTIVES, Case
from distgemm.tools.bench.measure import measure
from distgemm.tools.bench.timing import Effort
from tests import fake_gpu
from tests.exact import (
    Numbers,
    assert_exact,
    check_all_reduce,
    check_gather,
    check_gather_b,
    check_scatter,
    forcing,
    lopsided,
    part,
    pose_as_hosts,
    product,
    sharded_along_k,
)
from tests.jobs import FOLDER_VARIABLE, chosen, reported
from tests.programs import encoded_operations, experts, gpu_operations

TIMEOUT = 30


def check_all(group, numbers, shape=(203, 136), n=328, **options):
    uneven = lopsided(shape[0], group.size)
    check_gather(group, numbers, shape, n, sizes=uneven, **options)
    check_gather_b(group, numbers, shape, n, **options)
    check_scatter(group, numbers, shape, n, sizes=uneven, **options)
    check_scatter(group, numbers, shape, n, dim=-1, **options)
    check_all_reduce(group, numbers, shape, n, **options)


def spans(group, numbers):
    for chunking in (Chunking(), Chunking(span="host"), Chunking(3, span="all")):
        with forcing(group, chunking):
            check_all(group, numbers, (600, 136), 1100, schedule="hierarchical")


def plain_collectives(group, numbers):
    whole, sizes = numbers(37, 50), lopsided(37, group.size)
    assert_exact(all_gather(part(whole, sizes, group.rank, 0), group), whole)
    assert_exact(all_gather(group.shard(whole, 1), group, 1), whole)
    assert_exact(reduce_scatter(whole, group), group.shard(whole) * group.size)
    # Two ranks of one host add up to more than fp16 holds, and all ranks to nothing.
    large = 60000 * ([1, 1, -1, -1] + [0] * group.size)[group.rank]
    terms = torch.full((9, 8), large, dtype=torch.float16, device=group.device)
    assert_exact(dg.all_reduce(terms, group), torch.zeros_like(terms))


def equal_rows(group, numbers):
    generator = torch.Generator(group.device).manual_seed(group.rank)
    row, b = (torch.randn(n, 256, generator=generator, device=group.device) for n in (1, 600))
    for rows in (5, 256, 1001):
        a = row.expand(rows, -1).bfloat16()
        scattered = all_gather(dg.gemm_reduce_scatter(a, b.bfloat16().T, group), group)
        reduced = all_gather(dg.gemm_all_reduce(a, b.bfloat16().T, group), group)
        assert all((result == result[0]).all() for result in (scattered, reduced))


def captured_with_uneven_shards(group, numbers):
    x, sizes = numbers(203, 136), lopsided(203, group.size)
    a, b, _ = sharded_along_k(group, numbers, (203, 136), 328)
    weight, shard = numbers(64, 136).T, part(x, sizes, group.rank, 0)

    def calls():
        return [
            result
            for schedule in ("auto", "hierarchical", "nccl")
            for result in (
                dg.all_gather_gemm(shard, weight, group, schedule=schedule),
                dg.gemm_reduce_scatter(a, b, group, sizes=sizes, schedule=schedule),
                dg.gemm_all_reduce(a, b, group, schedule=schedule),
            )
        ]

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        results = calls()
    for _ in range(5):
        *operands, total = sharded_along_k(group, numbers, (203, 136), 328)
        for captured, fresh in zip((a, b, x), (*operands, numbers(203, 136)), strict=True):
            captured.copy_(fresh)
        graph.replay()
        expected = [product(x, weight), part(total, sizes, group.rank, 0), total] * 3
        for index, pair in enumerate(zip(results, expected, strict=True)):
            assert_exact(*pair, f"in result {index}")


def bytes_between_hosts(group, numbers):
    """As the fake NCCL counts them."""
    hosts = group.runtime.transport.hosts
    a, b = numbers(64, 128), numbers(128, 128)
    everywhere = torch.ones(group.size, 64, dtype=torch.bool)
    for passes, call in [
        (1, lambda: dg.all_gather_gemm(group.shard(a), b, group, schedule="hierarchical")),
        (1, lambda: dg.gemm_reduce_scatter(a, b, group)),
        (2, lambda: dg.gemm_all_reduce(a, b, group)),
        (1, lambda: exchange.combine(a, everywhere, group, group.split(64))),
    ]:
        NCCL.sent = [0] * group.size
        call()
        own = sum(n for n, host in zip(NCCL.sent, hosts, strict=True) if host != hosts[group.rank])
        assert sum(group.runtime.from_every_rank("bytes", own)) == passes * max(hosts) * a.nbytes


def invariant(group, numbers):
    """Every operation has the bits of a local GEMM, whose numbers here round differently."""
    generator = torch.Generator(group.device).manual_seed(0)
    a, weight = (torch.randn(n, 512, generator=generator, device=group.device) for n in (75, 136))
    a, b = a.bfloat16(), weight.bfloat16().T
    whole, own = dg.gemm(a, b, invariant=True), (group.shard(a, 1), group.shard(b))
    for schedule in ("auto", "hierarchical", "nccl"):
        for dim in (0, 1):
            options = {"schedule": schedule, "invariant": True}
            result = dg.all_gather_gemm(group.shard(a, dim), b, group, dim, **options)
            assert_exact(result, whole, str(group.last_plan))
    for operation, expected, schedules in [
        (dg.gemm_reduce_scatter, group.shard(whole), ("auto", "direct", "sequential")),
        (dg.gemm_all_reduce, whole, ("auto", "one-shot", "two-shot")),
    ]:
        for schedule in schedules:
            result = operation(*own, group, schedule=schedule, invariant=True)
            assert_exact(result, expected, str(group.last_plan))
        for schedule in ("hierarchical", "nccl"):
            with pytest.raises(ValueError, match="cannot be invariant"):
                operation(*own, group, schedule=schedule, invariant=True)
    terms = a.view(75, group.size, -1).float().unbind(1)
    total = dg.all_reduce(terms[group.rank] / 3, group, invariant=True)
    assert_exact(total, add_pairwise([term / 3 for term in terms]))


def routed_tokens(group, numbers):
    """Whole experts' rows reach the ranks that they chose, and come back added."""
    sizes = lopsided(83, group.size)
    x, chosen = numbers(83, 40), numbers(group.size, 83) > 0
    own, wanted = part(x, sizes, group.rank, 0), chosen[group.rank]
    assert_exact(exchange.dispatch(own, chosen, group, sizes)[wanted], x[wanted])
    total = exchange.combine(x * wanted[:, None], chosen, group, sizes)
    assert_exact(total, part(x * chosen.sum(0)[:, None], sizes, group.rank, 0))


def by_nccl_alone(group, numbers):
    with dg.init(timeout=TIMEOUT, transport="nccl") as other:
        for schedule in ("hierarchical", "nccl", "auto"):
            check_all(other, numbers, schedule=schedule)
        invariant(other, numbers)
        assert other.last_plan.transport == "nccl"
        assert "because init was given transport='nccl'" in other.last_plan.why


def peer_memory_or_nothing(group, numbers):
    with pytest.raises(dg.DistGemmError, match=r"'peer' cannot run, because .* several hosts"):
        dg.init(timeout=TIMEOUT, transport="peer")


def falls_back(fault, reason):
    """The fault is the last rank's alone."""
    last = launched_rank() == launched_size() - 1
    with fault if last else contextlib.nullcontext():
        with pytest.raises(dg.DistGemmError, match=reason):
            dg.init(timeout=TIMEOUT, transport="peer")
        group = dg.init(timeout=TIMEOUT)
    with group:
        check_all(group, Numbers(group.device))
        routed_tokens(group, Numbers(group.device))
        group.synchronize()
        assert group.last_plan.transport == "nccl"
        assert reason in group.last_plan.why
    assert "NCCL_P2P_DISABLE" not in os.environ


def lost_stores(group, numbers):
    falls_back(mock.patch.object(peer.PeerTransport, "_store_by_kernel"), "by a kernel does not")
    assert NCCL is None or not NCCL.peer_access[-1]


def lost_copies(group, numbers):
    falls_back(mock.patch.object(peer, "copy_rows"), "by a copy does not arrive")


def lost_flags(group, numbers):
    falls_back(mock.patch.object(peer, "raise_flags"), "by a stream write does not arrive")


def lost_chunks(group, numbers):
    falls_back(mock.patch.object(mapped.MappedRound, "carry"), "to rank 0 does not arrive")


def refused_mapping(group, numbers):
    falls_back(mock.patch.object(vmm, "adopt", side_effect=CudaError("no")), "cannot map")
    assert NCCL is None or NCCL.peer_access[-1]


def refused_2d_copies(group, numbers):
    refusal = (cu.CUresult.CUDA_ERROR_INVALID_VALUE,)
    fault = mock.patch.object(cu, "cuMemcpy2DAsync", return_value=refusal)
    falls_back(fault, "cannot write to a peer: CUDA_ERROR_INVALID_VALUE")


def nccl_p2p_disable(group, numbers):
    with mock.patch.dict(os.environ, {"NCCL_P2P_DISABLE": "1"} if group.rank == 1 else {}):
        for transport, name in [("auto", "nccl"), ("peer", "peer memory")]:
            with dg.init(timeout=TIMEOUT, transport=transport) as other:
                check_gather(other, numbers, (64, 64), 64)
                assert other.last_plan.transport == name
                assert ("NCCL_P2P_DISABLE" in other.last_plan.why) == (name == "nccl")


def remembered_link(group, numbers):
    """Jobs keep their plans through noise, but not those of a job that others disturbed."""
    disturbed, idle = Link.nominal(37e9, 5e-6), Link.nominal(370e9, 5e-6)
    noisy, lopsided_fit = Link.nominal(400e9, 4e-6), Link.nominal(3000e9, 60e-6)
    jobs = [(disturbed,) * 2, (idle,) * 2, (noisy, idle), (disturbed, idle), (lopsided_fit, idle)]
    with mock.patch.object(link, "cache_directory", return_value=Path(os.environ[FOLDER_VARIABLE])):
        for measured, expected in jobs:
            measuring = mock.patch.object(link, "measure_link", return_value=measured)
            with measuring, dg.init(timeout=TIMEOUT) as other:
                assert other.runtime.link == expected


def mistakes(group, numbers):
    with pytest.raises(ValueError, match="schedule 'nccl' needs a group that uses NCCL"):
        check_gather(group, numbers, (64, 64), 64, schedule="nccl")
    with pytest.raises(dg.MismatchError, match="rank 1 has backend=None and transport='nccl'"):
        dg.init(timeout=TIMEOUT, transport="nccl" if group.rank == 1 else "auto")
    with pytest.raises((ValueError, dg.DistGemmError), match="transport must be one of"):
        dg.init(timeout=TIMEOUT, transport="fast" if group.rank == 1 else "auto")
    check_all(group, numbers, schedule="hierarchical")


def benchmarks(group, numbers):
    """The baselines wait in their own way, and `measure` raises if one's result is wrong."""
    with mock.patch.object(baselines, "_second_stream", return_value=3):
        for op in (*COLLECTIVES, "mlp"):
            case = Case(op, 24 * group.size, 24 * group.size, 96, group.size)
            assert measure(case, group, Effort(2, 0, 1)).wrong_elements == 0


CASES = [spans, plain_collectives, equal_rows, captured_with_uneven_shards, bytes_between_hosts]
CASES += [
    benchmarks,
    invariant,
    routed_tokens,
    by_nccl_alone,
    peer_memory_or_nothing,
    nccl_p2p_disable,
    remembered_link,
    mistakes,
]
FAULTS = [lost_stores, lost_copies, lost_flags, lost_chunks, refused_mapping, refused_2d_copies]

if __name__ == "__main__":
    NCCL = fake_gpu.install() if "--fake" in sys.argv else None
    if NCCL is None:
        pose_as_hosts()
    else:
        host = os.environ["TEST_LAYOUT"][launched_rank()]
        mock.patch("distgemm.comm.topology.host_id", return_value=host).start()
    others = [*gpu_operations.SECTIONS, *encoded_operations.SECTIONS, *experts.SECTIONS]
    with dg.init(timeout=TIMEOUT if torch.cuda.is_available() else 120) as everyone:
        for case in chosen([*CASES, *FAULTS, *others]):
            with reported(case.__name__):
                case(everyone, Numbers(everyone.device))
                everyone.synchronize()
                print(f"over {everyone.runtime.transport.name}.")
