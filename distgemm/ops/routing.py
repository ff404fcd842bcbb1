"""Packs tokens, sorts them by expert and sums their results, without the host reading a value."""

from collections.abc import Sequence
from types import ModuleType

import torch

from ..gemms import gating
from ..schedules.program import PITCH_MULTIPLE
from ..spec.epilogue import activate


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


def nearest_experts(
    indices: torch.Tensor, weights: torch.Tensor, experts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """An index out of range becomes the nearest expert with a weight, and a gradient, of NaN."""
    nearest = indices.clamp(0, experts - 1)
    return nearest, weights.float() * torch.where(nearest == indices, 1.0, torch.nan).float()


def pack(
    vectors: Sequence[torch.Tensor], indices: torch.Tensor, weights: torch.Tensor, experts: int
) -> torch.Tensor:
    first, top_k = vectors[0], indices.shape[1]
    count, hidden = first.shape
    rows = first.new_empty((count, packed_width(top_k, hidden, len(vectors), first.dtype)))
    tokens, (indices, weights) = (
        Tokens(rows, top_k, hidden),
        nearest_experts(indices, weights, experts),
    )
    tokens.indices.copy_(indices)
    tokens.weights.copy_(weights)
    for index, vector in enumerate(vectors):
        tokens.vector(index).copy_(vector)
    return rows


def _kernels(*matrices: torch.Tensor) -> ModuleType | None:
    """They take aligned rows on a GPU, and neither autograd nor a compiler sees them."""
    if not matrices[0].is_cuda or is_recorded():
        return None
    from ..cuda import routes

    return routes if routes.suits(*matrices) else None


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_recorded() -> bool:
    """Whether autograd, a compiler or a dispatch mode has to see each operation."""
    return torch.is_grad_enabled() or _is_traced()


def take(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`rows[places]`, with zeros where a place is -1."""
    found = rows.index_select(0, places.flatten().clamp(min=0))
    return found.view(*places.shape, rows.shape[1]).where(places[..., None] >= 0, 0)


def collect(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """For each token, the weighted sum of the rows at its `places`, in fp32 and with no atomics."""
    if len(places) and (kernels := _kernels(rows)):
        return kernels.collect(rows, places, None if weights is None else weights.contiguous())  # type: ignore[no-any-return]
    terms = take(rows, places).float()
    if weights is not None:
        terms = terms * weights.where(places >= 0, 0)[..., None]
    return terms.sum(1).to(rows.dtype)


def copy_chosen(rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """With zeros for the other rows, which are not read."""
    if (kernels := _kernels(rows)) is None:
        return rows.where(chosen[:, None], 0)
    result = rows.new_zeros(rows.shape)
    kernels.copy_chosen(rows, chosen, result.data_ptr(), rows.shape[1] * rows.itemsize)
    return result


def _sort(indices: torch.Tensor, experts: int) -> Sequence[torch.Tensor]:
    if indices.is_cuda and not _is_traced():
        from ..cuda import sort

        if sort.suits(indices, experts):
            return sort.sort(indices, experts)
    return sort_by_torch(indices, experts)


def sort_by_torch(indices: torch.Tensor, experts: int) -> Sequence[torch.Tensor]:
    """The sorted experts, each row's route, the ends, each route's row and each row's token."""
    is_own = (indices >= 0) & (indices < experts)
    keys, order = indices.where(is_own, experts).int().flatten().sort(stable=True)
    every = torch.arange(experts, dtype=torch.int32, device=keys.device)
    ends = torch.searchsorted(keys, every, right=True, out_int32=True)
    rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    places = torch.empty_like(rows).scatter_(0, order, rows)
    places = places.view(indices.shape).where(is_own, -1).contiguous()
    return keys, order, ends, places, order.int() // indices.shape[1]


class Routes:
    """Each token goes to `top_k` experts. These routes are sorted by expert, and then by token.

    A route to no expert in `range(experts)` is another rank's. It has a row after those of the last
    expert, which holds nothing of use, so that there is room for any routing.
    """

    def __init__(self, indices: torch.Tensor, experts: int) -> None:
        self.experts, self._order, self.ends, self.places, self.tokens = _sort(indices, experts)

    def spread(self, vectors: torch.Tensor) -> torch.Tensor:
        """From a row for each token to one for each route."""
        count, top_k = self.places.shape
        if kernels := _kernels(vectors):
            rows = vectors.new_empty((count * top_k, vectors.shape[1]))
            kernels.spread(vectors, self.places, rows)
            return rows
        if is_recorded():  # the gradient of a permutation adds nothing atomically
            return self.sort(vectors[:, None].expand(-1, top_k, -1))
        return vectors.index_select(0, self.tokens)

    def spread_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """The same for FP8 scales, which the GEMM reads fastest by columns."""
        return scales.T.index_select(1, self.tokens).T

    def sort(self, values: torch.Tensor) -> torch.Tensor:
        """From `[tokens, top_k, ...]` to a row for each route."""
        return values.flatten(0, 1).index_select(0, self._order)

    def unsort(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """The inverse of `sort`, where all routes are this rank's."""
        places = self.places.flatten().clamp(min=0)  # a failed round leaves any indices
        torch.index_select(rows, 0, places, out=out.flatten(0, 1))

    def collect(self, rows: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        return collect(rows, self.places, weights)

    def through_gate(
        self,
        activation: str,
        grad: torch.Tensor,
        preactivations: Sequence[torch.Tensor],
        weights: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`grad`, which this uses up, is that of the features `weight * activation(gate) * up`.

        Returns those features, the gradients of gate and up side by side, and the weights'.
        """
        gate, up = preactivations
        if kernels := _kernels(grad, gate, up):
            return grad, *kernels.backward(
                activation, grad, gate, up, self.places, weights.contiguous()
            )
        features = activate(activation, gate).mul_(up)
        of_weights = self.weigh(grad, features, weights)
        return features, gating.backward(activation, grad, gate, up), of_weights

    def weigh(
        self, grad: torch.Tensor, features: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Returns the weights' gradient, and then multiplies the other two by them in place."""
        of_weights = take((grad.float() * features).sum(1, keepdim=True), self.places)[..., 0]
        weights = self.sort(weights[..., None])
        grad.mul_(weights)
        features.mul_(weights)
        return of_weights
