"""Few tokens, and the residual and norm at any size. It is used like operations.py."""

import contextlib
import functools
import itertools
import random
import runpy
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm import functional
from distgemm.runtime import planner
from tests.encoded import E4M3, E5M2, assert_quantized
from tests.exact import (
    assert_exact,
    check_all_reduce,
    check_gather,
    check_gather_b,
    check_scatter,
    lopsided,
    product,
    sharded_along_k,
)
from tests.programs.operations import main
from tests.ranks import ROOT

DTYPES = torch.bfloat16, torch.float16, torch.float32
MARKER = 0xFFA5_7FB3 - (1 << 32)


@contextlib.contextmanager
def only(group, schedule):
    """Leaves the planner the low-latency kernel wherever it can run, and one way to all-reduce."""
    every = planner.options

    def options(task, *arguments):
        found = every(task, *arguments)
        wanted = schedule if task.problem.collective == "all-reduce" else mock.ANY
        return [o for o in found if (o.executor, o.schedule) == ("low-latency", wanted)] or found

    def forget():
        planner._search.cache_clear()
        group.runtime.forget()

    forget()
    with mock.patch.object(planner, "options", options):
        yield
    forget()


def assert_ran(group, schedule):
    plan = group.last_plan
    assert plan.transport != "peer memory" or (plan.executor, plan.schedule) == (
        "low-latency",
        schedule,
    ), plan


def any_shape(group, numbers):
    shapes = [((1, 64), 8192), ((5, 40), 1), ((7, 37), 41), ((2, 9, 24), 264), ((61, 64), 1000)]
    for schedule in ("one-shot", "two-shot"):
        with only(group, schedule):
            for (shape, n), dtype in itertools.product(shapes, DTYPES):
                check_all_reduce(group, numbers, shape, n, dtype=dtype)
                assert_ran(group, schedule)
    with only(group, "one-shot"):
        for (shape, n), dtype in itertools.product(shapes, DTYPES[::2]):
            for sizes in (None, lopsided(shape[0], group.size)):
                check_scatter(group, numbers, shape, n, sizes=sizes, dtype=dtype)
                assert_ran(group, "direct")
                check_gather(group, numbers, shape, n, sizes=sizes, dtype=dtype)
                assert_ran(group, "rotate")
        check_gather_b(group, numbers, (33, 72), 50)


def unfused(total, c, bias, weight, dtype, eps):
    summed = (total + c + bias).to(dtype)
    return F.rms_norm(summed.float(), weight.shape, weight.float(), eps), summed


def residual_and_norm(group, numbers):
    sizes = [(1, 8192), (3, 41), (16, 4096), (40, 2056), (130, 1024), (2, 20_000), (1100, 2048)]
    for schedule, dtype in zip(("one-shot", "two-shot", "two-shot"), DTYPES, strict=True):
        with only(group, schedule):
            for m, n in sizes:
                a, b, total = sharded_along_k(group, numbers, (m, 48), n, dtype)
                c, bias = numbers(m, n, dtype=dtype) * 0.3, numbers(n, dtype=torch.float32)
                weight = numbers(n, dtype=dtype) + 1.5
                options = {"rms_norm": weight, "eps": 0.5, "c": c}
                normed, summed = dg.gemm_all_reduce(a, b, group, bias=bias, **options)
                expected = unfused(total, c, bias, weight, dtype, 0.5)
                torch.testing.assert_close(summed, expected[1])
                torch.testing.assert_close(
                    normed, unfused(0, summed, 0, weight, dtype, 0.5)[0].to(dtype)
                )
                every = functional.all_gather(normed[None], group)
                assert (every == normed).all(), "the ranks' bits differ"

                expected = unfused(total, c, 0, weight, dtype, 0.5)
                normed, summed = dg.all_reduce(a @ b, group, out=c, **options)
                assert summed is c
                torch.testing.assert_close((normed, c), (expected[0].to(dtype), expected[1]))


def the_norm_in_fp8(group, numbers):
    sizes = [(1, 8192), (3, 41), (40, 2056), (2, 20_000), (1100, 512), (0, 8)]
    for schedule, dtype in ("one-shot", torch.bfloat16), ("two-shot", torch.float16):
        fp8 = {"out_dtype": E4M3 if dtype == torch.bfloat16 else E5M2, "out_scaling": "1x128"}
        with only(group, schedule):
            for m, n in sizes:
                a, b, _ = sharded_along_k(group, numbers, (m, 48), n, dtype)
                c, weight = numbers(m, n, dtype=dtype) * 0.3, numbers(n, dtype=dtype) + 1.5
                for call in (
                    functools.partial(dg.gemm_all_reduce, a, b, group, c=c, rms_norm=weight),
                    functools.partial(dg.all_reduce, (a @ b)[None], group, rms_norm=weight),
                ):
                    (normed, summed), expected = call(**fp8), call()
                    assert_exact(summed, expected[1])
                    assert_quantized(normed, expected[0], fp8["out_dtype"])
    x, weight = numbers(2, 3, 200, dtype=torch.float16), numbers(200, dtype=torch.float16)
    assert_quantized(dg.all_reduce(x, group, **fp8), dg.all_reduce(x, group), E5M2)

    def norm(x):
        normed, summed = dg.all_reduce(x, group, rms_norm=weight, **fp8)
        return *normed, summed, [(one.dtype, one.stride()) for one in (*normed, summed)]

    *traced, layouts = torch.compile(norm, fullgraph=True, backend="aot_eager")(x)
    assert layouts == norm(x)[3]
    for pair in zip(traced, norm(x), strict=False):
        assert_exact(*pair)
    invariant = functools.partial(dg.all_reduce, x, group, rms_norm=weight, invariant=True)
    if 8 % group.size == 0:
        assert_quantized(invariant(**fp8)[0], invariant()[0], E5M2)


def the_norm_has_gradients_and_compiles(group, numbers):
    like = {"dtype": torch.float32}
    wholes = [numbers(*shape, **like) for shape in [(2, 3, 12), (12, 10), (2, 3, 10), (10,)]]
    a, b, c, weight = (whole.requires_grad_() for whole in wholes)
    seeds = numbers(2, 3, 10, **like), numbers(2, 3, 10, **like)
    expected = unfused(a @ b, c, 0, weight, torch.float32, 1e-6)
    wanted = torch.autograd.grad(expected, wholes, seeds)
    wanted = group.shard(wanted[0], -1), group.shard(wanted[1]), *wanted[2:]

    def fused(a, b, c, weight):
        return dg.gemm_all_reduce(a, b, group, c=c, rms_norm=weight)

    def apart(a, b, c, weight):
        return dg.all_reduce(a @ b, group, c=c, rms_norm=weight)

    for function, compiles in itertools.product((fused, apart), (False, True)):
        shards = group.shard(a, -1), group.shard(b), c, weight
        leaves = [shard.detach().clone().requires_grad_() for shard in shards]
        call = (
            torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function
        )
        torch.testing.assert_close(results := call(*leaves), expected)
        torch.testing.assert_close(torch.autograd.grad(results, leaves, seeds), wanted)


def mistakes_with_the_norm(group, numbers):
    x, last = numbers(4, 8), group.rank == group.size - 1
    mistakes = [
        (
            ValueError,
            r"rms_norm has shape \(7,\), but must have shape \(8,\)",
            {"rms_norm": x[0, :7]},
        ),
        (TypeError, "rms_norm must be a tensor", {"rms_norm": True}),
        (ValueError, "eps must be finite and not negative", {"eps": -1}),
        (TypeError, "eps must be a real number", {"eps": None}),
        (ValueError, "c has shape", {"c": x[0]}),
    ]
    for kind, text, mistake in mistakes:
        with pytest.raises(kind, match=text):
            dg.all_reduce(x, group, **{"rms_norm": x[0], "c": x, **(mistake if last else {})})
    with pytest.raises(ValueError, match="rms_norm cannot be combined with an activation"):
        dg.gemm_all_reduce(x, x.T, group, rms_norm=x[0, :4], activation="relu")


def any_bit_pattern(group, numbers):
    """Every 16 bits, and the marker of an empty inbox, on each rank in turn. The rest send -0."""
    every = torch.arange(-(1 << 15), 1 << 15, device=group.device).short()
    marker = torch.full((4096,), MARKER, dtype=torch.int32, device=group.device).view(torch.int16)
    bits = torch.cat([every, every.repeat_interleave(4), marker]).view(-1, 8192)
    for schedule, dtype in itertools.product(("one-shot", "two-shot"), DTYPES):
        values = bits[-24:].view(dtype) if group.size > 4 else bits.view(dtype)
        with only(group, schedule):
            for part in (values, bits[:8].view(dtype)):
                for sender in (0, group.size - 1):
                    total = dg.all_reduce(
                        part if group.rank == sender else torch.full_like(part, -0.0), group
                    )
                    assert_ran(group, schedule)
                    assert total.isnan().equal(part.isnan())
                    kept = (total.nan_to_num(), part.nan_to_num())
                    assert torch.equal(*(each.view(torch.int16) for each in kept))
    values = bits.view(torch.bfloat16)
    with only(group, "one-shot"):
        gathered, _ = dg.all_gather_gemm(
            group.shard(values), values[:8].T, group, return_gathered=True
        )
    assert gathered[:-1].view(torch.int16).equal(bits[:-1])
    assert gathered[-1].isnan().all()


def the_example_decodes_as_transformers_does(group, numbers):
    from transformers import LlamaConfig, LlamaForCausalLM

    on_gpu = group.device.type == "cuda"
    hidden, width = (3072, 8192) if on_gpu else (48, 72)
    torch.manual_seed(0)
    heads = {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 128 if on_gpu else 8}
    config = LlamaConfig(
        vocab_size=512, hidden_size=hidden, intermediate_size=width, num_hidden_layers=2, **heads
    )
    with group.device:
        model = LlamaForCausalLM(config).to(torch.bfloat16 if on_gpu else torch.float32)
    decode = runpy.run_path(ROOT / "examples" / "decode.py")["decode"]
    tokens, _ = decode(model, group, [5, 77, 300], 20)
    assert tokens[:3] == [5, 77, 300]
    logits = model(torch.tensor([tokens], device=group.device)).logits[0, 2:-1].float()
    chosen = logits[range(20), tokens[3:]]
    assert (
        logits.amax(1) - chosen
    ).max() <= 0.1 * logits.std() * on_gpu  # rounding may break a tie


def rounds(group, numbers, count, calls=250):
    """Replays graphs of small calls, between which are large ones and a rank that is late."""
    n, versions, dice = 1024, 3, random.Random(0)
    rows = [dice.choice([1, 1, 2, 3, 8]) for _ in range(calls)]
    every = numbers(versions, group.size, sum(rows), n) * 3
    totals, x = every.float().sum(1), every[0, group.rank].clone()
    out = torch.empty_like(x)
    graphs, wrong = [], torch.zeros((), dtype=torch.int64, device=group.device)
    for schedule in ("one-shot", "two-shot"):
        with only(group, schedule):
            graphs.append(torch.cuda.CUDAGraph())
            dg.all_reduce(x[:1], group)
            with torch.cuda.graph(graphs[-1], capture_error_mode="thread_local"):
                for source, target in zip(x.split(rows), out.split(rows), strict=True):
                    dg.all_reduce(source, group, out=target)
                    assert_ran(group, schedule)
    a, b, large = sharded_along_k(group, numbers, (2048, 256), 2048)
    tokens, weight = numbers(16, 128), numbers(2048, 128).T
    shard, small = group.shard(tokens), product(tokens, weight)
    for turn in range(count // calls):
        x.copy_(every[turn % versions, group.rank])
        if dice.random() < 0.05 and dice.randrange(group.size) == group.rank:
            torch.cuda._sleep(1_000_000) if turn % 2 else time.sleep(1e-3)
        dice.choice(graphs).replay()
        wrong += (out != totals[turn % versions]).sum()
        if dice.random() < 0.1:
            wrong += (dg.gemm_all_reduce(a, b, group, schedule="two-shot") != large).sum()
            wrong += (dg.all_gather_gemm(shard, weight, group) != small).sum()
            wrong += (dg.gemm_reduce_scatter(a[:9], b, group) != group.shard(large[:9])).sum()
    assert_exact(wrong[None], wrong.new_zeros(1))


def many_rounds(group, numbers):
    rounds(group, numbers, 20_000)


def a_million_rounds(group, numbers):
    rounds(group, numbers, 1_000_000)


ON_ANY_DEVICE = [
    residual_and_norm,
    the_norm_in_fp8,
    the_norm_has_gradients_and_compiles,
    mistakes_with_the_norm,
    any_bit_pattern,
    the_example_decodes_as_transformers_does,
]
ON_GPUS = [any_shape, many_rounds]

if __name__ == "__main__":
    main([*ON_ANY_DEVICE, *ON_GPUS, a_million_rounds])
