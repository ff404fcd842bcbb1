"""The order of additions that `invariant=True` fixes. kernels/leaves.cuh has it for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .frame import Frame

LEAVES = 8
EXPERTS_VARY = "the sum over a token's experts has an order that depends on the ranks"


class Leaves(NamedTuple):
    """A product's part of the tree that adds the global K."""

    number: int
    depth: int  # of each, but the last of all may be short or empty
    rounded: bool  # to bf16, which is how eight ranks would send them

    def round(self, values: torch.Tensor) -> torch.Tensor:
        return values.bfloat16().float() if self.rounded else values

    def are_whole_blocks(self, depth: int, block: int) -> bool:
        return self.number == 1 or (
            depth == self.number * self.depth > 0 and self.depth % block == 0
        )

    def padded(self, frame: Frame, rows: torch.Tensor, block: int) -> torch.Tensor:
        """A copy of `[..., K]` with zeros that fill each leaf up to whole blocks."""
        room, whole = max(1, -(-self.depth // block)) * block, rows.shape[-1] // max(1, self.depth)
        leaves = frame.full((*rows.shape[:-1], self.number, room), 0, rows.dtype)
        first, rest = rows.tensor_split([whole * self.depth], -1)
        if whole:
            frame.copy(leaves[..., :whole, : self.depth], torch.unflatten(first, -1, (whole, -1)))
        if rest.shape[-1]:
            frame.copy(leaves[..., whole, : rest.shape[-1]], rest)
        return leaves.flatten(-2)


def leaf_depth(global_depth: int) -> int:
    return -(-global_depth // LEAVES)


def depths_of_ranks(global_depth: int, ranks: int) -> list[int]:
    """How they must share it, to have whole leaves."""
    share = LEAVES // ranks * leaf_depth(global_depth)
    return [max(0, min(share, global_depth - rank * share)) for rank in range(ranks)]


def add_pairwise(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """Pairwise within each four, and the fours in order. Up to eight, that is the tree."""
    if len(terms) == 1:
        return terms[0]
    cut = (len(terms) - 1) // 4 * 4 or (len(terms) + 1) // 2
    return add_pairwise(terms[:cut]) + add_pairwise(terms[cut:])


def add_columns(matrix: torch.Tensor) -> torch.Tensor:
    """Each row's sum, by an order that depends only on its length."""
    while (half := matrix.shape[-1] // 2) > 0:
        halves = matrix[..., :half] + matrix[..., half : 2 * half]
        matrix = torch.cat([halves, matrix[..., -1:]], -1) if matrix.shape[-1] % 2 else halves
    return matrix.sum(-1, keepdim=True)


def add_to_size(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """As `sum_to_size`, by an order that depends only on the number of terms."""
    for dim, extent in enumerate([1] * (tensor.dim() - len(shape)) + [*shape]):
        if extent != tensor.shape[dim]:
            tensor = add_columns(tensor.float().movedim(dim, -1)).movedim(-1, dim).to(tensor.dtype)
    return tensor.reshape(shape)


def widened(values: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch gives a tensor's last elements other code, and so other last bits.

    In float64 those bits are far below any result's.
    """
    return values.double() if values.is_cpu else values.float()
