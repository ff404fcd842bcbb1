"""What a product needs besides the elements of `a` and `b`: scales, sparsity and groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

SCALE_BLOCK = 128
SPARSE_BLOCK = 64


def blocks_in(extent: int, block: int = SCALE_BLOCK) -> int:
    return -(-extent // block)


class Indexed(NamedTuple):
    """Stands for `rows[indices]`, which is a grouped GEMM's `operand`, or the transpose of `a`.

    The indices run along the grouped dimension. An FP8 `a` has the scales of `rows`.
    """

    operand: str
    rows: torch.Tensor
    indices: torch.Tensor


class Encoding(NamedTuple):
    """The tuples are empty or have an entry for each `b`.

    Scales are expanded to `[M, 1]` and `[1, N]`, or if `blocked`, to `[M, K / 128]` and
    `[K / 128, N / 128]`, which `scales_columns` makes `[K / 128, N]`. A `compressed` b holds only
    its shape. `offsets` end the groups: of rows if `b` is a batch, and otherwise of K. With
    `likely_rows`, the groups have about so many rows in all, and the rows beyond them need not be
    written. An `indexed` operand holds only its shape too.
    """

    a_scale: torch.Tensor | None = None
    b_scales: tuple[torch.Tensor, ...] = ()
    blocked: bool = False
    compressed: tuple[torch.Tensor, ...] = ()
    offsets: torch.Tensor | None = None
    scales_columns: bool = False
    likely_rows: int = 0
    indexed: Indexed | None = None

    @property
    def column_grain(self) -> int:
        """A part of `b` must start at a multiple of this."""
        if self.blocked and not self.scales_columns:
            return SCALE_BLOCK
        return SPARSE_BLOCK if self.compressed else 1

    def within(self, rows: slice, columns: slice) -> "Encoding":
        if self is PLAIN:
            return self
        grain = self.column_grain
        if columns.start is not None:
            columns = slice(columns.start // grain, blocks_in(columns.stop, grain))
        return self._replace(
            a_scale=None if self.a_scale is None else self.a_scale[rows],
            b_scales=tuple(scale[..., columns] for scale in self.b_scales),
            compressed=tuple(blocks[columns] for blocks in self.compressed),
        )

    def of_panels(self, indices: Sequence[int]) -> "Encoding":
        if self is PLAIN:
            return self
        return self._replace(
            b_scales=tuple(self.b_scales[i] for i in indices if self.b_scales),
            compressed=tuple(self.compressed[i] for i in indices if self.compressed),
        )


PLAIN = Encoding()
