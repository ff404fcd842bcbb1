"""`train_in_fp8`, against a reference that quantizes in plain torch.

Usage: fp8_training.py [SECTION...]. Prints a line for each section that passes.
"""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from distgemm.gemms import casts
from distgemm.nn.parameters import local
from distgemm.spec.activations import GATED
from tests.exact import lopsided, part
from tests.fp8_reference import Reference
from tests.programs.operations import main
from tests.programs.transformer import PlainMLP, assert_same_gradients, equal, spy

HIDDEN, WIDTH, TOKENS = 272, 600, 300  # a rank's shards end in ragged blocks
SCALINGS = "tensor", "block"


def assert_near(result, expected, tolerance=1e-5):
    """FP8 itself is about 4% off, so another scale or format would show."""
    result, expected = result.detach().float().cpu(), expected.detach()
    assert result.shape == expected.shape
    error, size = (result - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"it is off by {error / size:.2e}"


def varied(*shape):
    """Tokens and features of such different sizes that one's scale would not serve another."""
    tokens = 4 ** torch.randn(*shape[:-1], 1).clamp(-2, 2)
    return (torch.randn(shape) * tokens * torch.logspace(-1, 0, shape[-1]) / 4).bfloat16().float()


def pair_of_mlps(group, scaling, dtype=torch.float32, *, bias=True, **options):
    torch.manual_seed(0)
    plain = PlainMLP(HIDDEN, WIDTH, bias).bfloat16().float()
    options |= {"group": group, "device": group.device, "dtype": dtype}
    mlp = dg.nn.GatedMLP.from_linear(*plain.children(), **options)
    assert dg.nn.train_in_fp8(mlp, scaling) is mlp
    return plain, mlp


def layouts(group):
    """The leading dimensions, and which of them the ranks divide into what sizes, if any."""
    yield (TOKENS,), None, None
    yield (0,), None, None
    yield (TOKENS,), 0, lopsided(TOKENS, group.size)
    yield (3, 47), 1, group.split(47)
    yield (1,), 0, group.split(1)
    yield (0, 2), 0, group.split(0)


def linears(group, numbers):
    torch.manual_seed(0)
    for scaling, (leading, dim, sizes) in itertools.product(SCALINGS, layouts(group)):
        reference = Reference(group, scaling, dim is not None)
        options = {"group": group, "sequence_parallel": dim is not None, "sequence_dim": dim or 0}

        def tokens(tensor, dim=dim, sizes=sizes):
            return tensor if dim is None else part(tensor, sizes, group.rank, dim)

        plains = [nn.Linear(HIDDEN - 1, width) for width in (WIDTH, 1, 256)]
        layer = dg.nn.ColumnParallelLinear.from_linear(plains, **options)
        x, seeds = varied(*leading, HIDDEN - 1), [varied(*leading, p.out_features) for p in plains]
        own = tokens(x).clone().requires_grad_()
        results = dg.nn.train_in_fp8(layer, scaling)(own, sizes)
        expected = reference.column(x.requires_grad_(), plains)
        torch.autograd.backward(results, [group.shard(seed, -1) for seed in seeds])
        torch.autograd.backward(expected, seeds)
        assert_near(own.grad, tokens(x.grad))
        for index, plain in enumerate(plains):
            assert_near(results[index], group.shard(expected[index], -1))
            assert_near(local(layer.weight[index].grad), group.shard(plain.weight.grad))
            assert_near(local(layer.bias[index].grad), group.shard(plain.bias.grad))

        plain = nn.Linear(WIDTH, HIDDEN)
        layer = dg.nn.RowParallelLinear.from_linear(plain, **options)
        x, seed = varied(*leading, WIDTH), varied(*leading, HIDDEN)
        own = group.shard(x, -1).clone().requires_grad_()
        result = dg.nn.train_in_fp8(layer, scaling)(own, sizes)
        expected = reference.row(x.requires_grad_(), plain)
        result.backward(tokens(seed))
        expected.backward(seed)
        assert_near(result, tokens(expected))
        assert_near(own.grad, group.shard(x.grad, -1))
        assert_same_gradients(layer, plain, assert_near)


def mlps(group, numbers):
    """A sum's last bit can tip a later rounding to FP8, which in bf16 happens more often."""
    dtype, tolerance = (
        (torch.float32, 2e-3) if group.device.type == "cpu" else (torch.bfloat16, 0.03)
    )
    near, sizes = functools.partial(assert_near, tolerance=tolerance), lopsided(TOKENS, group.size)
    cases = [*itertools.product(SCALINGS, GATED)]
    # On a GPU each has its own kernels to compile.
    for scaling, activation in cases if group.device.type == "cpu" else (cases[0], cases[-1]):
        options = {"bias": False, "sequence_parallel": True, "activation": activation}
        plain, mlp = pair_of_mlps(group, scaling, dtype, **options)
        x, seed = varied(TOKENS, HIDDEN), varied(TOKENS, HIDDEN)
        own, own_seed = (part(t, sizes, group.rank, 0).to(group.device, dtype) for t in (x, seed))
        result = mlp(own := own.clone().requires_grad_(), sizes)
        expected = Reference(group, scaling, True).mlp(x.requires_grad_(), plain, dtype, activation)
        result.backward(own_seed)
        expected.backward(seed)
        near(result, part(expected, sizes, group.rank, 0))
        near(own.grad, part(x.grad, sizes, group.rank, 0))
        assert_same_gradients(mlp, plain, near)


def outcome(mlp, x, call=None):
    """The result and every gradient."""
    mlp.zero_grad()
    x = x.detach().requires_grad_()
    result = (mlp if call is None else call)(x)
    result.backward(result.detach())
    return [result.detach(), x.grad, *(local(p.grad) for p in mlp.parameters() if p.requires_grad)]


def captured(group, numbers):
    """The graph also updates the weights, which no version counter sees."""
    sizes = lopsided(TOKENS, group.size)
    for scaling in SCALINGS:
        _, mlp = pair_of_mlps(group, scaling, torch.bfloat16, bias=False, sequence_parallel=True)
        x = varied(sizes[group.rank], HIDDEN).to(group.device, torch.bfloat16)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        call = functools.partial(mlp, sizes=sizes)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outcome(mlp, x, call)
            outcome(mlp, x, call)
        with torch.cuda.graph(graph, stream=stream):
            results = outcome(mlp, x, call)
            for weight in mlp.parameters():
                local(weight.data).mul_(-1.125)
        for _ in range(3):
            x.copy_(x.roll(1, 1))
            fresh = copy.deepcopy(mlp)
            graph.replay()
            for pair in zip(results, outcome(fresh, x, lambda x: fresh(x, sizes)), strict=True):  # noqa: B023
                assert_near(pair[0], pair[1].float().cpu(), 1e-3)


def what_travels(group, numbers):
    for scaling in SCALINGS:
        _, mlp = pair_of_mlps(group, scaling, sequence_parallel=True)
        with spy("all_gather_gemm") as fused, spy("all_gather") as plain:
            outcome(mlp, group.shard(varied(TOKENS, HIDDEN)))
        assert [call.args[0].values.itemsize for call in fused.call_args_list] == [1, 1]
        sent = sum(call.args[0].nbytes for call in plain.call_args_list)
        assert 1 <= sent / (TOKENS // group.size * HIDDEN) < 1.05


def frozen_parts(group, numbers):
    for scaling, divides in zip(SCALINGS, (False, True), strict=True):
        _, mlp = pair_of_mlps(group, scaling, sequence_parallel=divides)
        x = group.shard(varied(8, HIDDEN)) if divides else varied(8, HIDDEN)
        result, of_x, *grads = outcome(mlp, x)
        for parameter, expected in zip(mlp.parameters(), grads, strict=True):
            mlp.requires_grad_(False).zero_grad()
            parameter.requires_grad_()
            mlp(x).backward(result)
            equal(local(parameter.grad), expected)
        equal(outcome(mlp.requires_grad_(False), x), [result, of_x])
        with torch.inference_mode():
            equal(mlp(x), result)


def under_autocast(group, numbers):
    """The weights' gradients come straight from the GEMM's fp32 sums."""
    (_, wide), (_, narrow) = (
        pair_of_mlps(group, "block", t) for t in (torch.float, torch.bfloat16)
    )
    x = varied(TOKENS, HIDDEN)
    results = outcome(wide, x, torch.autocast("cpu", torch.bfloat16)(lambda x: wide(x)))
    assert [result.dtype for result in results[:3]] == [torch.bfloat16, torch.float, torch.float]
    assert not torch.equal(results[2], results[2].bfloat16().float())
    equal([result.bfloat16() for result in results], outcome(narrow, x.bfloat16()))


def checkpointed_and_compiled(group, numbers):
    for scaling, divides in zip(SCALINGS, (False, True), strict=True):
        _, mlp = pair_of_mlps(group, scaling, sequence_parallel=divides)
        calls = [functools.partial(checkpoint, mlp, use_reentrant=flag) for flag in (True, False)]
        torch.compiler.reset()
        calls += [torch.compile(x, fullgraph=True, backend="aot_eager") for x in (mlp, calls[1])]
        for tokens in (8, 132, 260):  # the second makes the compiler's sizes symbolic
            x = varied(2, tokens, HIDDEN)
            x = group.shard(x, 1).contiguous() if divides else x
            expected = outcome(mlp, x)
            for call in calls:
                equal(outcome(mlp, x, call), expected)
            local(mlp.up_proj.weight.data).mul_(-1.5)


def with_inductor(group, numbers):
    _, mlp = pair_of_mlps(group, "block", bias=False, sequence_parallel=True)
    x = group.shard(varied(TOKENS, HIDDEN)).to(group.device)
    equal(outcome(mlp, x, torch.compile(mlp, fullgraph=True)), outcome(mlp, x))


def weights_are_cast_once_and_never_stale(group, numbers):
    def through_data(mlp):
        local(mlp.down_proj.weight.data)[-1, -1] += 1

    def replaced(mlp):
        mlp.up_proj.weight = nn.Parameter(mlp.up_proj.weight.detach() * 2)

    def loaded(mlp):
        mlp.load_state_dict(PlainMLP(HIDDEN, WIDTH, bias=True).state_dict())

    def stepping(**options):
        return lambda mlp: torch.optim.AdamW(mlp.parameters(), 0.01, **options).step()

    changes = [stepping(foreach=True), stepping(fused=True), through_data, replaced, loaded]
    for scaling in SCALINGS:
        (_, mlp), x = pair_of_mlps(group, scaling), varied(8, HIDDEN)
        for change in changes:
            before = outcome(mlp, x)
            with mock.patch.object(casts, "_fill", wraps=casts._fill) as fill:
                equal(outcome(mlp, x), before)
            assert [len(call.args[1][0]) for call in fill.call_args_list] == [8] * 4  # no weight
            change(mlp)
            after = outcome(mlp, x)
            assert not torch.equal(after[0], before[0])
            equal(after, outcome(copy.deepcopy(mlp), x))


def special_values(group, numbers):
    for scaling in SCALINGS:
        _, mlp = pair_of_mlps(group, scaling, bias=False, sequence_parallel=True)
        x = torch.zeros(8, HIDDEN)
        assert not any(tensor.any() for tensor in outcome(mlp, group.shard(x)))
        x[0, 0] = torch.inf
        assert all(grad.isnan().any() for grad in outcome(mlp, group.shard(x))[2:])


def mistakes(group, numbers):
    """Every rank gets the error, and the group goes on."""
    plain, mlp = pair_of_mlps(group, "tensor", sequence_parallel=True)
    x, culprit = group.shard(varied(8, HIDDEN)), group.rank == group.size - 1
    with pytest.raises(ValueError, match="scaling must be one of 'tensor', 'block', not 'row'"):
        dg.nn.train_in_fp8(mlp, "row")
    with pytest.raises(ValueError, match="PlainMLP has no parallel layers"):
        dg.nn.train_in_fp8(plain)
    with pytest.raises(ValueError, match="gate_proj has lost its wide weight"):
        dg.nn.train_in_fp8(dg.nn.quantize_weights(copy.deepcopy(mlp)))
    with pytest.raises(TypeError, match=r"gate_proj has dtype torch\.float64"):
        dg.nn.train_in_fp8(copy.deepcopy(mlp).double())
    with pytest.raises(TypeError, match=r"the input has dtype torch\.int32"):
        mlp(x.int() if culprit else x)
    with pytest.raises(ValueError, match=f"takes {HIDDEN} features"):
        mlp(x[:, 1:] if culprit else x)
    with pytest.raises(ValueError, match=f"sizes must be {group.size} non-negative"):
        mlp(x, [1] * 9 if culprit else group.split(8))
    with pytest.raises(dg.MismatchError, match="but the ranks hold"):
        mlp(x, [3] * group.size)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(mlp(x).sum(), mlp.down_proj.weight, create_graph=True)
    dg.nn.train_in_fp8(mlp.up_proj, "block")
    with pytest.raises(ValueError, match="must be given to train_in_fp8 together"):
        mlp(x)
    assert dg.nn.train_in_fp8(mlp, "block")(x).isfinite().all()


def llama(group, numbers):
    """FP8 is a few per cent off in each GEMM. A missing term or a wrong shard is far more."""
    from tests.programs.models import prompt, small

    plain, tokens = small("qwen3"), prompt(group)
    plain(tokens, labels=tokens).loss.backward()
    for scaling, divides in zip(SCALINGS, (False, True), strict=True):
        model = dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=divides)
        model.zero_grad()
        with spy("gemm") as gemm:
            dg.nn.train_in_fp8(model, scaling)(tokens, labels=tokens).loss.backward()
        assert sum(type(call.args[0]) is dg.Quantized for call in gemm.call_args_list) >= 14
        assert_same_gradients(model, plain, functools.partial(assert_near, tolerance=0.3))


def with_fsdp(world, numbers):
    """It gathers new values into the same storage, and no cast may outlive them."""
    from tests.programs.data_parallel import two_by_two

    mesh, group = two_by_two(world)
    (_, mlp), (_, sharded) = (pair_of_mlps(group, "block", bias=False) for _ in range(2))
    model = fully_shard(nn.Sequential(fully_shard(sharded, mesh=mesh["dp"])), mesh=mesh["dp"])
    x, results = varied(8, HIDDEN), []
    for each in (model, mlp):
        kept, optimizer = set(casts._KEPT), torch.optim.SGD(each.parameters(), 0.5)
        for _ in range(3):
            results.append(each(x))
            results[-1].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(set(casts._KEPT) - kept) == (0 if each is model else 2)
    assert not torch.equal(results[0], results[1])
    equal(results[:3], results[3:])


CASES = [
    linears,
    mlps,
    captured,
    what_travels,
    frozen_parts,
    under_autocast,
    checkpointed_and_compiled,
    with_inductor,
    weights_are_cast_once_and_never_stale,
    special_values,
    mistakes,
    llama,
    with_fsdp,
]

if __name__ == "__main__":
    main(CASES)
