"""Packs tokens with their routing, and sorts them by expert, without the host reading a value."""

from collections.abc import Sequence

import torch

from ..schedules.program import PITCH_MULTIPLE


def padded(width: int) -> int:
    """Rows as wide as their buffer's pitch travel as one run of bytes."""
    return -(-width // PITCH_MULTIPLE) * PITCH_MULTIPLE


class Tokens:
    """A matrix with a row for each token: int32 experts, fp32 weights, and then its vectors."""

    def __init__(self, rows: torch.Tensor, top_k: int, hidden: int) -> None:
        self.rows, self._hidden, self._lead = rows, hidden, _lead(top_k, rows.dtype)
        self.indices = rows.view(torch.int32)[:, :top_k]
        self.weights = rows.view(torch.float32)[:, top_k : 2 * top_k]

    def vector(self, index: int) -> torch.Tensor:
        return self.rows.narrow(1, self._lead + index * padded(self._hidden), self._hidden)


def _lead(top_k: int, dtype: torch.dtype) -> int:
    return padded(8 * top_k // dtype.itemsize)


def packed_width(top_k: int, hidden: int, vectors: int, dtype: torch.dtype) -> int:
    return _lead(top_k, dtype) + vectors * padded(hidden)


def pack(
    vectors: Sequence[torch.Tensor], indices: torch.Tensor, weights: torch.Tensor, experts: int
) -> torch.Tensor:
    """An index out of range becomes the nearest expert with a weight of NaN."""
    first, top_k = vectors[0], indices.shape[1]
    count, hidden = first.shape
    rows = first.new_empty((count, packed_width(top_k, hidden, len(vectors), first.dtype)))
    tokens, nearest = Tokens(rows, top_k, hidden), indices.clamp(0, experts - 1)
    tokens.indices.copy_(nearest)
    tokens.weights.copy_(weights).masked_fill_(nearest != indices, torch.nan)
    for index, vector in enumerate(vectors):
        tokens.vector(index).copy_(vector)
    return rows


class Routes:
    """Each token goes to `top_k` experts. These routes are sorted by expert, and then by token."""

    def __init__(self, indices: torch.Tensor, experts: int) -> None:
        self._shape = indices.shape
        keys, self._order = indices.flatten().sort(stable=True)
        every = torch.arange(experts, dtype=keys.dtype, device=keys.device)
        self.ends = torch.searchsorted(keys, every, right=True, out_int32=True)
        self._tokens = self._order // self._shape[1]
        places = torch.arange(len(keys), device=keys.device)
        self._places = torch.empty_like(places).scatter_(0, self._order, places)

    def spread(self, vectors: torch.Tensor) -> torch.Tensor:
        """From a row for each token to one for each route."""
        return vectors.index_select(0, self._tokens)

    def sort(self, values: torch.Tensor) -> torch.Tensor:
        """From `[tokens, top_k, width]` to a row for each route."""
        return values.flatten(0, 1).index_select(0, self._order)

    def unsort(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The inverse of `sort`. Summing its result needs no atomics, as `index_add` would."""
        target = None if out is None else out.flatten(0, 1)
        found = torch.index_select(rows, 0, self._places, out=target)
        return found.view(*self._shape, rows.shape[1])
