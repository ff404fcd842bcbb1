"""`out_dtype` of FP8 with `out_scaling`, on one device."""

from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.gemms.families import Hopper
from distgemm.runtime.runtime import forget_calls
from tests.encoded import E4M3, E5M2, assert_quantized, encode
from tests.exact import Numbers
from tests.ops.test_gemm import numbers as numbers

M, K = 150, 304
FP8 = {"out_dtype": E4M3, "out_scaling": "1x128"}


@pytest.fixture(params=[True, False], ids=["epilogue", "separate"])
def route(request):
    """Hopper would choose by the shape."""
    with mock.patch.object(Hopper, "_quantizes", return_value=request.param):
        forget_calls()
        yield
    forget_calls()


def quantized(numbers, rows, *, is_weight=False):
    return dg.Quantized(*encode(numbers, "block", rows, K, is_weight=is_weight)[:2])


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("width", [512, 328, 203])
def test_a_gated_result(numbers, width):
    for _ in range(2):
        a, bs = quantized(numbers, M), [quantized(numbers, width, is_weight=True) for _ in range(2)]
        a.scale[1], a.scale[2, 1] = 0, torch.nan
        wide = dg.gemm(a, bs, activation="swiglu")
        assert_quantized(dg.gemm(a, bs, activation="swiglu", **FP8), wide)


@pytest.mark.usefixtures("route")
def test_wide_operands_and_the_rest_of_the_epilogue(numbers):
    a, b, bias = numbers(3, 50, K), numbers(328, K).T, numbers(328)
    keywords = {"bias": bias, "alpha": 0.375, "activation": "relu"}
    result = dg.gemm(a, b, **keywords, out_dtype=E5M2, out_scaling="1x128")
    assert_quantized(result, dg.gemm(a, b, **keywords), E5M2)
    assert result.scale.view(150, -1).stride() == (1, 150)


@pytest.mark.usefixtures("route")
def test_groups_of_rows_keep_to_their_own(numbers):
    a, offs = quantized(numbers, M), torch.tensor([37, 37, 140], device=numbers.device).int()
    stacks = (encode(numbers, "block", 328, K, is_weight=True, batches=(3,)) for _ in range(2))
    bs, keywords = [dg.Quantized(*b[:2]) for b in stacks], {"offs": offs, "activation": "swiglu"}
    assert_quantized(dg.grouped_gemm(a, bs, **keywords, **FP8), dg.grouped_gemm(a, bs, **keywords))


def test_every_other_kind_of_call():
    numbers = Numbers(torch.device("cpu"))
    a, b, stack = numbers(M, K), numbers(K, 200), numbers(2, K, 200)
    offs = torch.tensor([50, M], dtype=torch.int32)
    for call in (
        lambda **keywords: dg.gemm(a[:0], b, **keywords),
        lambda **keywords: dg.gemm(a, b[:, :0], **keywords),
        lambda **keywords: dg.gemm(a[:, :0], b[:0], **keywords),
        lambda **keywords: dg.gemm(a.float(), b.float(), alpha=1.001, **keywords),
        lambda **keywords: dg.gemm(a[0], b, **keywords),
        lambda **keywords: dg.gemm(a, stack, **keywords),
        lambda **keywords: dg.gemm(a, [b], **keywords)[0],
        lambda **keywords: dg.gemm(a, [b, -b], **keywords)[1],
        lambda **keywords: dg.grouped_gemm(a, stack, offs=offs, **keywords),
    ):
        assert_quantized(call(**FP8), call())
    keywords = {"activation": "swiglu", "return_preactivations": True}
    (result, *kept), (wide, *expected) = (dg.gemm(a, [b, -b], **keywords, **x) for x in (FP8, {}))
    assert_quantized(result, wide)
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


def test_it_compiles_and_feeds_the_next_gemm():
    numbers = Numbers(torch.device("cpu"))
    a, b, down = numbers(2, 75, 64), numbers(64, K), quantized(numbers, 40, is_weight=True)

    def chain(a):
        hidden = dg.gemm(a, b, **FP8)
        return dg.gemm(hidden, down), hidden.scale.stride()

    result, strides = torch.compile(chain, fullgraph=True, backend="aot_eager")(a)
    assert strides == chain(a)[1]
    assert torch.equal(result, dg.gemm(dg.quantize(dg.gemm(a, b), "1x128"), down))


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [
        (TypeError, "needs out_scaling='1x128'", {"out_scaling": None}),
        (TypeError, "out_scaling needs an out_dtype of float8", {"out_dtype": torch.half}),
        (ValueError, "out_scaling must be '1x128', not 'row'", {"out_scaling": "row"}),
        (ValueError, "takes no out", {"out": torch.empty(8, 8, dtype=E4M3)}),
        (ValueError, "takes no amax", {"amax": torch.empty(())}),
        (ValueError, "needs matrices", {"b": torch.ones(8)}),
        (ValueError, "bias requires grad", {"bias": torch.ones(8, requires_grad=True)}),
    ],
)
def test_bad_arguments_are_named(kind, text, mistake):
    with pytest.raises(kind, match=text):
        dg.gemm(**{"a": torch.ones(8, 8), "b": torch.ones(8, 8)} | FP8 | mistake)
