"""`dg.quantize`, and FP8 operands and `amax` in `dg.gemm`.

Most cases share one shape and an fp32 result, because a GPU compiles a kernel for each variant.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.spec.spec import Spec
from tests.encoded import E4M3, E5M2, Encoded, encode, scales
from tests.exact import Numbers, assert_exact, product
from tests.ops.test_gemm import ACTIVATIONS, assert_rounded, transposed
from tests.ops.test_gemm import numbers as numbers

M, N, K = 150, 200, 304  # each ends in a ragged tile and a ragged block
EXACT = {"out_dtype": torch.float32}
BLOCKS = {"tensor": None, "row": None, "1x128": (1, 128), "128x128": (128, 128)}


def operands(numbers, form, depth=K):
    return encode(numbers, form, M, depth), encode(numbers, form, N, depth, is_weight=True)


def multiply(a, b, **keywords):
    return dg.gemm(a.values, b.values, **scales(a, b) | EXACT | keywords)


def spread(scale, scaling, shape):
    """A scale for each element."""
    for dim, step in zip((-1, -2), reversed(BLOCKS[scaling] or ()), strict=False):
        if step > 1:
            scale = scale.repeat_interleave(step, dim).narrow(dim, 0, shape[dim])
    return scale.expand(shape)


def dequantize(values, scale, scaling):
    return values.float() * spread(scale, scaling, values.shape)


def of_many_magnitudes(*shape, device):
    generator = torch.Generator().manual_seed(0)
    rows, columns = (2 ** torch.linspace(-6, 6, extent) for extent in shape[-2:])
    return (torch.randn(shape, generator=generator) * rows[:, None] * columns).to(device)


@pytest.mark.parametrize(("dtype", "source"), [(E4M3, torch.bfloat16), (E5M2, torch.float32)])
@pytest.mark.parametrize("scaling", BLOCKS)
def test_quantize_scales_each_block_by_its_own_maximum(numbers, scaling, dtype, source):
    for shape in [(256, 256), (2, 130, 300)]:
        tensor = transposed(of_many_magnitudes(*shape, device=numbers.device).to(source))
        values, scale = dg.quantize(tensor, scaling, dtype=dtype)
        assert (values.dtype, scale.dtype, values.is_contiguous()) == (dtype, torch.float32, True)
        if scaling == "tensor":
            largest = tensor.abs().max().view([1] * len(shape))
        else:
            block = BLOCKS[scaling] or (1, shape[-1])
            pooled = F.max_pool2d(tensor.abs().float()[None], block, ceil_mode=True)
            largest = pooled[0]
        torch.testing.assert_close(
            scale, largest.float() / torch.finfo(dtype).max, atol=0, rtol=1e-6
        )
        assert_exact(values, (tensor.float() / spread(scale, scaling, shape)).to(dtype))


@pytest.mark.parametrize(("dtype", "source"), [(E4M3, torch.bfloat16), (E5M2, torch.float16)])
@pytest.mark.parametrize("scaling", ["row", "1x128"])
def test_contiguous_activations_are_quantized_like_any_others(numbers, scaling, dtype, source):
    """On a GPU they have a kernel of their own."""
    for shape in [(3, 8), (2, 35, 328), (5, 9000)]:
        tensor = of_many_magnitudes(*shape, device=numbers.device).to(source)
        tensor[..., 0, :], tensor[..., 1, -1], tensor[..., 2, 0] = 0, torch.inf, torch.nan
        values, scale = dg.quantize(tensor, scaling, dtype=dtype)
        _, expected = dg.quantize(transposed(tensor), scaling, dtype=dtype)
        torch.testing.assert_close(scale, expected, atol=0, rtol=1e-6, equal_nan=True)
        quotients = (tensor.float() / spread(scale, scaling, shape)).to(dtype)
        torch.testing.assert_close(
            values.float(), quotients.float(), atol=0, rtol=0, equal_nan=True
        )


@pytest.mark.parametrize("shape", [(70, 300), (7, 10, 256)])
def test_scales_of_1x128_blocks_are_contiguous_along_the_rows(numbers, shape):
    _, scale = dg.quantize(numbers(*shape), "1x128")
    assert scale.view(70, -1).stride() == (1, 70)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scaling", BLOCKS)
def test_quantize_extremes(numbers, scaling, dtype):
    def round_trip(tensor):
        return dequantize(*dg.quantize(tensor, scaling, dtype=dtype), scaling)

    tensor = numbers(130, 130, dtype=torch.float32)
    tensor[128:] = 0
    for factor in (0, 1e-37, 3e38):
        torch.testing.assert_close(round_trip(tensor * factor), tensor * factor, rtol=0.1, atol=0)
    for special in (torch.inf, -torch.inf, torch.nan):
        tensor[3, 129] = special
        restored = round_trip(tensor)
        assert restored[3, 129].isnan()
        assert scaling == "tensor" or restored[128:].eq(0).all()


@pytest.mark.parametrize(
    ("of_a", "of_b"), [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")]
)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((M, K), (N, K)),
        ((3, 50, K), (N, K)),
        ((K,), (N, K)),
        ((2, M, K), (2, N, K)),
        ((0, K), (N, K)),
        ((M, K), (0, K)),
        ((M, 0), (N, 0)),
    ],
)
def test_gemm_takes_what_quantize_makes(numbers, of_a, of_b, left, right):
    x, weight = numbers(*left), numbers(*right)
    (a, a_scale), (w, w_scale) = dg.quantize(x * 3, of_a), dg.quantize(weight, of_b)
    result = dg.gemm(a, w.mT, a_scale=a_scale, b_scale=w_scale.mT, **EXACT)
    # A wrong term is an error of 3, and a GPU's partial sums keep about 14 bits.
    torch.testing.assert_close(result, 3 * product(x, weight.mT), rtol=0, atol=0.1)


def test_quantize_compiles():
    def every_scaling(tensor):
        return [part for scaling in BLOCKS for part in dg.quantize(tensor, scaling)]

    tensor = of_many_magnitudes(130, 300, device="cpu").bfloat16()
    compiled = torch.compile(every_scaling, fullgraph=True, backend="aot_eager")
    for result, expected in zip(compiled(tensor), every_scaling(tensor), strict=True):
        assert_exact(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", BLOCKS)
def test_quantize_in_a_graph(scaling):
    tensor, graph = torch.zeros(130, 300, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = dg.quantize(tensor, scaling)
    tensor.normal_()
    graph.replay()
    for result, expected in zip(captured, dg.quantize(tensor, scaling), strict=True):
        assert_exact(result, expected)


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        (TypeError, "takes a tensor, not list", {"tensor": [1.0]}),
        (TypeError, "cannot quantize dtype torch.int64", {"tensor": torch.arange(4)}),
        (TypeError, "cannot quantize dtype torch.float8", {"tensor": torch.ones(4).to(E4M3)}),
        (TypeError, "dtype is torch.int8; use one of float8_e4m3fn", {"dtype": torch.int8}),
        (ValueError, "scaling must be one of 'tensor', 'row'", {"scaling": "column"}),
        (ValueError, r"\(4,\) has too few dimensions", {"scaling": "128x128"}),
        (ValueError, r"\(\) has too few dimensions", {"tensor": torch.ones(())}),
    ],
)
def test_quantize_names_bad_arguments(kind, text, arguments):
    with pytest.raises(kind, match=text):
        dg.quantize(**{"tensor": torch.ones(4)} | arguments)


@pytest.mark.parametrize("depth", [128, K, 1100])
@pytest.mark.parametrize("form", ["tensor", "row", "block"])
def test_scalings(numbers, form, depth):
    for _ in range(3):  # later calls take the short cut, and must use their own scales
        a, b = operands(numbers, form, depth)
        assert_exact(multiply(a, b), a.dense @ b.dense)


def test_every_shape_of_scale(numbers):
    def powers(*shape):
        return 2 ** numbers(*shape, dtype=torch.float32)

    a, b = numbers(M, K).to(E4M3), numbers(N, K).to(E4M3).T
    rows, columns, along_k, blocks = powers(M, 1), powers(1, N), powers(M, 3), powers(2, 3).T
    whole_a = [(one, one) for one in (powers(), powers(1), powers(1, 1))]
    of_rows = [(rows, rows), (rows[:, 0], rows), (rows.repeat(1, 3)[:, 1:2], rows)]
    of_columns = [(columns, columns), (columns[0], columns)]
    a_blocks = [(s, spread(s, "1x128", a.shape)) for s in (along_k, transposed(along_k))]
    b_blocks = [(s, spread(s, "128x128", b.shape)) for s in (blocks, blocks.contiguous())]
    for (a_scale, per_a), (b_scale, per_b) in [
        *itertools.product(whole_a + of_rows, whole_a + of_columns + b_blocks),
        *itertools.product(a_blocks, whole_a + b_blocks + of_columns),
    ]:
        result = dg.gemm(a, b, a_scale=a_scale, b_scale=b_scale, **EXACT)
        note = f"for scales of shapes {a_scale.shape} and {b_scale.shape}"
        assert_exact(result, (a.float() * per_a) @ (b.float() * per_b), note)


def in_lines(numbers, columns, depth):
    """A `b` with a scale for each 128x1 block."""
    return Encoded(*(part.mT for part in encode(numbers, "block", columns, depth)))


@pytest.mark.parametrize(("m", "n", "k"), [(M, N, K), (2100, 4000, 1100), (M, N, 0)])
def test_1x128_scales_on_both_operands(numbers, m, n, k):
    for _ in range(2):
        a, b = encode(numbers, "block", m, k), in_lines(numbers, n, k)
        assert_exact(multiply(a, b), a.dense @ b.dense)


def test_a_list_may_mix_narrow_and_wide_blocks(numbers):
    a, wide = operands(numbers, "block")
    bs = [in_lines(numbers, N, K), wide]
    results = dg.gemm(a.values, [b.values for b in bs], **scales(a, *bs), **EXACT)
    for result, b in zip(results, bs, strict=True):
        assert_exact(result, a.dense @ b.dense)


def test_only_gemm_takes_narrow_blocks():
    a, b = (dg.quantize(torch.ones(shape), "1x128") for shape in [(4, 256), (1, 8, 256)])
    with pytest.raises(ValueError, match="scales in blocks along K only in gemm"):
        dg.grouped_gemm(a, b.mT, offs=torch.tensor([4], dtype=torch.int32))


def test_quantized_operands_bring_their_scales():
    numbers = Numbers(torch.device("cpu"))
    x, weight = numbers(M, K) * 3, numbers(N, K)
    a, b = dg.quantize(x, "1x128"), dg.quantize(weight, "128x128").mT
    expected = dg.gemm(a.values, b.values, a_scale=a.scale, b_scale=b.scale)
    compiled = torch.compile(lambda a, b: dg.gemm(a, b), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.float16):
        for result in (dg.gemm(a, b), *dg.gemm(a, [b, b]), compiled(a, b)):
            assert_exact(result, expected)
    for left, right in [(a, b.values), (a.values, b), (a, [b, b.values])]:
        with pytest.raises(TypeError, match="a and every b must be"):
            dg.gemm(left, right)
    with pytest.raises(TypeError, match="take no a_scale or b_scale"):
        dg.gemm(a, b, a_scale=a.scale)


@pytest.mark.parametrize(("of_a", "of_b"), [(E5M2, E5M2), (E4M3, E5M2), (E5M2, E4M3)])
def test_e5m2_and_mixed_operands(numbers, of_a, of_b):
    a = encode(numbers, "row", M, K, dtype=of_a)
    b = encode(numbers, "row", N, K, dtype=of_b, is_weight=True)
    assert_exact(multiply(a, b), a.dense @ b.dense)


@pytest.mark.parametrize("form", ["row", "block"])
def test_results_default_to_bf16(numbers, form):
    a, b = operands(numbers, form)
    result = multiply(a, b, out_dtype=None)
    assert result.dtype == torch.bfloat16
    assert_rounded(result, a.dense @ b.dense)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scaling", "out_dtype"),
    [("tensor", torch.float32), ("tensor", torch.bfloat16), ("row", torch.bfloat16)],
)
def test_as_accurate_as_torch(scaling, out_dtype):
    """Beside the form that the benchmark times. Fast accumulation is over ten times worse."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("torch._scaled_mm needs FP8 tensor cores")
    generator = torch.Generator("cuda").manual_seed(0)
    for m, n, k in [(512, 1280, 8192), (2048, 8192, 1024), (4096, 4096, 16384)]:
        (a, a_scale), (w, w_scale) = (
            dg.quantize(torch.randn(rows, k, generator=generator, device="cuda"), scaling)
            for rows in (m, n)
        )
        exact = (a.double() * a_scale) @ (w.double() * w_scale).T
        ours = dg.gemm(a, w.T, a_scale=a_scale, b_scale=w_scale.T, out_dtype=out_dtype)
        theirs = torch._scaled_mm(a, w.T, a_scale, w_scale.T, out_dtype=out_dtype)
        errors = [((result - exact).norm() / exact.norm()).item() for result in (ours, theirs)]
        print(f"{m}x{n}x{k}: relative error {errors[0]:.3e}, and torch's {errors[1]:.3e}")
        assert errors[0] <= 1.05 * errors[1]


def shifted(matrix):
    """The same values, one byte past an aligned address."""
    return matrix.new_empty(matrix.numel() + 1)[1:].view(matrix.shape).copy_(matrix)


@pytest.mark.parametrize("form", ["row", "block"])
def test_operands_that_must_be_copied(numbers, form):
    for depth in (K, K, 301, 301):
        a, b = operands(numbers, form, depth)
        for left, right in [
            (transposed(a.values), b.values),
            (a.values, b.values.contiguous()),
            (shifted(a.values), shifted(b.values.T).T),
        ]:
            result = multiply(a._replace(values=left), b._replace(values=right))
            assert_exact(result, a.dense @ b.dense)


@pytest.mark.parametrize("form", ["row", "block"])
def test_batches_broadcast_with_their_scales(numbers, form):
    b = encode(numbers, form, N, K, is_weight=True, batches=(2,))
    for batches in [(2,), (), (3, 1)]:
        a = encode(numbers, form, M, K, batches=batches)
        assert_exact(multiply(a, b), a.dense @ b.dense)


@pytest.mark.parametrize("form", ["row", "block"])
def test_lists_and_swiglu(numbers, form):
    for _ in range(2):
        a = encode(numbers, form, M, K)
        bs = [encode(numbers, form, n, K, is_weight=True) for n in (N, N, 0, 8, 136)]
        results = dg.gemm(a.values, [b.values for b in bs], **scales(a, *bs), **EXACT)
        for result, b in zip(results, bs, strict=True):
            assert_exact(result, a.dense @ b.dense)
        keywords = scales(a, *bs[:2]) | EXACT | {"activation": "swiglu"}
        result = dg.gemm(a.values, [b.values for b in bs[:2]], **keywords)
        assert_rounded(result, F.silu(results[0]) * results[1])


@pytest.mark.parametrize("form", ["row", "block"])
def test_epilogue_follows_the_scales(numbers, form):
    for _ in range(2):
        (a, b), bias, c = operands(numbers, form), numbers(N), numbers(M, N, dtype=torch.float32)
        expected = F.relu(0.25 * a.dense @ b.dense - 0.5 * c + bias)
        multiply(a, b, alpha=0.25, beta=-0.5, c=c, out=c, bias=bias, activation="relu")
        assert_exact(c, expected)


def test_out_may_overlap_a_scale(numbers):
    a, b = operands(numbers, "row")
    for overlaps in (False, True):
        out, other = (torch.empty(M, N, device=numbers.device) for _ in range(2))
        a_scale = (out if overlaps else other)[0, :M].copy_(a.scale[:, 0])
        assert_exact(multiply(a, b, a_scale=a_scale, out=out), a.dense @ b.dense)


def stale_amax(numbers):
    return torch.full((), 1e9, device=numbers.device)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_amax_is_of_the_activated_result(numbers, activation):
    for _ in range(2):
        (a, b), amax = operands(numbers, "row"), stale_amax(numbers)
        bias = numbers(N)
        bias[5] = -512
        multiply(a, b, bias=bias, activation=activation, amax=amax)
        assert amax == ACTIVATIONS[activation](a.dense @ b.dense + bias).abs().max()


def test_amax_leaves_out_the_padding_of_ragged_tiles(numbers):
    """There the product is zero, and so the result would be the bias."""
    a, b, amax = numbers(M, K).fill_(1), numbers(N, K).fill_(-1).T, stale_amax(numbers)
    dg.gemm(a, b, bias=numbers(N).fill_(K + 2), amax=amax)
    assert amax == 2


def test_amax_is_of_the_rounded_result(numbers):
    a, b, amax = numbers(M, K), numbers(N, K).T, stale_amax(numbers)
    result = dg.gemm(a, b, alpha=1.001, bias=numbers(N), amax=amax)
    assert amax == result.abs().max().float()


def test_amax_covers_a_list_but_no_preactivations(numbers):
    a, amax = numbers(M, K), stale_amax(numbers)
    for largest in (0, 4):  # they are in different launches
        bs = [numbers(N, K).T * (8 if index == largest else 1) for index in range(5)]
        dg.gemm(a, bs, amax=amax)
        assert amax == product(a, bs[largest]).abs().max()
    keywords = {"activation": "swiglu", "return_preactivations": True, "amax": amax}
    result, gate, _ = dg.gemm(a, [bs[0], bs[1] / 1024], **keywords)
    assert 0 < amax == result.abs().max().float() < gate.abs().max()


def test_amax_may_be_a_scale_too(numbers):
    a, b = operands(numbers, "tensor")
    expected = a.dense @ b.dense
    for aliased in (False, False, True):  # the later calls could take a short cut
        scale = a.scale.clone()
        amax = scale.view(1, 1) if aliased else torch.empty_like(scale)
        assert_exact(multiply(a, b, a_scale=scale, amax=amax), expected)
        assert amax == expected.abs().max()


def test_amax_of_nan_and_of_nothing(numbers):
    a, b, bias, amax = numbers(M, K), numbers(N, K).T, numbers(N), stale_amax(numbers)
    a[77, 3] = torch.nan
    dg.gemm(a, b, bias=bias, amax=amax)
    assert amax.isnan()
    dg.gemm(a[:0], b, bias=bias, amax=amax)
    assert amax == 0
    dg.gemm(a[:, :0], b[:0], bias=bias * 3, amax=amax)
    assert amax == 3


def trainable(tensor):
    return tensor.clone().requires_grad_()


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [
        (ValueError, "need a_scale and b_scale", lambda a, s: {"b_scale": None}),
        (TypeError, "are for FP8 operands", lambda a, s: {"a": a.half(), "b": a.T.half()}),
        (TypeError, "b has dtype torch.bfloat16, but a has", lambda a, s: {"b": a.T.bfloat16()}),
        (TypeError, "must have one dtype", lambda a, s: {"b": [a.T, a.T.to(E5M2)]}),
        (TypeError, "a_scale must be a tensor, not float", lambda a, s: {"a_scale": 1.0}),
        (TypeError, "but scales are float32", lambda a, s: {"b_scale": s.T.half()}),
        (ValueError, "a_scale is on meta", lambda a, s: {"a_scale": s.to("meta")}),
        (ValueError, r"a_scale has shape \(1, 8\)", lambda a, s: {"a_scale": s.T}),
        (ValueError, "pass scale.T", lambda a, s: {"b_scale": s}),
        (ValueError, "b_scale must be a list of 2", lambda a, s: {"b": [a.T, a.T]}),
        (TypeError, "out_dtype is torch.float8", lambda a, s: {"out_dtype": E4M3}),
        (TypeError, "bias has dtype torch.float8", lambda a, s: {"bias": a[:, 0]}),
        (ValueError, "amax must be a float32 tensor of one", lambda a, s: {"amax": s}),
        (ValueError, "amax must be a float32", lambda a, s: {"amax": s[0].half()}),
        (ValueError, "gemm: a requires grad", lambda a, s: {"a": trainable(a)}),
        (ValueError, "gemm: b requires grad", lambda a, s: {"b": [trainable(a).T]}),
        (ValueError, "a_scale requires grad", lambda a, s: {"a_scale": trainable(s)}),
        (ValueError, "b_scale requires grad", lambda a, s: {"b_scale": trainable(s).T}),
        (ValueError, "amax requires grad", lambda a, s: {"amax": trainable(s[0])}),
    ],
)
def test_bad_arguments_are_named(kind, text, mistake):
    a, scale = torch.ones(8, 256).to(E4M3), torch.ones(8, 1)
    with pytest.raises(kind, match=text):
        dg.gemm(**{"a": a, "b": a.T, "a_scale": scale, "b_scale": scale.T} | mistake(a, scale))


def test_autocast_leaves_fp8_alone():
    numbers = Numbers(torch.device("cpu"))
    (a, b), amax = operands(numbers, "block"), stale_amax(numbers)
    with torch.autocast("cpu", torch.float16):
        result = multiply(a, b, out_dtype=None, amax=amax)
    torch.testing.assert_close(result, (a.dense @ b.dense).bfloat16(), rtol=0, atol=0)
    assert amax == result.abs().max().float()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_bias_and_c_have_gradients(activation):
    numbers = Numbers(torch.device("cpu"))
    (a, b), amax = operands(numbers, "row"), stale_amax(numbers)
    inputs = bias, c = [trainable(numbers(*s, dtype=torch.float32)) for s in [(N,), (M, N)]]
    result = multiply(a, b, bias=bias, c=c, beta=2, activation=activation, amax=amax)
    expected = ACTIVATIONS[activation](a.dense @ b.dense + 2 * c + bias)
    assert (amax, amax.requires_grad) == (expected.abs().max(), False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (result, expected)))


def test_torch_accepts_the_registration():
    numbers = Numbers(torch.device("cpu"))
    (a, b), bias = operands(numbers, "block"), trainable(numbers(N))
    spec = Spec("gemm", "a,b,bias,a_scale,b_scale", return_amax=True)
    call = [a.values, b.values, bias, a.scale, b.scale], None, *spec[1:]
    # torch's check of the schema compares the arguments with operations that FP8 lacks.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    outcomes = torch.library.opcheck(torch.ops.distgemm.gemm, call, test_utils=checks)
    assert set(outcomes.values()) == {"SUCCESS"}
