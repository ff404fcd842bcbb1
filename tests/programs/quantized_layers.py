"""Layers with FP8 weights, and FP8 and sparse operands under autograd and torch.compile.

Usage: quantized_layers.py [SECTION...]. Prints a line for each section that passes.
"""

import copy
import functools
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import distgemm as dg
from distgemm.nn import fp8
from tests.encoded import E4M3, encode, scales
from tests.exact import assert_exact, lopsided, part
from tests.programs.operations import main
from tests.programs.transformer import PlainMLP

HIDDEN, WIDTH, TOKENS = 272, 432, 24  # a rank's shards end in ragged blocks
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def assert_near(result, expected):
    """FP8 keeps 4 bits, so each GEMM is about 4% off. Each token is judged by its own size."""
    assert result.shape == expected.shape
    errors = (result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors < 0.12).all(), errors


def tokens(group):
    """Of such different sizes that one's scale would not serve another."""
    torch.manual_seed(0)
    x = torch.randn(TOKENS, HIDDEN) * torch.logspace(-2, 1, TOKENS)[:, None]
    return x.to(group.device, torch.bfloat16)


def pair_of_mlps(group, **options):
    torch.manual_seed(1)
    plain = PlainMLP(HIDDEN, WIDTH, bias=True).to(group.device, torch.bfloat16)
    mlp = dg.nn.GatedMLP.from_linear(*plain.children(), group=group, **options)
    return plain.float().requires_grad_(False), mlp


def mlps(group, numbers):
    x, sizes = tokens(group), lopsided(TOKENS, group.size)
    for scaling in ("tensor", "row", "128x128"):
        plain, mlp = pair_of_mlps(group, sequence_parallel=True)
        wide = [weakref.ref(layer.weight.to_local().untyped_storage()) for layer in mlp.children()]
        assert dg.nn.quantize_weights(mlp, scaling) is mlp
        assert all(storage() is None for storage in wide)
        expected = plain(x.float())
        assert_near(mlp(group.shard(x)), group.shard(expected))
        own, own_expected = (part(whole, sizes, group.rank, 0) for whole in (x, expected))
        assert_near(mlp(own, sizes), own_expected)
    _, mlp = pair_of_mlps(group)
    with torch.inference_mode():
        assert_near(dg.nn.quantize_weights(mlp)(x[None]), expected[None])


def no_pass_between_gemms(group, numbers):
    """A hook on the second layer makes it quantize its own input, which gives the same bits."""
    x, (_, mlp) = tokens(group), pair_of_mlps(group)
    dg.nn.quantize_weights(mlp, "128x128")
    normed, _ = dg.all_reduce(x, group, rms_norm=x[-1])
    given, _ = dg.all_reduce(x, group, rms_norm=x[-1], out_dtype=E4M3, out_scaling="1x128")
    with mock.patch.object(fp8, "quantize", wraps=fp8.quantize) as quantize:
        result = mlp(given)
        assert quantize.call_count == 0
        mlp.down_proj.register_forward_pre_hook(lambda *_: None)
        assert_exact(result, mlp(normed))
        assert quantize.call_count == 2


def linears(group, numbers):
    """Small integers survive quantization, so these catch a single wrong element."""

    def linear(in_features, out_features):
        layer = nn.Linear(in_features, out_features, device=group.device, dtype=torch.bfloat16)
        layer.weight.data, layer.bias.data = numbers(*layer.weight.shape), numbers(out_features)
        return layer.requires_grad_(False)

    x, close = numbers(TOKENS, HIDDEN), functools.partial(torch.testing.assert_close, rtol=0)
    plains = [linear(HIDDEN, width) for width in (WIDTH, 2)]  # one rank has none of the second
    layer = dg.nn.ColumnParallelLinear.from_linear(
        plains, group=group, sequence_parallel=True, gather_output=True
    )
    results = dg.nn.quantize_weights(layer, "128x128")(group.shard(x))
    close(results, [plain(x) for plain in plains], atol=0.1)

    for style in ("colwise_gather_output", "rowwise_split_input"):
        model = dg.nn.parallelize(nn.Sequential(copy.deepcopy(plains[0])), group, {"0": style})
        close(dg.nn.quantize_weights(model)(x), plains[0](x), atol=0.1)


def conversions(group, numbers):
    x, (_, mlp) = group.shard(tokens(group)), pair_of_mlps(group, sequence_parallel=True)
    model = dg.nn.quantize_weights(nn.Sequential(mlp, nn.LayerNorm(HIDDEN)))
    expected = mlp(x)
    assert_exact(copy.deepcopy(mlp)(x), expected)
    assert_exact(dg.nn.quantize_weights(mlp).float().to(group.device, torch.bfloat16)(x), expected)
    assert {tensor.device.type for tensor in copy.deepcopy(mlp).to("meta").buffers()} == {"meta"}
    with torch.autocast(group.device.type, torch.bfloat16):
        torch.testing.assert_close(mlp(x.float()), expected, rtol=0, atol=0)

    missing, _ = model.load_state_dict({"1.bias": torch.ones(HIDDEN)}, strict=False)
    assert "0.up_proj.weight" in missing
    assert model[1].bias.eq(1).all()
    assert_exact(mlp(x), expected)


def mistakes(group, numbers):
    """Every rank gets the error, and the group goes on."""
    x, (plain, mlp) = group.shard(tokens(group)), pair_of_mlps(group, sequence_parallel=True)
    culprit = group.rank == group.size - 1
    with pytest.raises(ValueError, match="scaling must be one of 'tensor', 'row', '128x128'"):
        dg.nn.quantize_weights(mlp, "1x128")
    with pytest.raises(ValueError, match="PlainMLP has no parallel layers"):
        dg.nn.quantize_weights(plain)
    with pytest.raises(ValueError, match=r"1\.gate_proj is on the meta device"):
        dg.nn.quantize_weights(nn.Sequential(mlp, copy.deepcopy(mlp).to("meta")))
    dg.nn.quantize_weights(mlp.up_proj)
    with pytest.raises(ValueError, match="must be quantized together"):
        mlp(x)
    with pytest.raises(ValueError, match="up_proj is already quantized, with scaling='row'"):
        dg.nn.quantize_weights(mlp, "tensor")
    dg.nn.quantize_weights(mlp)
    for layer, given in [(mlp, x), (mlp.down_proj, numbers(TOKENS, WIDTH // group.size))]:
        given = given.clone().requires_grad_(culprit)
        with pytest.raises(ValueError, match="FP8 weights has no backward pass"):
            layer(given)
        with torch.no_grad():
            assert layer(given).shape == x.shape

    a, b = encode(numbers, "row", 8, 16), encode(numbers, "row", 8, 16, is_weight=True)
    b.scale.requires_grad_(culprit)
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter, dg.gemm_all_reduce):
        with pytest.raises(ValueError, match="b_scale requires grad"):
            operation(a.values, b.values, group, **scales(a, b))


def sparse_gradients(group, numbers):
    b = encode(numbers, "sparse", 72, 96, is_weight=True).values
    for operation, depth in [
        (dg.all_gather_gemm, 96),
        (functools.partial(dg.all_gather_gemm, dim=-1), 96 // group.size),
        (functools.partial(dg.all_gather_gemm, gather="b"), 96),
        (dg.gemm_reduce_scatter, 96),
        (dg.gemm_all_reduce, 96),
    ]:
        a = numbers(group.size, TOKENS, depth)[group.rank].requires_grad_()
        result, expected = (operation(a, weight, group) for weight in (b, b.to_dense()))
        assert_exact(result, expected)
        seed = numbers(*result.shape)
        assert_exact(*(torch.autograd.grad(y, a, seed)[0] for y in (result, expected)))


def compiling(group, numbers):
    x, (_, mlp) = group.shard(tokens(group)), pair_of_mlps(group, sequence_parallel=True)
    assert_exact(compiled(dg.nn.quantize_weights(mlp, "128x128"))(x), mlp(x))

    def gathers(pairs, bias, amax):
        """The compiler fixes the shapes that it has traced, so wrong ones would show."""
        tensors = []
        for (a, b), gather in itertools.product(pairs, "ab"):
            keywords = scales(a, b) | {"gather": gather, "return_gathered": True, "amax": amax}
            keywords |= {"bias": bias} if gather == "a" else {}
            gathered, result = dg.all_gather_gemm(a.values, b.values, group, **keywords)
            tensors += [*gathered, result, amax.clone()]
        return tensors, [(tensor.shape, tensor.stride()) for tensor in tensors]

    pairs = [
        (encode(numbers, form, 8, HIDDEN), encode(numbers, form, 128, HIDDEN, is_weight=True))
        for form in ("tensor", "block")
    ]
    bias, amax = numbers(128).requires_grad_(), torch.zeros((), device=group.device)
    tensors, layouts = compiled(gathers)(pairs, bias, amax)
    with torch.no_grad():
        expected, expected_layouts = gathers(pairs, bias, amax)
    assert layouts == expected_layouts
    for pair in zip(tensors, expected, strict=True):
        assert_exact(*pair)
    assert [tensor.requires_grad for tensor in tensors[:4]] == [False, False, True, False]
    tensors[2].sum().backward()
    assert bias.grad.eq(8 * group.size).all()


CASES = [mlps, no_pass_between_gemms, linears, conversions, mistakes, sparse_gradients, compiling]

if __name__ == "__main__":
    main(CASES)
