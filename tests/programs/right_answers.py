"""Calls that are easy to get wrong in silence. It is used like operations.py."""

import itertools
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import distgemm as dg
from distgemm import functional
from tests.exact import assert_exact, check_all_reduce, lopsided, part
from tests.programs.operations import main

REDUCTIONS = {
    dg.gemm_all_reduce: ["auto", "one-shot", "two-shot", "sequential"],
    dg.gemm_reduce_scatter: ["auto", "direct", "ring", "sequential"],
}


def own_share(group, terms, dtype, rows):
    """Operands whose product is `256 * terms[rank]` everywhere, and 0 on further ranks."""
    like = {"dtype": dtype, "device": group.device}
    term = [*terms, *[0] * group.size][group.rank]
    return torch.full((rows, 1), 256, **like), torch.full((1, 8), term, **like)


def partial_sums_have_the_range_of_a_gemm(group, numbers):
    for rows, (reduce, schedules) in itertools.product((group.size, 300), REDUCTIONS.items()):
        for schedule in schedules:
            cancelling = own_share(group, (300, -299), torch.float16, rows)
            assert (reduce(*cancelling, group, schedule=schedule) == 256).all(), schedule
            adding = own_share(group, (300, 299), torch.float16, rows)
            wide = reduce(*adding, group, schedule=schedule, out_dtype=torch.float32)
            assert (wide == 153344).all(), schedule
            assert (reduce(*adding, group, schedule=schedule, alpha=1 / 256) == 599).all()
        assert not reduce(*cancelling, group, reduce_dtype=torch.float16).isfinite().any()

    plain = torch.nn.Linear(2, 1, False, group.device, torch.float16)
    plain.weight.data.copy_(torch.tensor([[300, -299]]))
    layer = dg.nn.RowParallelLinear.from_linear(plain, group=group)
    assert layer(group.shard(plain.weight.new_full((1, 2), 256), 1)).item() == 256


def partial_sums_of_gradients_and_experts_too(group, numbers):
    x, b = own_share(group, (300, -299), torch.float16, group.size)
    b, seed = b[:, :1], torch.full_like(x, 256)
    functional.replicated_gemm(x.requires_grad_(), b, group).backward(seed)
    assert (x.grad == 256).all()
    shard = group.shard(x).detach().requires_grad_()
    dg.all_gather_gemm(shard, b.requires_grad_(), group).backward(seed)
    assert (shard.grad == 256).all()

    options = {"sequence_parallel": True, "sequence_dim": 0, "device": group.device}
    layer = dg.nn.RowParallelLinear(group.size, 1, group=group, dtype=torch.float16, **options)
    own = layer(seed.new_zeros((256 * group.size, 1)))
    own.backward(b.detach().expand_as(own))
    assert layer.bias.grad.to_local().item() == 256

    # One expert, with a feature on each rank whose value is silu(16) * 16 = 256.
    token, first = seed.new_full((1, 1), 16), seed.new_zeros((1, 1), dtype=torch.long)
    ones = torch.ones_like(token)
    experts = [ones[None], ones[None], b.detach()[None]]
    assert functional.mixture_of_experts(token, first, ones, experts, group).item() == 256


def an_fp32_result_keeps_its_digits(group, numbers):
    a, b = numbers(40, 64 * group.size) * 127, numbers(64 * group.size, 24) * 63
    shards = group.shard(a, 1), group.shard(b)
    exact = a.double() @ b.double()
    assert_exact(dg.gemm_all_reduce(*shards, group, out_dtype=torch.float32), exact)
    out = torch.empty_like(group.shard(exact), dtype=torch.float32)
    assert_exact(dg.gemm_reduce_scatter(*shards, group, out=out), group.shard(exact))


def second_derivatives_through_the_layers(group, numbers):
    first, second = (torch.nn.Linear(*n, False, group.device) for n in [(1, 2), (2, 1)])
    for linear in (first, second):
        linear.weight.data.fill_(1)
    column = dg.nn.ColumnParallelLinear.from_linear(first, group=group)
    row = dg.nn.RowParallelLinear.from_linear(second, group=group)
    x = torch.ones(1, 1, device=group.device, requires_grad=True)
    (slope,) = torch.autograd.grad(row(column(x)).square().sum(), x, create_graph=True)
    slope.sum().backward()
    assert (slope.item(), x.grad.item()) == (8, 8)
    for layer in (column, row):
        assert all((weight.grad.to_local() == 8).all() for weight in layer.parameters())


def third_derivatives(function, inputs, total=lambda loss: loss):
    """`total` sums a loss that each rank has a part of. The first input is where it is taken."""
    loss = total(function(*inputs).sin().sum())
    for _ in range(2):
        (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        loss = total(slope.sin().sum())
    return torch.autograd.grad(loss, inputs)


def higher_derivatives(group, numbers):
    torch.manual_seed(0)
    shapes = (7, 6), (6, 10), (6, 10), (10, 6), (6,)
    wholes = [(torch.randn(s) / 3).to(group.device).requires_grad_() for s in shapes]
    sizes = group.split(7)

    def plain(x, gate, up, down, norm):
        return F.rms_norm((F.silu(x @ gate) * (x @ up)) @ down + x, (6,), norm, 1e-6)

    def replicated(x, gate, up, down, norm):
        hidden = functional.replicated_gemm(x, [gate, up], group, activation="swiglu")
        return dg.gemm_all_reduce(hidden, down, group, c=x, rms_norm=norm)[0]

    def by_collectives(x, gate, up, down, norm):
        whole = functional.all_gather(functional.shard(x, group), group, sums_gradient=True)
        own = functional.reduce_scatter((F.silu(whole @ gate) * (whole @ up)) @ down, group)
        half = functional.sum_gradient(x, group) / group.size
        total = functional.all_gather(own, group) + dg.all_reduce(half, group)
        return F.rms_norm(total, (6,), norm, 1e-6)

    def sequence_parallel(x, gate, up, down, norm):
        hidden = dg.all_gather_gemm(x, [gate, up], group, activation="swiglu")
        summed = dg.gemm_reduce_scatter(hidden, down, group, c=x)
        return F.rms_norm(summed, (6,), functional.sum_gradient(norm, group), 1e-6)

    def as_experts(x, gate, up, down, norm):
        first = x.new_zeros((len(x), 1), dtype=torch.long)
        experts = [weight.T[None] for weight in (gate, up, down)]
        mixed = functional.mixture_of_experts(x, first, first + 1.0, experts, group, sizes=sizes)
        return F.rms_norm(mixed + x, (6,), functional.sum_gradient(norm, group), 1e-6)

    expected = third_derivatives(plain, wholes)
    for function in (replicated, by_collectives, sequence_parallel, as_experts):
        split = function in (sequence_parallel, as_experts)
        dims = 0 if split else None, 1, 1, 0, None

        def own(tensors, dims=dims):
            pairs = zip(tensors, dims, strict=True)
            return [tensor if dim is None else group.shard(tensor, dim) for tensor, dim in pairs]

        leaves = [tensor.detach().clone().requires_grad_() for tensor in own(wholes)]
        total = (lambda loss: dg.all_reduce(loss, group)) if split else (lambda loss: loss)
        found = third_derivatives(function, leaves, total)
        for gradient, wanted, whole in zip(found, own(expected), expected, strict=True):
            tolerance = 2e-3 * whole.abs().max().item()
            torch.testing.assert_close(gradient, wanted, rtol=0, atol=tolerance)


def other_transforms_raise(group, numbers):
    a, b = torch.ones(2, 2, device=group.device), torch.ones(2, 1, device=group.device)
    b.requires_grad_()
    calls = [
        lambda a: dg.gemm(a, b),
        lambda a: dg.gemm(a, b.detach()),
        lambda a: dg.grouped_gemm(a[None], b[None]),
        lambda a: dg.all_gather_gemm(a, b, group),
        lambda a: dg.gemm_reduce_scatter(a, b, group),
        lambda a: dg.gemm_all_reduce(a, b, group),
        lambda a: dg.all_reduce(a, group),
    ]

    def dual(call):
        with forward_ad.dual_level(), torch.no_grad():
            return call(forward_ad.make_dual(a, a))

    transforms = [
        lambda call: torch.func.jvp(call, (a,), (a,)),
        lambda call: torch.func.vjp(call, a),
        lambda call: torch.func.vmap(call)(a[None]),
        lambda call: torch.func.jacfwd(call)(a),
        lambda call: torch.func.hessian(call)(a),
        dual,
    ]
    for call, transform in itertools.product(calls, transforms):
        with pytest.raises(NotImplementedError, match="does not support torch"):
            transform(call)
    for call, transform in [(calls[1], transforms[0]), (calls[-1], dual)]:
        with pytest.raises(RuntimeError, match="does not support torch"):
            torch.compile(transform, backend="aot_eager")(call)
    with forward_ad.dual_level():
        assert (dg.gemm(a, b) == 2).all()  # no argument has a tangent


def equal_rows_get_equal_bits(group, numbers):
    on_gpu = group.device.type == "cuda"
    torch.manual_seed(group.rank)
    k, n = (4096, 4096) if on_gpu else (320, 264)
    b = torch.randn(n, k, device=group.device, dtype=torch.bfloat16).T
    torch.manual_seed(100)
    row = torch.randn(1, k, device=group.device, dtype=torch.bfloat16)
    for m in (4096, 1333, 200, 37) if on_gpu else (256, 37):
        a, sizes = row.expand(m, -1).contiguous(), lopsided(m, group.size)
        results = {
            "gemm": dg.gemm(a, b),
            "gather": dg.all_gather_gemm(group.shard(a), b, group),
            "uneven gather": dg.all_gather_gemm(part(a, sizes, group.rank, 0), b, group),
            "gather of K": dg.all_gather_gemm(group.shard(a, 1), b, group, 1),
            "gather of b": dg.all_gather_gemm(a, b[:, :64], group, gather="b"),
            "all-reduce": dg.gemm_all_reduce(a, b, group),
            "scatter of columns": dg.gemm_reduce_scatter(a, b, group, 1),
        }
        for dtype, each in itertools.product((None, torch.float32), (None, sizes)):
            own = dg.gemm_reduce_scatter(a, b, group, sizes=each, out_dtype=dtype)
            results[f"scatter of {each} into {dtype}"] = functional.all_gather(own, group)
        for name, result in results.items():
            assert (result == result[0]).all(), f"{name} of {m} rows"

    # With K = 1 the products are alike, so any difference is the activation's.
    a, b = torch.ones(37, 1, device=group.device), torch.randn(1, 19, device=group.device)
    for scale, needs_grad in itertools.product(range(1, 9), (False, True)):
        rows = (a * scale / 3).requires_grad_(needs_grad)
        results = dg.gemm(rows, b, activation="silu"), dg.gemm(rows, [b, b], activation="swiglu")
        assert all((result == result[0]).all() for result in results)


def two_threads_at_once(group, numbers):
    errors, wrong, start = [], [], threading.Barrier(2)

    def reduce(another, value):
        a = torch.full((64, 64), value, device=group.device)
        start.wait()
        try:
            while True:
                result = dg.gemm_all_reduce(a, torch.ones_like(a), another)
                if not result.isnan().all() and (result != 64 * value * group.size).any():
                    wrong.append(result)
        except dg.DistGemmError as error:
            errors.append(str(error))

    another = dg.init(timeout=20)
    threads = [threading.Thread(target=reduce, args=(another, value)) for value in (1.0, 100.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    another._abandon()
    assert len(errors) == 2
    assert all("two threads of rank" in error for error in errors), errors
    assert not wrong


def terms_on_one_rank_only(group, numbers):
    a, b, c, bias = numbers(8, 8), numbers(8, 8), numbers(8, 8), numbers(8)
    first = group.rank == 0
    mismatches = [
        ("having a bias is True on rank 0", {"bias": bias if first else None}),
        ("adding a c is True on rank 0", {"c": c if first else None}),
        ("adding a c is True on rank 0", {"c": c, "beta": float(first)}),
        ("beta is 1.0 on rank 0, but 2.0 on rank 1", {"c": c, "beta": 1 + group.rank}),
        ("the eps of rms_norm is 1e-06 on rank 0", {"rms_norm": bias if first else None}),
    ]
    for text, keywords in mismatches:
        with pytest.raises(dg.MismatchError, match=text):
            dg.gemm_all_reduce(a, b, group, **keywords)
    with pytest.raises(dg.MismatchError, match=r"having a bias .* pass it on every rank"):
        dg.gemm_reduce_scatter(a, b, group, bias=bias if first else None)
    # With gradients or invariant=True, an activation is applied after the call.
    calls = [(a, {}), (a.clone().requires_grad_(), {})]
    calls += [(a, {"invariant": True})] * (8 % group.size == 0)
    for x, keywords in calls:
        with pytest.raises(dg.MismatchError, match="activation is relu on rank 0, but None"):
            dg.gemm_all_reduce(x, b, group, activation="relu" if first else None, **keywords)
        with pytest.raises(ValueError, match="rms_norm cannot be combined with an activation"):
            dg.gemm_all_reduce(x, b, group, activation="relu", rms_norm=bias, **keywords)
    with pytest.raises(TypeError, match="out_scaling needs an out_dtype"):
        dg.gemm_all_reduce(a, b, group, out_scaling=c if first else None)
    check_all_reduce(group, numbers, (8, 8), 8)


def plain_collectives(group, numbers):
    kinds = torch.bool, torch.uint8, torch.float8_e4m3fn, torch.half, torch.int64, torch.double
    for dtype, (shape, dim) in itertools.product(
        kinds, [((11,), 0), ((11, 24), 0), ((3, 11), 1), ((1, 11, 9), 1), ((2, 11, 3), -2)]
    ):
        whole = (numbers(*shape, dtype=torch.float32) + 1).to(dtype)
        own = part(whole, lopsided(11, group.size), group.rank, dim)
        assert_exact(functional.all_gather(own, group, dim), whole, f"{dtype} {shape}")
    for dtype, shape in itertools.product(
        (torch.bfloat16, torch.half, torch.float32, torch.double, torch.int64),
        [(), (1001,), (0, 4), (37, 50), (3, 5, 16), (700, 520)],
    ):
        every = numbers(group.size, *shape, dtype=dtype)
        assert_exact(dg.all_reduce(every[group.rank], group), every.sum(0), f"{dtype} {shape}")
        for dim in range(len(shape)):
            own = functional.reduce_scatter(every[group.rank], group, dim)
            assert_exact(own, group.shard(every.sum(0), dim), f"{dtype} {shape} {dim}")
    conjugate = torch.tensor([1 + 2j], device=group.device).conj()
    assert dg.all_reduce(conjugate, group).item() == (1 - 2j) * group.size


def a_warm_call_crosses_few_files(group, numbers):
    a, b = numbers(256, 64).requires_grad_(), numbers(64, 64).T.requires_grad_()
    package, files = str(Path(dg.__file__).parent), set()
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter, dg.gemm_all_reduce):
        for _ in range(3):
            files.clear()
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            operation(a, b, group)
            sys.setprofile(None)
        ours = sorted(file.removeprefix(package) for file in files if file.startswith(package))
        print(operation.__name__, ours)
        assert 3 < len(ours) <= 10, ours


SECTIONS = [
    partial_sums_have_the_range_of_a_gemm,
    partial_sums_of_gradients_and_experts_too,
    an_fp32_result_keeps_its_digits,
    second_derivatives_through_the_layers,
    higher_derivatives,
    other_transforms_raise,
    equal_rows_get_equal_bits,
    two_threads_at_once,
    terms_on_one_rank_only,
    plain_collectives,
    a_warm_call_crosses_few_files,
]

if __name__ == "__main__":
    main(SECTIONS)
