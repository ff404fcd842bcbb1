"""Checks the distributed operations on whatever ranks it is started on.

Usage: operations.py [--backend=NAME] [SECTION...]. Prints a line for each section that passes.
"""

import os
import sys

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.autograd.dispatch import apply
from distgemm.schedules.program import Chunking
from distgemm.spec.spec import Spec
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
from tests.jobs import chosen, reported

# On one host `hierarchical` is one of the others, and only a group that uses NCCL has `nccl`.
_OF_THIS_JOB = tuple(os.environ.get("TEST_SCHEDULES", "").split())
GATHERS = ("rotate", "sequential", *_OF_THIS_JOB)
SCATTERS = ("direct", "ring", "sequential", *_OF_THIS_JOB)
ALL_REDUCES = ("one-shot", "two-shot", "sequential", *_OF_THIS_JOB)


def schedules(group, numbers):
    for shape, n in [((384, 512), 768), ((203, 136), 328)]:
        uneven = lopsided(shape[0], group.size)
        for schedule in GATHERS:
            check_gather(group, numbers, shape, n, schedule=schedule)
            check_gather(group, numbers, shape, n, sizes=uneven, schedule=schedule)
            check_gather(group, numbers, shape, n, dim=-1, schedule=schedule)
            check_gather_b(group, numbers, shape, n, schedule=schedule)
            assert group.last_plan.schedule == schedule
        for schedule in SCATTERS:
            check_scatter(group, numbers, shape, n, schedule=schedule)
            check_scatter(group, numbers, shape, n, sizes=uneven, schedule=schedule)
            check_scatter(group, numbers, shape, n, dim=-1, schedule=schedule)
            sizes = lopsided(n, group.size)
            check_scatter(group, numbers, shape, n, dim=-1, sizes=sizes, schedule=schedule)
            assert group.last_plan.schedule == schedule
        for schedule in ALL_REDUCES:
            check_all_reduce(group, numbers, shape, n, schedule=schedule)
            assert group.last_plan.schedule == schedule


def slabs(group, numbers):
    shape, n = (300, 1096), 1100
    for chunking in (Chunking(4, range(1, 2), joined=True), Chunking(3, batch=2)):
        with forcing(group, chunking):
            check_gather(group, numbers, shape, n, schedule="rotate")
            check_gather_b(group, numbers, shape, n, schedule="rotate")
    with forcing(group, Chunking(4)):
        for schedule in ("direct", "ring"):
            check_scatter(group, numbers, shape, n, schedule=schedule)
            check_scatter(group, numbers, (n, 256), 300, dim=1, schedule=schedule)
        check_all_reduce(group, numbers, shape, n, schedule="two-shot")
        assert group.last_plan.chunking == Chunking(4)


def regather(group, numbers):
    """The backward pass of a gather moves the shards again while it scatters."""
    a, b, total = sharded_along_k(group, numbers, (203, 136), 328)
    whole, sizes = numbers(203, 328), lopsided(203, group.size)
    for schedule in SCATTERS * 2:
        spec = Spec("scatter_and_regather", "a,b,shard", sizes=tuple(sizes), schedule=schedule)
        result, gathered = apply(spec, [a, b, part(whole, sizes, group.rank, 0)], group)
        assert_exact(result, part(total, sizes, group.rank, 0), schedule)
        assert_exact(gathered, whole, schedule)


def shapes(group, numbers):
    checks = (check_gather, check_scatter, check_all_reduce)
    for m in (17, 1, 0, 1023):
        for check in checks:
            check(group, numbers, (m, 256), 256)
    for shape, n in [((9, 0), 16), ((9, 16), 0), ((9, 1), 1), ((31, 37), 41), ((2, 3, 7, 24), 16)]:
        for check in checks:
            check(group, numbers, shape, n)
    for dim in (0, 1, 2, -1):
        check_gather(group, numbers, (3, 9, 2, 40), 64, dim=dim)
        check_scatter(group, numbers, (3, 9, 2, 40), 64, dim=dim)
    check_gather(group, numbers, (64,), 64)
    check_scatter(group, numbers, (64,), 64)


def dtypes(group, numbers):
    for dtype in (torch.float16, torch.float32):
        for check in (check_gather, check_scatter, check_all_reduce):
            check(group, numbers, (50, 128), 128, dtype=dtype)
    assert group.last_plan.backend != "hopper"
    if group.size == 1:
        return
    # 257 has no bf16 form, so only unrounded partial sums leave the 1.
    a = torch.zeros(group.size, 8, dtype=torch.bfloat16, device=group.device)
    if group.rank < 2:
        a[:, :2] = torch.tensor([[256, 1], [-256, 0]])[group.rank]
    b = torch.ones(8, 8, dtype=torch.bfloat16, device=group.device)
    for operation, names in [(dg.gemm_reduce_scatter, SCATTERS), (dg.gemm_all_reduce, ALL_REDUCES)]:
        for schedule in names:
            result = operation(a, b, group, schedule=schedule, reduce_dtype=torch.float32)
            assert_exact(result, torch.ones_like(result), schedule)


def layouts(group, numbers):
    def odd(matrix):
        wide = matrix.new_zeros(matrix.shape[0], 2 * matrix.shape[1] + 1)
        return wide[:, 1::2].copy_(matrix)

    for arrange in (lambda matrix: matrix.T.contiguous().T, odd):
        a, b = numbers(16 * group.size, 64), numbers(64, 48)
        out = arrange(torch.empty_like(a[:, :48]))
        assert dg.all_gather_gemm(arrange(group.shard(a)), b, group, out=out) is out
        assert_exact(out, product(a, b))
        a, b, total = sharded_along_k(group, numbers, (40, 16 * group.size), 48)
        out = arrange(torch.empty_like(total, dtype=torch.bfloat16))
        assert_exact(dg.gemm_all_reduce(arrange(a), arrange(b.contiguous()), group, out=out), total)


def epilogues(group, numbers):
    def close(result, expected):
        torch.testing.assert_close(result.float(), expected, rtol=2**-8, atol=1e-4)

    a, b, bias, c = numbers(70, 64), numbers(40, 64).T, numbers(40), numbers(70, 40)
    keywords = {"alpha": 0.25, "beta": 2, "bias": bias, "activation": "gelu"}
    for schedule in GATHERS:
        result = dg.all_gather_gemm(group.shard(a), b, group, c=c, schedule=schedule, **keywords)
        close(result, F.gelu(0.25 * product(a, b) + 2 * c + bias))
    shard = group.shard(b, 1)
    gathered, result = dg.all_gather_gemm(
        a, shard, group, gather="b", c=c, return_gathered=True, **keywords
    )
    assert_exact(gathered, b)
    close(result, F.gelu(0.25 * product(a, b) + 2 * c + bias))

    a, b, total = sharded_along_k(group, numbers, (70, 64), 40)
    expected = F.gelu(0.25 * total + 2 * c + bias)
    for schedule in ALL_REDUCES:
        close(dg.gemm_all_reduce(a, b, group, c=c, schedule=schedule, **keywords), expected)
    for schedule in SCATTERS:
        result = dg.gemm_reduce_scatter(
            a, b, group, c=group.shard(c), schedule=schedule, **keywords
        )
        close(result, group.shard(expected))
    accumulator = group.shard(c, 1).float() + 0.5
    before, own_bias = accumulator.clone(), group.shard(bias)
    dg.gemm_reduce_scatter(a, b, group, -1, c=accumulator, out=accumulator, bias=own_bias)
    assert_exact(accumulator, group.shard(total, 1) + before + own_bias)


def lists(group, numbers):
    a = numbers(2, 45, 64)
    for widths in [(136, 24, 24), (8, 0, 16, 24, 72)]:
        bs = [numbers(width, 64).T for width in widths]
        biases = [numbers(width) if width != 24 else None for width in widths]
        gathered, results = dg.all_gather_gemm(
            group.shard(a, 1), bs, group, 1, bias=biases, return_gathered=True
        )
        assert_exact(gathered, a)
        for result, b, bias in zip(results, bs, biases, strict=True):
            assert_exact(result, product(a, b) + (0 if bias is None else bias))
    pair = [numbers(88, 64).T, numbers(88, 64).T]
    result, gate, up = dg.all_gather_gemm(
        group.shard(a, 1), pair, group, 1, activation="swiglu", return_preactivations=True
    )
    assert_exact(gate, product(a, pair[0]))
    assert_exact(up, product(a, pair[1]))
    torch.testing.assert_close(result.float(), F.silu(gate.float()) * up, rtol=2**-8, atol=1e-4)


def same_bits(group, numbers):
    generator = torch.Generator(group.device).manual_seed(group.rank)
    a, b = torch.randn(2, 384, 512, generator=generator, device=group.device).bfloat16()
    calls = [
        (dg.all_gather_gemm, GATHERS),
        (dg.gemm_reduce_scatter, SCATTERS),
        (dg.gemm_all_reduce, ALL_REDUCES),
    ]
    for operation, names in calls:
        for schedule in names:
            first, *again = (operation(a, b.T, group, schedule=schedule) for _ in range(4))
            assert all(torch.equal(first, result) for result in again), schedule
            if operation is dg.gemm_all_reduce:
                everyone, _ = dg.all_gather_gemm(first[None], first, group, return_gathered=True)
                assert all(torch.equal(first, result) for result in everyone), schedule


def subgroups(group, numbers):
    """Tensor parallel inside data parallel: groups side by side in one process."""
    if group.runtime.agreement.world.launcher != "mpi":
        return
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(2 * group.rank // group.size)
    with dg.init(comm=half, timeout=group.runtime.agreement.timeout) as inner:
        assert inner.size == half.size < group.size
        for _ in range(2):
            for each in (inner, group):
                check_gather(each, numbers, (96, 64), 64)
                check_scatter(each, numbers, (96, 64), 64)


def bad_arguments(group, numbers):
    a, b = numbers(8, 16), numbers(16, 8)
    culprit = group.rank == group.size - 1
    mistakes = [
        (TypeError, "a has dtype torch.int32", {"a": a.int()}),
        (TypeError, "b has dtype torch.float16", {"b": b.half()}),
        (TypeError, "b must be a tensor", {"b": None}),
        (ValueError, "a is on meta", {"a": a.to("meta")}),
        (ValueError, r"b has shape \(8, 16\)", {"b": b.T}),
        (ValueError, r"bias has shape \(7,\)", {"bias": numbers(7)}),
        (ValueError, r"out has shape \(3, 3\)", {"out": numbers(3, 3)}),
        (ValueError, r"c has shape \(3, 3\)", {"c": numbers(3, 3)}),
        (ValueError, "schedule must be one of", {"schedule": "fast"}),
        (ValueError, "activation must be one of", {"activation": "tanh"}),
        (TypeError, "bais", {"bais": None}),
    ]
    if group.size > 1:
        mistakes += [
            (
                dg.MismatchError,
                "dtype is bfloat16 on rank 0, but float16",
                {"a": a.half(), "b": b.half()},
            ),
            (dg.MismatchError, "alpha is 1.0 on rank 0, but 2.0", {"alpha": 2}),
        ]
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter, dg.gemm_all_reduce):
        for kind, text, mistake in mistakes:
            with pytest.raises(kind, match=text):
                operation(**{"a": a, "b": b, "group": group, **(mistake if culprit else {})})
    with torch.inference_mode(culprit):
        out = torch.empty_like(b[:8])
    with pytest.raises(ValueError, match="out was made in inference mode"):
        dg.gemm_all_reduce(a, b, group, out=out)
    with pytest.raises(ValueError, match="too long a list"):
        dg.all_gather_gemm(a, [b] * 200, group, bias=[b[0]] * 200 if culprit else None)
    with pytest.raises(ValueError, match="dim must index"):
        dg.gemm_reduce_scatter(a, b, group, 2 if culprit else 0)
    with pytest.raises(ValueError, match="sizes add up to"):
        dg.gemm_reduce_scatter(a, b, group, sizes=[9] * group.size)
    with pytest.raises(dg.MismatchError, match="sizes is"):
        dg.all_gather_gemm(a, b, group, sizes=[9] * group.size)
    if group.size > 1:
        with pytest.raises(
            dg.MismatchError, match=r"called all_gather_gemm, but .* gemm_all_reduce"
        ):
            (dg.gemm_all_reduce if culprit else dg.all_gather_gemm)(a, b, group)
        with pytest.raises(dg.MismatchError, match=r"16\) on rank 0, but .*8\)"):
            dg.all_gather_gemm(*((a[:, :8], b[:8]) if culprit else (a, b)), group)
        huge = a[:1, :1].expand(1 << 20, 1 << 19)
        with pytest.raises(dg.DistGemmError, match=r"needs [\d,]+ bytes"):
            dg.all_gather_gemm(huge, huge.T[:, :1], group, schedule="sequential")
    check_gather(group, numbers, (32, 64), 64)


def memory(group, numbers):
    """Many layers share one buffer, of at most twice the largest tensor that travels."""
    before = group.runtime.transport.capacity
    rows, columns = 2048, 4096
    for width in (columns, columns - 8, columns - 16):
        for operation in (dg.gemm_all_reduce, dg.gemm_reduce_scatter):
            operation(numbers(rows, 8), numbers(8, width), group)
        dg.all_gather_gemm(group.shard(numbers(rows, width)), numbers(width, 8), group)
    assert group.runtime.transport.capacity <= max(before, 2 * (2 * rows * columns) + (64 << 20))


SECTIONS = [
    schedules,
    slabs,
    regather,
    shapes,
    dtypes,
    layouts,
    epilogues,
    lists,
    same_bits,
    subgroups,
    bad_arguments,
    memory,
]


def main(sections):
    pose_as_hosts()
    words = sys.argv[1:]
    backend = next(
        (word.partition("=")[2] for word in words if word.startswith("--backend=")), None
    )
    with dg.init(timeout=20 if torch.cuda.is_available() else 120, backend=backend) as group:
        for section in chosen(sections):
            with reported(section.__name__):
                section(group, Numbers(group.device))
                group.synchronize()
                plan = group.last_plan
                where = f" on {plan.backend} over {plan.transport}" if plan else ""
                sys.stdout.write(f"{section.__name__} passed{where}\n")
                sys.stdout.flush()


if __name__ == "__main__":
    main(SECTIONS)
