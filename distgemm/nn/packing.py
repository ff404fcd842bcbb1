"""Keeps weights that share an input back to back, so that backward joins them without a copy."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ..autograd.joining import lie_back_to_back


class PacksWeights(nn.Module):
    """Packs them again whenever torch has given them new memory. Only speed depends on it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_load_state_dict_post_hook(_pack_loaded)  # type: ignore[no-untyped-call]

    def weights(self) -> list[torch.Tensor]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.pack()
        return self

    def pack(self) -> None:
        weights = self.weights()
        if not all(isinstance(weight, torch.Tensor) for weight in weights):
            return  # FP8 weights have no backward pass
        if len({(weight.dtype, weight.device) for weight in weights}) > 1 or weights[0].is_meta:
            return
        if len(weights) > 1 and not lie_back_to_back(weights):
            packed = torch.cat([weight.detach() for weight in weights])
            for weight, part in zip(
                weights, torch.split(packed, list(map(len, weights))), strict=True
            ):
                weight.data = part


def _pack_loaded(module: PacksWeights, _keys: object) -> None:
    module.pack()
