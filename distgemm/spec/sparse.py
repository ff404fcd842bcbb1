"""2:4 sparse weights, compressed into the blocks that the Hopper kernel loads.

A block covers 64 rows and 64 K of the weight, in 2304 words of 16 bits:

    2048 values      64 rows of 32, whose groups of 8 are swizzled as wgmma expects
    256 positions    for each thread of a warpgroup, 16 K of its two rows; a nibble for each 4 K

A nibble holds the two kept positions, the lower one in its low bits.
"""

import dataclasses

import torch
import torch.nn.functional as F

from .encoding import SPARSE_BLOCK, blocks_in

_VALUE_WORDS = SPARSE_BLOCK * SPARSE_BLOCK // 2
BLOCK_WORDS = _VALUE_WORDS + _VALUE_WORDS // 8
_ELEMENTS_AT_ONCE = 1 << 24  # bounds the temporary memory


@dataclasses.dataclass(frozen=True, eq=False)
class SparseWeight:
    """What `sparsify` returns. It stands for `weight.T`, so its `shape` is `(K, N)`."""

    blocks: torch.Tensor
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        if self.blocks.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"blocks have dtype {self.blocks.dtype}, so they have been cast")
        depth, width = self.shape
        needed = (*(max(1, blocks_in(n, SPARSE_BLOCK)) for n in (width, depth)), BLOCK_WORDS)
        if tuple(self.blocks.shape) != needed or not self.blocks.is_contiguous():
            raise ValueError(
                f"a sparse b of shape {tuple(self.shape)} has contiguous blocks of shape {needed}, "
                f"not {tuple(self.blocks.shape)}"
            )

    def __repr__(self) -> str:
        return f"SparseWeight(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @property
    def dtype(self) -> torch.dtype:
        return self.blocks.dtype

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def to(self, device: torch.device | str | int) -> "SparseWeight":
        """On another device. It cannot change dtype, because `blocks` also hold positions."""
        return SparseWeight(self.blocks.to(device=torch.device(device)), self.shape)

    def to_dense(self) -> torch.Tensor:
        """The `weight.T` that it stands for."""
        return expand(self.blocks, *self.shape)


def sparsify(weight: torch.Tensor, *, prune: bool = False) -> SparseWeight:
    """Compresses an `[N, K]` weight with at most two non-zeros in each four along K.

    The result goes wherever `weight.T` goes. Any other weight is refused, unless `prune` allows
    keeping the two of each four that are largest in magnitude.
    """
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    if weight.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"weight has dtype {weight.dtype}; use bfloat16 or float16")
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, but has shape {tuple(weight.shape)}")
    width, depth = weight.shape
    rows, columns = (max(1, blocks_in(n, SPARSE_BLOCK)) * SPARSE_BLOCK for n in weight.shape)
    step = blocks_in(blocks_in(_ELEMENTS_AT_ONCE, columns), SPARSE_BLOCK) * SPARSE_BLOCK
    parts = []
    for top in range(0, rows, step):
        part = weight.detach()[top : top + step]
        padding = (0, columns - depth, 0, min(step, rows - top) - len(part))
        fours = torch.unflatten(F.pad(part, padding), 1, (-1, 4))
        if not prune:
            _check_pattern(fours, top, depth)
        parts.append(_compress(fours))
    return SparseWeight(torch.cat(parts).view(weight.dtype), (depth, width))


def _check_pattern(fours: torch.Tensor, top: int, depth: int) -> None:
    counts = (fours != 0).sum(-1)
    if (crowded := counts > 2).any():
        row, four = divmod(int(crowded.flatten().byte().argmax()), counts.shape[1])
        raise ValueError(
            f"weight is not 2:4 sparse: weight[{top + row}, {4 * four}:{min(depth, 4 * four + 4)}] "
            f"has {int(counts[row, four])} non-zeros; prune=True keeps the two largest of each four"
        )


def _swizzled(values: torch.Tensor) -> torch.Tensor:
    """Of `[..., 64, 4, 8]`. It is its own inverse."""
    rows = torch.arange(SPARSE_BLOCK, device=values.device)[:, None]
    return values[..., rows, torch.arange(4, device=values.device) ^ (rows // 2 % 4), :]


def _compress(fours: torch.Tensor) -> torch.Tensor:
    """The blocks as integers, which autocast leaves alone."""
    # Magnitudes order as their bits do, with NaN on top. Of equals, the earlier is kept.
    place = torch.arange(4, device=fours.device, dtype=torch.int32)
    merit = (fours.view(torch.int16) & 0x7FFF).int() * 4 + (3 - place)
    beaten = sum((merit[..., [other]] > merit).byte() for other in range(4))
    kept = torch.as_tensor(beaten) < 2
    positions = torch.stack([place.where(kept, 3).amin(-1), place.where(kept, 0).amax(-1)], -1)
    rows, columns = len(fours) // SPARSE_BLOCK, fours.shape[1] * 4 // SPARSE_BLOCK
    values = fours.view(torch.int16).gather(-1, positions.long())
    values = _swizzled(values.view(rows, SPARSE_BLOCK, columns, 4, 8).transpose(1, 2))
    shifts = torch.arange(0, 16, 2, device=fours.device, dtype=torch.int32)
    # By block row, warp, half of its rows, row, block column and sixteen of K.
    words = (positions.view(rows, 4, 2, 8, columns, 4, 8) << shifts).sum(-1).to(torch.int16)
    by_thread = words.permute(0, 4, 1, 3, 5, 2)
    return torch.cat([values.flatten(2), by_thread.flatten(2)], 2)


def expand(blocks: torch.Tensor, depth: int, width: int) -> torch.Tensor:
    """The dense `[depth, width]` matrix of these blocks."""
    rows, columns, _ = blocks.shape
    bits = blocks.view(torch.int16)
    values = bits[..., :_VALUE_WORDS].view(rows, columns, SPARSE_BLOCK, 4, 8)
    values = _swizzled(values).transpose(1, 2)
    words = bits[..., _VALUE_WORDS:].view(rows, columns, 4, 8, 4, 2).permute(0, 2, 5, 3, 1, 4)
    shifts = torch.arange(0, 16, 2, device=blocks.device, dtype=torch.int16)
    pairs = (rows * SPARSE_BLOCK, columns * SPARSE_BLOCK // 4, 2)
    positions = (words[..., None] >> shifts & 3).reshape(pairs).long()
    fours = bits.new_zeros((*pairs[:2], 4)).scatter_(2, positions, values.reshape(pairs))
    return fours.flatten(1).view(blocks.dtype)[:width, :depth].mT
