"""`dg.grouped_gemm` on the CPU and, where there is one, on the GPU.

Each dtype, layout and epilogue costs the GPU a compilation, so the tests share them and one shape.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.spec.spec import describe
from tests.encoded import encode, scales
from tests.exact import Numbers, assert_exact, product

EXTENT, DEPTH, WIDTH = 400, 144, 136  # the groups divide the first
FORMS = ("rows", "depth", "columns")
ENDS = {
    "aligned": [128, 256, 384, 400],
    "unaligned": [1, 130, 263, 400],
    "empty groups": [0, 201, 201, 400],
    "some left over": [7, 7, 150, 299],
    "nothing": [0, 0, 0, 0],
}
BAD_ENDS = {
    "negative": [-5, 90, 200, 333],
    "decreasing": [5, 200, 90, 333],
    "counts": [150, 50, 100, 100],
    "overrunning": [100, 200, 300, 401],
    "far beyond": [100, 401, 2**31 - 1, 50],
}
UNEVEN = [3, 3, 150, 299]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def numbers(request):
    return Numbers(torch.device(request.param))


def offsets(numbers, ends):
    return torch.tensor(ends, dtype=torch.int32, device=numbers.device)


def operands(numbers, form, groups=4, dtype=torch.bfloat16):
    """Laid out as in a layer's forward and backward pass."""
    if form == "depth":
        return numbers(EXTENT, WIDTH, dtype=dtype).T, numbers(EXTENT, DEPTH, dtype=dtype)
    weights = numbers(groups, WIDTH, DEPTH, dtype=dtype)
    tokens = numbers(EXTENT, DEPTH, dtype=dtype)
    return (tokens, weights.mT) if form == "rows" else (weights, tokens.T)


def looped(a, b, ends):
    if a.dim() == 3:
        return looped(b.mT, a.mT, ends).mT
    edges = [0, *ends]
    parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
    if b.dim() == 2:
        return torch.stack([product(a[:, part], b[part]) for part in parts])
    grouped = torch.cat([product(a[part], matrix) for part, matrix in zip(parts, b, strict=True)])
    return F.pad(grouped, (0, 0, 0, EXTENT - edges[-1]))


def assert_near(result, expected):
    """Within a few roundings of the largest element."""
    tolerance = 2 * max(torch.finfo(result.dtype).eps, 1e-5) * float(expected.detach().abs().max())
    torch.testing.assert_close(result.float(), expected.float(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("form", FORMS)
def test_any_offsets_in_a_repeated_call(numbers, form):
    (a, b), offs = operands(numbers, form), offsets(numbers, UNEVEN)
    out = dg.grouped_gemm(a, b, offs=offs)
    for name, ends in ENDS.items():
        expected = looped(a, b, ends)
        assert_exact(dg.grouped_gemm(a, b, offs=offsets(numbers, ends)), expected, name)
        dg.grouped_gemm(a, b, offs=offs.copy_(offsets(numbers, ends)), out=out.fill_(torch.nan))
        assert_exact(out, expected, name)


@pytest.mark.parametrize("name", BAD_ENDS)
@pytest.mark.parametrize("form", FORMS)
def test_bad_offsets_raise_on_the_host_and_give_nan_in_the_kernel(numbers, form, name):
    (a, b), offs = operands(numbers, form), offsets(numbers, BAD_ENDS[name])
    on_hopper = a.is_cuda and torch.cuda.get_device_capability() == (9, 0)
    if on_hopper:
        assert dg.grouped_gemm(a, b, offs=offs, activation="relu").isnan().all()
    with pytest.raises(ValueError, match=r"offs\[\d\] is -?\d+, but must lie between"):
        dg.grouped_gemm(*((a.float(), b.float()) if on_hopper else (a, b)), offs=offs)


@pytest.mark.parametrize("form", ["rows", "depth"])
def test_many_groups(numbers, form):
    ends = sorted(index * index * 7 % EXTENT for index in range(300))
    a, b = operands(numbers, form, len(ends))
    assert_exact(dg.grouped_gemm(a, b, offs=offsets(numbers, ends)), looped(a, b, ends))


@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_torch(numbers, form):
    (a, b), offs = operands(numbers, form), offsets(numbers, [64, 80, 208, EXTENT])
    assert_exact(dg.grouped_gemm(a, b, offs=offs), torch._grouped_mm(a, b, offs=offs))


def test_batches_take_no_offsets(numbers):
    a, b = numbers(3, 40, DEPTH), numbers(3, WIDTH, DEPTH).mT
    assert_exact(dg.grouped_gemm(a, b), product(a, b))


def test_strided_offsets_and_other_layouts(numbers):
    offs = offsets(numbers, UNEVEN).repeat_interleave(2)[::2]
    for form in ("rows", "depth"):
        a, b = (operand.contiguous() for operand in operands(numbers, form))
        assert_exact(dg.grouped_gemm(a, b, offs=offs), looped(a, b, UNEVEN))


def test_empty_operands(numbers):
    offs = offsets(numbers, [0, 0])
    for left, right, shape in [
        ((0, 8), (2, 8, 16), (0, 16)),
        ((8, 0), (2, 0, 16), (8, 16)),
        ((8, 0), (0, 16), (2, 8, 16)),
    ]:
        result = dg.grouped_gemm(numbers(*left), numbers(*right), offs=offs)
        assert_exact(result, result.new_zeros(shape))


@pytest.mark.parametrize("form", FORMS)
def test_nan_stays_in_its_group(numbers, form):
    ends = [70, 131, 200, 299]
    a, b = operands(numbers, form)
    for divided in {"rows": [a], "depth": [a.mT, b], "columns": [b.mT]}[form]:
        divided[70:131] = divided[299:] = torch.nan
    if form != "depth":
        (b if form == "rows" else a)[3] = torch.nan
    result, expected = dg.grouped_gemm(a, b, offs=offsets(numbers, ends)), looped(a, b, ends)
    assert_exact(result.nan_to_num(0.5), expected.nan_to_num(0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_graph_reads_new_offsets(form):
    numbers = Numbers(torch.device("cuda"))
    (a, b), offs = operands(numbers, form), offsets(numbers, UNEVEN)
    dg.grouped_gemm(a, b, offs=offs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = dg.grouped_gemm(a, b, offs=offs)
    for name, ends in ENDS.items():
        offs.copy_(offsets(numbers, ends))
        graph.replay()
        assert_exact(result, looped(a, b, ends), name)


def fp8_operands(numbers, form):
    return encode(numbers, form, EXTENT, DEPTH), encode(
        numbers, form, WIDTH, DEPTH, is_weight=True, batches=(4,)
    )


@pytest.mark.parametrize("form", ["tensor", "row", "block"])
def test_fp8(numbers, form):
    a, b = fp8_operands(numbers, form)
    result = dg.grouped_gemm(a.values, b.values, offs=offsets(numbers, UNEVEN), **scales(a, b))
    assert_exact(result, looped(a.dense, b.dense, UNEVEN).bfloat16())


def test_lists_and_swiglu(numbers):
    (a, gate), (_, up) = operands(numbers, "rows"), operands(numbers, "rows")
    offs, expected = offsets(numbers, UNEVEN), [looped(a, b, UNEVEN) for b in (gate, up)]
    result, *kept = dg.grouped_gemm(
        a, [gate, up], offs=offs, activation="swiglu", return_preactivations=True
    )
    listed = dg.grouped_gemm(a, [gate, up], offs=offs)
    for found, right in zip([*kept, *listed], expected * 2, strict=True):
        assert_exact(found, right)
    for gated in (result, dg.grouped_gemm(a, [gate, up], offs=offs, activation="swiglu")):
        torch.testing.assert_close(
            gated.float(), F.silu(expected[0]) * expected[1], rtol=2**-7, atol=1e-4
        )


def compare_gradients(numbers, function, reference, tensors, compare=assert_near):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    wide = [tensor.detach().float().requires_grad_() for tensor in tensors]
    result, expected = function(*leaves), reference(*wide)
    seed = numbers(*result.shape, dtype=result.dtype)
    grads = torch.autograd.grad(result, leaves, seed)
    for found, right in zip(
        [result, *grads],
        [expected, *torch.autograd.grad(expected, wide, seed.float())],
        strict=True,
    ):
        compare(found, right)
    return grads


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*itertools.product(FORMS, [torch.bfloat16, torch.float32]), ("rows", torch.float16)],
)
def test_gradients(numbers, form, dtype):
    (a, b), offs = operands(numbers, form, dtype=dtype), offsets(numbers, UNEVEN)
    _, grad_b = compare_gradients(
        numbers,
        lambda a, b: dg.grouped_gemm(a, b, offs=offs, alpha=0.5),
        lambda a, b: looped(a, b, UNEVEN) / 2,
        (a, b),
        assert_exact,
    )
    assert grad_b.stride() == b.stride()


EPILOGUES = {
    "relu": (
        lambda multiply, a, b, _: multiply(a, b, activation="relu"),
        lambda first, _: F.relu(first),
    ),
    "list": (
        lambda multiply, a, *bs: torch.sub(*multiply(a, bs)),
        torch.sub,
    ),
    "half a list": (
        lambda multiply, a, *bs: multiply(a, bs)[1],
        lambda _, second: second,
    ),
    "swiglu": (
        lambda multiply, a, *bs: multiply(a, bs, activation="swiglu"),
        lambda gate, up: F.silu(gate) * up,
    ),
    "pre-activations": (
        lambda multiply, a, *bs: torch.add(
            *multiply(a, bs, activation="swiglu", return_preactivations=True)[:2]
        ),
        lambda gate, up: F.silu(gate) * up + gate,
    ),
}


def check_epilogue(numbers, name, wrap=lambda function: function):
    (a, first), (_, second) = operands(numbers, "rows"), operands(numbers, "rows")
    offs, (fused, plain) = offsets(numbers, UNEVEN), EPILOGUES[name]

    def multiply(a, b, **keywords):
        return dg.grouped_gemm(a, b, offs=offs, **keywords)

    # The last terms give every operand a gradient, if only of zero.
    compare_gradients(
        numbers,
        wrap(lambda a, b, c: fused(multiply, a, b, c) + 0 * (b.sum() + c.sum())),
        lambda a, b, c: plain(looped(a, b, UNEVEN), looped(a, c, UNEVEN)) + 0 * (b.sum() + c.sum()),
        (a / 8, first, second),
    )


@pytest.mark.parametrize("name", EPILOGUES)
def test_gradients_through_epilogues(numbers, name):
    check_epilogue(numbers, name)


def test_autocast(numbers):
    (a, b), offs = operands(numbers, "rows", dtype=torch.float32), offsets(numbers, UNEVEN)
    with torch.autocast(numbers.device.type, torch.bfloat16):
        result = dg.grouped_gemm(a, b.requires_grad_(), offs=offs)
    assert result.dtype == torch.bfloat16
    result.sum().backward()
    assert_exact(b.grad, looped(a.T, torch.ones_like(result), UNEVEN))


def test_compiled():
    """What it traces does not depend on the device."""
    numbers = Numbers(torch.device("cpu"))

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    check_epilogue(numbers, "swiglu", compiled)
    (a, b), offs = fp8_operands(numbers, "block"), offsets(numbers, UNEVEN)
    expected = looped(a.dense, b.dense, UNEVEN).bfloat16()
    out, amax = torch.empty_like(expected), torch.ones(1)
    compiled(dg.grouped_gemm)(a.values, b.values, offs=offs, out=out, amax=amax, **scales(a, b))
    assert_exact(out, expected)
    assert amax == expected.abs().max()


@pytest.mark.parametrize("form", [*FORMS, "batches"])
def test_traced_shapes_are_the_real_ones(form):
    numbers = Numbers(torch.device("cpu"))
    if form == "batches":
        a, b, offs = numbers(3, 5, 8), numbers(3, 8, 2), None
    else:
        (a, b), offs = operands(numbers, form), offsets(numbers, UNEVEN)
    real = dg.grouped_gemm(a, b, offs=offs)
    spec, tensors = describe("grouped_gemm", a, b, {}, {}, [("offs", offs)] * (offs is not None))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        (traced,) = torch.ops.distgemm.grouped_gemm(tensors, None, *spec[1:])
    assert (traced.shape, traced.stride()) == (real.shape, real.stride())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_arguments(requires_grad):
    numbers = Numbers(torch.device("cpu"))
    a, b = numbers(8, 16).requires_grad_(requires_grad), numbers(2, 16, 8)
    offs = offsets(numbers, [3, 8])
    for error, text, changes in [
        (TypeError, "offs must be a vector of int32", {"offs": None}),
        (TypeError, "offs must be a vector of int32", {"offs": [3, 8]}),
        (TypeError, "offs must be a vector of int32", {"offs": offs.long()}),
        (ValueError, "offs is on meta", {"offs": offs.to("meta")}),
        (ValueError, "offs has 1 groups, but needs 2", {"offs": offs[:1]}),
        (ValueError, "cannot multiply", {"b": b.mT}),
        (ValueError, "2 or 3 dimensions", {"b": b[None]}),
        (ValueError, "take no offs", {"a": a.expand(2, -1, -1)}),
        (ValueError, "no bias or c", {"bias": numbers(8)}),
        (ValueError, "need groups of rows", {"b": [b[0], b[1]]}),
        (TypeError, "b has dtype", {"b": b.float()}),
    ]:
        with pytest.raises(error, match=text):
            dg.grouped_gemm(**{"a": a, "b": b, "offs": offs, **changes})


def test_calls_that_have_no_gradient():
    numbers = Numbers(torch.device("cpu"))
    (a, b), offs = fp8_operands(numbers, "row"), offsets(numbers, UNEVEN)
    with pytest.raises(ValueError, match="no gradient for FP8"):
        dg.grouped_gemm(a.values.requires_grad_(), b.values, offs=offs, **scales(a, b))
    with pytest.raises(RuntimeError, match="out= does not support"):
        dg.grouped_gemm(
            a.dense.requires_grad_(), b.dense, offs=offs, out=torch.empty(EXTENT, WIDTH)
        )
