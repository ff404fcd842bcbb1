"""A layer's weight in FP8, and how an input is multiplied by it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn

from ..autograd.turns import reject
from ..gemms.quantization import quantize
from ..runtime.group import Group

# How the input is scaled, for each scaling of the weight.
INPUT_SCALINGS = {"tensor": "row", "row": "row", "128x128": "1x128"}


class Fp8Weight(nn.Module):
    """Takes the place of a weight's parameter. `b` and `b_scale` are as the operations take."""

    b: torch.Tensor
    b_scale: torch.Tensor

    def __init__(self, weight: torch.Tensor, scaling: str) -> None:
        super().__init__()
        self.scaling = scaling
        values, scale = quantize(weight, scaling)
        self.register_buffer("b", values.T, persistent=False)
        self.register_buffer("b_scale", scale.T, persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows the model to another device, but not to another dtype."""
        device = fn(self.b_scale.new_empty(0)).device
        self.b, self.b_scale = self.b.to(device), self.b_scale.to(device)
        return self

    def extra_repr(self) -> str:
        return f"scaling={self.scaling!r}"


def quantized_operands(
    x: torch.Tensor, weight: Any, peers: Group | None
) -> tuple[torch.Tensor, Any, dict[str, Any]]:
    """`a`, `b` and the keywords, for an `Fp8Weight` or a list. `peers` share any error."""
    is_list = isinstance(weight, list)
    weights = weight if is_list else [weight]
    try:
        a, a_scale = quantize(x, _input_scaling(weights))
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "a layer with FP8 weights has no backward pass, but its input requires grad; "
                "run it under torch.no_grad() or torch.inference_mode()"
            )
    except (TypeError, ValueError) as error:
        reject(None if torch.compiler.is_compiling() else peers, error)
    kind = x.device.type
    keywords = {
        "a_scale": a_scale,
        "b_scale": [entry.b_scale for entry in weights] if is_list else weight.b_scale,
        "out_dtype": torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype,
    }
    return a, [entry.b for entry in weights] if is_list else weight.b, keywords


def _input_scaling(weights: Sequence[Any]) -> str:
    for weight in weights:
        if not isinstance(weight, Fp8Weight) or weight.scaling != weights[0].scaling:
            raise ValueError("weights that share an input must be quantized together")
    return INPUT_SCALINGS[weights[0].scaling]
