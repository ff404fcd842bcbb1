"""The arguments that all four custom ops take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_PLAIN = (
    "Tensor a, Tensor[] bs, Tensor[] biases, Tensor? c, float alpha, float? beta, "
    "str? activation, ScalarType? out_dtype, bool return_preactivations, int? group, int dim, "
    "SymInt[]? sizes, str schedule, ScalarType? reduce_dtype, str gather, bool return_gathered, "
    "bool column_major"
)
_ENCODING = "Tensor? a_scale, Tensor[]? b_scales, SymInt[]? sparse_shapes, bool return_amax"
# Two ops for each operation: torch's host time grows with the square of the number of arguments.
PLAIN_SCHEMA, ENCODED_SCHEMA = f"({_PLAIN}) -> Tensor[]", f"({_PLAIN}, {_ENCODING}) -> Tensor[]"
PLAIN_FIELDS = _PLAIN.count(",") + 1


class Call(NamedTuple):
    """Mostly as in the public functions. An op returns its results, what it gathered, and amax.

    `biases` is empty or has a tensor for each `b`. `group` is a handle; in a local `gemm` it says
    that all those ranks hold the same `a`, whose gradient is then their sum. `column_major` lays
    out a gather's matrix result like the transpose of a weight. With `sparse_shapes`, which
    has K and N for each in turn, `bs` are the blocks of sparse weights.
    """

    a: torch.Tensor
    bs: Sequence[torch.Tensor]
    biases: Sequence[torch.Tensor] = ()
    c: torch.Tensor | None = None
    alpha: float = 1.0
    beta: float | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    return_preactivations: bool = False
    group: int | None = None
    dim: int = 0
    sizes: Sequence[int] | None = None
    schedule: str = "auto"
    reduce_dtype: torch.dtype | None = None
    gather: str = "a"
    return_gathered: bool = False
    column_major: bool = False
    a_scale: torch.Tensor | None = None
    b_scales: Sequence[torch.Tensor] | None = None
    sparse_shapes: Sequence[int] | None = None
    return_amax: bool = False


def widths_of(call: Call) -> Sequence[int]:
    """The columns of each `b`."""
    return call.sparse_shapes[1::2] if call.sparse_shapes else [b.shape[-1] for b in call.bs]


def count_gathered(call: Call) -> int:
    """How many tensors the op returns for what it gathered. FP8 comes with its scale."""
    return (1 if call.a_scale is None else 2) if call.return_gathered else 0
