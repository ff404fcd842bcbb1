"""The two matrices of a product in a case's form: plain, FP8 with scales, or 2:4 sparse."""

import itertools
from typing import NamedTuple

import torch

from ...gemms.quantization import quantize
from ...spec.dtypes import FP8_DTYPES
from ...spec.encoding import SCALE_BLOCK
from .case import Case

_SCALINGS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("1x128", "128x128")}
_TWO_OF_FOUR = [
    [place in kept for place in range(4)] for kept in itertools.combinations(range(4), 2)
]


class Factors(NamedTuple):
    """A sparse `b` is here with its zeros."""

    a: torch.Tensor
    b: torch.Tensor
    a_scale: torch.Tensor | None = None
    b_scale: torch.Tensor | None = None

    def per_tensor(self) -> "Factors":
        """The same values with one scale each. Unless they had that, it is another product."""
        assert self.a_scale is not None
        assert self.b_scale is not None
        return Factors(self.a, self.b, self.a_scale.mean(), self.b_scale.mean())

    def decoded(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The numbers that they stand for."""
        return _decoded(self.a, self.a_scale).to(dtype), _decoded(self.b, self.b_scale).to(dtype)


def _decoded(values: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return values
    for dim in (-2, -1) if scale.dim() else ():
        if scale.shape[dim] not in (1, values.shape[dim]):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, values.shape[dim])
    return values.float().mul_(scale)


def quantized(case: Case, a: torch.Tensor, b: torch.Tensor) -> Factors:
    if case.scaling is None:
        return Factors(a, b)
    of_a, of_weight = _SCALINGS[case.scaling]
    a, a_scale = quantize(a, of_a, dtype=FP8_DTYPES[case.dtype])
    weight, scale = quantize(b.mT, of_weight, dtype=FP8_DTYPES[case.weight_dtype])
    factors = Factors(a, weight.mT, a_scale, scale.mT)
    return factors.per_tensor() if case.scaling == "tensor" else factors  # without dimensions


def pruned(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Keeps a random two of each four along K, and the variance of a product."""
    (rows, depth), device = weight.shape, weight.device
    patterns = torch.tensor(_TWO_OF_FOUR, device=device)
    chosen = torch.randint(
        len(patterns), (rows, -(-depth // 4)), generator=generator, device=device
    )
    return torch.where(patterns[chosen].flatten(1)[:, :depth], weight * 2**0.5, 0)
