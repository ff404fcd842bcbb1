"""An FP8 operand, together with its scales."""

from typing import Any, NamedTuple

import torch


class Quantized(NamedTuple):
    """FP8 `values` and their fp32 `scale`. The operations take one as `a`, and as each `b`."""

    values: torch.Tensor
    scale: torch.Tensor

    @property
    def mT(self) -> "Quantized":  # noqa: N802
        """A weight `[..., N, K]` as a `b`."""
        return Quantized(self.values.mT, self.scale.mT)


def unpack(a: Any, b: Any, keywords: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The operands' values, and `keywords` with their scales."""
    is_list = isinstance(b, list | tuple) and not isinstance(b, Quantized)
    if not all(isinstance(operand, Quantized) for operand in [a, *(b if is_list else [b])]):
        raise TypeError("if one operand is a Quantized, then a and every b must be")
    if keywords.get("a_scale") is not None or keywords.get("b_scale") is not None:
        raise TypeError("Quantized operands bring their scales, and take no a_scale or b_scale")
    values, scale = ([one.values for one in b], [one.scale for one in b]) if is_list else b
    return a.values, values, {**keywords, "a_scale": a.scale, "b_scale": scale}
