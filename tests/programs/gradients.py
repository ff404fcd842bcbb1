"""Checks the operations' gradients against torch's, on whatever ranks it is started on.

Usage: gradients.py [SECTION...]. Prints a line for each section that passes.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from tests.exact import ACTIVATIONS, lopsided, part
from tests.programs.operations import main


def leaves(numbers, *shapes):
    return [numbers(*shape, dtype=torch.float32).requires_grad_() for shape in shapes]


def own(tensor):
    return tensor.detach().clone().requires_grad_()


def close(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def finish(product, c, bias, activation):
    return ACTIVATIONS[activation](0.5 * product + 2 * c + bias)


def options(c, bias, activation):
    return {"alpha": 0.5, "beta": 2, "c": c, "bias": bias, "activation": activation}


def check_gather(group, numbers, gather, dim, activation=None, *, sizes=None):
    """Each rank has its own `b`, `bias` and `c`, and its own gradients of both results."""
    shape, rank = (4, 7, 10), group.rank
    sizes = sizes or lopsided(shape[dim], group.size)
    (a,) = leaves(numbers, shape)
    weights, biases, cs = leaves(numbers, *[(group.size, *s) for s in [(5, 10), (5,), (4, 7, 5)]])
    seeds = numbers(group.size, 4, 7, 5), numbers(group.size, *shape)
    expected = [
        finish(a @ w.T, *rest, activation) for w, *rest in zip(weights, cs, biases, strict=True)
    ]
    ((torch.stack(expected) * seeds[0]).sum() + (a * seeds[1][0]).sum()).backward()

    shard, weight = own(part(a, sizes, rank, dim)), own(weights[rank])
    c, bias = own(cs[rank]), own(biases[rank])
    gathered, result = gather(
        shard, weight.T, group, dim, return_gathered=True, **options(c, bias, activation)
    )
    loss = (result * seeds[0][rank]).sum()
    if rank == 0:  # the others leave it unused
        loss = loss + (gathered * seeds[1][0]).sum()
    loss.backward()
    close(result, expected[rank])
    close(shard.grad, part(a.grad, sizes, rank, dim))
    for mine, everyone in [(weight, weights), (c, cs), (bias, biases)]:
        close(mine.grad, everyone.grad[rank])


def check_gather_b(group, numbers, gather, sizes):
    rank = group.rank
    a, weight, bias = leaves(numbers, (group.size, 2, 3, 8), (sum(sizes), 8), (sum(sizes),))
    seed = numbers(group.size, 2, 3, sum(sizes))
    ((F.linear(a, weight, bias) * seed).sum() + group.size * weight.square().sum()).backward()
    rows, shard, own_bias = own(a[rank]), own(part(weight, sizes, rank, 0)), own(bias)
    gathered, result = gather(rows, shard.T, group, gather="b", bias=own_bias, return_gathered=True)
    ((result * seed[rank]).sum() + gathered.square().sum()).backward()
    close(rows.grad, a.grad[rank])
    close(shard.grad, part(weight.grad, sizes, rank, 0))
    close(own_bias.grad, seed[rank].float().sum((0, 1)))


def check_reduction(group, numbers, reduce, dim, activation=None, *, frozen=None):
    """With no `dim` every rank gets the whole sum."""
    a, weight, c, bias = leaves(numbers, (4, 7, 10), (5, 10), (4, 7, 5), (5,))
    seed = numbers(4, 7, 5)
    sizes = None if dim is None else lopsided(c.shape[dim], group.size)

    def mine(whole):
        return whole if dim is None else part(whole, sizes, group.rank, dim)

    expected = finish(a @ weight.T, c, bias, activation)
    (expected * seed).sum().backward()
    shards = {"a": own(group.shard(a, -1)), "b": own(group.shard(weight, -1))}
    if frozen:
        shards[frozen].requires_grad_(False)
    own_c, own_bias = own(mine(c)), own(mine(bias) if dim == -1 else bias)
    where = {} if dim is None else {"dim": dim, "sizes": sizes}
    result = reduce(
        shards["a"], shards["b"].T, group, **where, **options(own_c, own_bias, activation)
    )
    (result * mine(seed)).sum().backward()
    close(result, mine(expected))
    close(own_c.grad, mine(c.grad))
    close(own_bias.grad, mine(c.grad).sum((0, 1)) / 2)
    for name, whole in [("a", a), ("b", weight)]:
        if name != frozen:
            close(shards[name].grad, group.shard(whole.grad, -1))


def gathers(group, numbers):
    for dim, activation in [(0, None), (0, "relu2"), (1, "gelu"), (-2, "relu"), (-1, "silu")]:
        check_gather(group, numbers, dg.all_gather_gemm, dim, activation)
    check_gather_b(group, numbers, dg.all_gather_gemm, lopsided(9, group.size))


def reductions(group, numbers):
    for dim, frozen in itertools.product((0, 1, -1), (None, "a", "b")):
        check_reduction(group, numbers, dg.gemm_reduce_scatter, dim, "gelu", frozen=frozen)
    for frozen, activation in [(None, "silu"), ("a", "gelu_tanh"), ("b", "relu2")]:
        check_reduction(group, numbers, dg.gemm_all_reduce, None, activation, frozen=frozen)


def lists(group, numbers):
    a, gate, up, bias = leaves(numbers, (11, 8), (6, 8), (6, 8), (6,))
    products = F.linear(a, gate), F.linear(a, up, bias)
    gated = F.silu(products[0]) * products[1]
    cases = [
        ({}, lambda results: results[1], products[1]),
        ({}, lambda results: results[0] * results[1], products[0] * products[1]),
        ({"activation": "swiglu"}, lambda result: result, gated),
        (
            {"activation": "swiglu", "return_preactivations": True},
            lambda results: results[0] * results[2],
            gated * products[1],
        ),
    ]
    for keywords, use, expected in cases:
        wanted = torch.autograd.grad(
            expected.sum(), (a, gate, up, bias), retain_graph=True, materialize_grads=True
        )
        shard = own(group.shard(a))
        results = dg.all_gather_gemm(shard, [gate.T, up.T], group, bias=[None, bias], **keywords)
        grads = torch.autograd.grad(use(results).sum(), (shard, gate, up, bias))
        close(grads, (group.shard(wanted[0]) * group.size, *wanted[1:]))


def autocast(group, numbers):
    a, weight = leaves(numbers, (12, 16), (8, 16))
    seed = numbers(12, 8)
    (a @ weight.T).backward(seed.float())
    shards = own(group.shard(a)), own(group.shard(weight))
    with torch.autocast(group.device.type, torch.bfloat16):
        result = dg.all_gather_gemm(shards[0], shards[1].T, group)
        assert result.dtype == torch.bfloat16
        result.backward(group.shard(seed, 1))
        with torch.inference_mode():
            assert dg.all_gather_gemm(shards[0], shards[1].T, group).equal(result)
    close([shard.grad for shard in shards], [group.shard(a.grad), group.shard(weight.grad)])


def bad_arguments(group, numbers):
    a, b = leaves(numbers, (8, 16), (16, 8))
    culprit = group.rank == group.size - 1
    mistakes = [
        (TypeError, "b must be a tensor", {"b": None}),
        (TypeError, "b has dtype torch.float16", {"b": b.half()}),
        (ValueError, "a is on meta", {"a": a.to("meta")}),
        (ValueError, r"b has shape \(8, 16\)", {"b": b.T}),
        (ValueError, r"bias has shape \(7,\)", {"bias": numbers(7)}),
        (TypeError, "alpha must be a real number", {"alpha": "2"}),
        (ValueError, "schedule must be one of", {"schedule": 3}),
        (ValueError, "activation must be one of", {"activation": "tanh"}),
        (TypeError, "bais", {"bais": None}),
    ]
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter, dg.gemm_all_reduce):
        out = {"out": operation(a, b, group).detach()}
        for kind, text, mistake in [*mistakes, (ValueError, "out= does not support auto", out)]:
            with pytest.raises(kind, match=text):
                operation(**{"a": a, "b": b, "group": group, **(mistake if culprit else {})})
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter):
        with pytest.raises(ValueError, match="dim must index"):
            operation(a, b, group, 2 if culprit else 0)
        with pytest.raises(TypeError, match="sizes must be a sequence"):
            operation(a, b, group, sizes=3 if culprit else None)
    with pytest.raises(dg.MismatchError, match="called all_gather_gemm with gradients, but"):
        dg.all_gather_gemm(*((a.detach(), b.detach()) if culprit else (a, b)), group)
    check_gather(group, numbers, dg.all_gather_gemm, 0)


def compiled(group, numbers):
    def traced(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    with dg.init(timeout=60) as unseen:  # its first use is inside a compiled function
        check_reduction(unseen, numbers, traced(dg.gemm_all_reduce), None)
    check_reduction(group, numbers, traced(dg.gemm_reduce_scatter), 1, "gelu")
    check_gather_b(group, numbers, traced(dg.all_gather_gemm), [2] * group.size)
    sizes = lopsided(7, group.size)
    gather = traced(lambda *args, **keywords: dg.all_gather_gemm(*args, sizes=sizes, **keywords))
    check_gather(group, numbers, gather, 1, "relu", sizes=sizes)

    def two_calls(a, b):
        """Each rank uses another of the two, and would drop or delay the rest if it could."""
        results = dg.gemm_all_reduce(a, b, group), dg.gemm_all_reduce(a[:1], b, group)
        return results[group.rank % 2] + 1

    a, b = numbers(4, 8), numbers(8, 8)
    close(torch.compile(two_calls, fullgraph=True)(a, b), two_calls(a, b))
    with pytest.raises(dg.MismatchError, match="sizes"):
        traced(lambda a: dg.all_gather_gemm(a, b, group))(a[: 2 + group.rank % 2])


if __name__ == "__main__":
    main([gathers, reductions, lists, autocast, bad_arguments, compiled])
