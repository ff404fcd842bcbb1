"""Invariant products from a library whose order of additions is unknown: sums that are exact."""

import torch

from ..spec.leaves import Leaves, add_pairwise


def multiply(a: torch.Tensor, b: torch.Tensor, leaves: Leaves) -> torch.Tensor:
    """In fp32."""
    parts = [slice(i * leaves.depth, (i + 1) * leaves.depth) for i in range(leaves.number)]
    return add_pairwise([leaves.round(_leaf(a[..., part], b[..., part, :])) for part in parts])


def _leaf(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = a.double(), b.double()
    plain = a @ b  # right in any order about infinities and NaN
    if a.shape[-1] == 0:
        return plain.float()
    bits = (53 - a.shape[-1].bit_length()) // 2
    (a_high, a_low), (b_high, b_low) = _slices(a, -1, bits), _slices(b, -2, bits)
    exact = a_high @ b_high + (a_high @ b_low + a_low @ b_high + a_low @ b_low)
    return torch.where(plain.isfinite(), exact + 0.0, plain).float()  # -0 would depend on order


def _slices(matrix: torch.Tensor, dim: int, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two multiples of a power of two for each line, with so few bits that float64 adds their
    products without rounding.
    """
    largest = matrix.abs().amax(dim, keepdim=True).clamp(min=2.0**-200)
    unit = largest / torch.frexp(largest).mantissa * 2.0**-bits
    high = (matrix / unit).round() * unit
    unit = unit * 2.0**-bits
    return high, ((matrix - high) / unit).round() * unit
