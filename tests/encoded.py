"""FP8 and sparse operands of small integers, with scales that keep every result exact."""

import functools
from typing import NamedTuple

import torch

import distgemm as dg

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMS = ("tensor", "row", "block", "sparse")


class Encoded(NamedTuple):
    """`values` stand for the fp32 matrix `dense`."""

    values: torch.Tensor
    scale: torch.Tensor | None
    dense: torch.Tensor


def encode(numbers, form, rows, depth, *, is_weight=False, dtype=E4M3, batches=()):
    """A weight is `[N, K]`, and comes back transposed, as a `b`."""
    values = numbers(*batches, rows, depth)
    if form == "sparse":
        if not is_weight:
            return Encoded(values, None, values.float())
        weight = dg.sparsify(values, prune=True)
        return Encoded(weight, None, weight.to_dense().float())
    height = {"tensor": max(1, rows), "row": 1, "block": 128 if is_weight else 1}[form]
    width = 128 if form == "block" else max(1, depth)
    counts = (
        1 if form == "tensor" else -(-rows // height),
        -(-depth // 128) if form == "block" else 1,
    )
    scale = 2 ** numbers(*batches, *counts, dtype=torch.float32)
    spread = scale.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :depth]
    parts = values.to(dtype), scale, values.float() * spread
    return Encoded(*(part.mT if is_weight else part for part in parts))


def scales(a, *bs):
    """The keywords for these operands."""
    if a.scale is None:
        return {}
    b_scales = [b.scale for b in bs]
    return {"a_scale": a.scale, "b_scale": b_scales if len(bs) > 1 else b_scales[0]}


def assert_quantized(result, wide, dtype=E4M3, scaling="1x128"):
    """`result` has the bits that torch's division gives on a CPU, where it is exact."""
    values, scale = dg.quantize(wide.cpu(), scaling, dtype=dtype)
    assert isinstance(result, dg.Quantized)
    assert result.values.dtype == dtype
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(result.scale.cpu(), scale)
    same(result.values.float().cpu(), values.float())
