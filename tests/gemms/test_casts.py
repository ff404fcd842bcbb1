"""The casts of a matrix and its transpose, and the weights' casts that are kept."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.gemms import casts
from distgemm.gemms.casts import Format
from distgemm.gemms.quantization import dequantize
from tests.encoded import E4M3, E5M2, assert_quantized
from tests.ops.test_fp8 import of_many_magnitudes
from tests.ops.test_gemm import numbers as numbers

FORMS = [Format("tensor", E5M2), Format("1x128"), Format("128x128")]
WEIGHT_FORMS = [Format("tensor"), Format("128x128")]
BOTH = True, True


def assert_casts(cast, wide, form):
    for result, matrix in zip(cast, (wide, wide.mT), strict=True):
        assert_quantized(result, matrix, form.dtype, form.scaling)


def matrix(numbers, rows, columns, dtype=torch.bfloat16):
    return of_many_magnitudes(rows, columns, device=numbers.device).to(dtype)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*((form, torch.bfloat16) for form in FORMS), (FORMS[1], torch.float32)],
    ids=str,
)
def test_both_sides_are_what_quantize_gives(numbers, form, dtype):
    whole = matrix(numbers, 400, 520, dtype)
    whole[128:256, :128] = 0
    for wide in (whole, whole[:256, :384], whole[1:131, 3:300], whole[:1, :1], whole.T, whole[:0]):
        assert_casts(casts.cast([wide], 0, form, BOTH), wide, form)
    straight, nothing = casts.cast([whole], 0, form, (True, False))
    assert nothing is None
    assert_casts((straight, casts.cast([whole], 0, form, (False, True))[1]), whole, form)


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_infinity_and_nan_spoil_their_own_scales(numbers, form, special):
    wide = matrix(numbers, 200, 300)
    wide[130, 5] = special
    for result, source in zip(casts.cast([wide], 0, form, BOTH), (wide, wide.T), strict=True):
        expected = dg.quantize(source.cpu(), form.scaling, dtype=form.dtype).scale
        assert not expected.isfinite().all()
        torch.testing.assert_close(result.scale.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_joined_matrices_start_at_whole_blocks(numbers, form, dim):
    parts = matrix(numbers, 300, 300).split([130, 0, 128, 42], dim)
    gap = (0, 126) if dim else (0, 0, 0, 126)
    joined = torch.cat([F.pad(parts[0], gap), *parts[1:]], dim)
    cast = casts.cast(parts, dim, form, BOTH)
    assert_casts(cast, joined, form)
    last = casts.split(cast[dim], [130, 0, 128, 42], 0, form.scaling)[-1]
    if form.scaling != "tensor":
        assert_quantized(last, parts[-1].mT if dim else parts[-1], form.dtype, form.scaling)


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_quantized_rows_are_transposed(numbers, form):
    wide = matrix(numbers, 300, 200)
    rows, largest = casts.cast([wide], 0, form, (True, False)).straight, casts.largest_in([wide])
    result = casts.cast([rows], 0, form, (False, True), largest).transposed
    if form.scaling == "tensor":
        assert_quantized(result, wide.T, form.dtype, "tensor")
    else:
        assert_quantized(result, dequantize(rows).T, form.dtype)


def kept(weights, form):
    return [
        casts.cast_weights(weights, form, transposed=side, keeps=True) for side in (False, True)
    ]


@pytest.mark.parametrize("form", WEIGHT_FORMS, ids=str)
def test_weights_are_cast_again_only_if_their_values_change(numbers, form):
    weights = [matrix(numbers, 128, 200), matrix(numbers, 128, 200).flip(0)]
    first, second = (weight.data for weight in weights)  # whose writes no version counts
    for change in (
        lambda: None,
        lambda: second[-1, -1:].neg_(),
        lambda: first.neg_(),
        lambda: first.copy_(first.roll(8, 0)),
        lambda: first.copy_(first.roll(1, 1)),
        lambda: [x.copy_(y) for x, y in zip((first, second), (second.clone(), first.clone()))],  # noqa: B905
        lambda: first.zero_(),
    ):
        change()
        assert_casts(cast := kept(weights, form), torch.cat(weights), form)
        cast[0].values.zero_()  # which another cast would mend
        assert not kept(weights, form)[0].values.float().any()


def test_casts_go_with_their_weight(numbers):
    weight = matrix(numbers, 128, 200)
    with torch.inference_mode():
        storage = weakref.ref(kept([weight], Format("tensor"))[0].values.untyped_storage())
    assert_casts(kept([weight.neg_()], Format("tensor")), weight, Format("tensor", E4M3))
    assert storage() is not None
    del weight
    gc.collect()
    assert storage() is None


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("form", WEIGHT_FORMS, ids=str)
def test_graphs_and_eager_calls_see_each_others_changes(form, warm):
    weight = of_many_magnitudes(200, 300, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    casts.cast_weights([weight], form, transposed=False, keeps=warm)
    with torch.cuda.graph(graph):
        captured = kept([weight], form)
        weight.mul_(-1.25)
    for step in range(4):
        before = weight.clone()
        graph.replay()
        assert_casts(captured, before, form)
        if step % 2:
            assert_casts(kept([weight], form), weight, form)
