"""Gives a contender other copies of its operands from call to call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...spec.sparse import SparseWeight
from .timing import Contender

_ROTATED_BYTES = 160 << 20  # well beyond any L2
_MOST_COPIES = 16

_Operand = torch.Tensor | SparseWeight | None


def _copy(operand: _Operand) -> _Operand:
    if isinstance(operand, SparseWeight):
        return SparseWeight(operand.blocks.clone(), operand.shape)
    return None if operand is None else operand.clone()


def rotated(*operands: _Operand) -> list[tuple[Any, ...]]:
    """Copies of the operands, enough that no call finds its own in the cache."""
    held = [o.blocks if isinstance(o, SparseWeight) else o for o in operands if o is not None]
    size = max(1, sum(tensor.nbytes for tensor in held))
    copies = min(_MOST_COPIES, math.ceil(_ROTATED_BYTES / size)) if held[0].is_cuda else 1
    return [operands, *(tuple(map(_copy, operands)) for _ in range(1, copies))]


def rotating(form: Callable[..., object], copies: Sequence[Sequence[object]]) -> Contender:
    return lambda index: form(*copies[index % len(copies)])
