"""Checks the scales of FP8 operands, and expands them as an `Encoding` has them."""

from collections.abc import Sequence

import torch

from ..spec.encoding import SCALE_BLOCK, Encoding, blocks_in
from ..spec.frame import Allocation, Frame


def encode_scales(
    frame: Frame,
    a: torch.Tensor,
    bs: Sequence[torch.Tensor],
    a_scale: torch.Tensor,
    b_scales: Sequence[tuple[str, torch.Tensor]],
    *,
    may_scale_columns: bool = False,
) -> Encoding:
    """`b_scales` come with their names. `a_scale` keeps the leading dimensions of `a`.

    Only with `may_scale_columns` can each column of `b` have its own scales in blocks along K.
    """
    for name, scale in [("a_scale", a_scale), *b_scales]:
        if scale.dtype != torch.float32:
            raise TypeError(f"{name} has dtype {scale.dtype}, but scales are float32")
    a_scale = _of_a(frame, a_scale, a)
    shaped = [_of_b(frame, name, scale, b) for (name, scale), b in zip(b_scales, bs, strict=True)]
    blocked = a_scale.shape[-1] > 1 or any(scale.shape[-2] > 1 for scale in shaped)
    scales_columns, expanded = False, []
    for (name, _), scale, b in zip(b_scales, shaped, bs, strict=True):
        if blocked and scale.shape[-1] > max(1, blocks_in(b.shape[-1])):
            scales_columns = True
            if not may_scale_columns:
                raise ValueError(
                    f"{name} has a scale for each column, which goes with scales in blocks along K "
                    "only in gemm; give one for the tensor, or one for each 128x128 block"
                )
    for scale, b in zip(shaped, bs, strict=True):
        *batches, depth, width = b.shape
        if blocked and not scales_columns:
            width = blocks_in(width)
        elif scale.shape[-1] not in (1, width):  # a block's scale is that of each of its columns
            scale = frame.repeated(scale, SCALE_BLOCK, -1)[..., :width]
        expanded.append(scale.expand(*batches, blocks_in(depth) if blocked else 1, width))
    a_scale = a_scale.expand(*a.shape[:-1], blocks_in(a.shape[-1]) if blocked else 1)
    return Encoding(a_scale, tuple(expanded), blocked, scales_columns=scales_columns)


def empty_scale(values: torch.Tensor) -> torch.Tensor:
    """For 1x128 blocks of a result, laid out as `quantize` does."""
    *leading, width = values.shape
    return values.new_empty((blocks_in(width), *leading), dtype=torch.float32).movedim(0, -1)


def allocate_scale(frame: Frame, values: torch.Tensor) -> torch.Tensor:
    like = empty_scale(values)
    return frame.empty_strided(Allocation(like.shape, like.stride(), like.dtype))


def _of_a(frame: Frame, scale: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    rows, blocks = tuple(a.shape[:-1]), blocks_in(a.shape[-1])
    if scale.numel() == 1:
        return scale.view([1] * a.dim())
    if scale.shape == rows:
        return scale[..., None]
    if scale.shape not in ((*rows, 1), (*rows, blocks)):
        raise ValueError(
            f"a_scale has shape {tuple(scale.shape)}, but must have one element, or shape "
            f"{(*rows, 1)} for rows, or {(*rows, blocks)} for 1x{SCALE_BLOCK} blocks"
        )
    return scale if scale.shape[-1] else frame.full((*rows, 1), 1, scale.dtype)  # K is 0


def _of_b(frame: Frame, name: str, scale: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    *batches, depth, width = b.shape
    columns, blocks = (*batches, 1, width), (*batches, blocks_in(depth), blocks_in(width))
    if scale.numel() == 1:
        return scale.view([1] * b.dim())
    if scale.shape == (*batches, width):
        return scale[..., None, :]
    lines = (*batches, blocks_in(depth), width)
    if scale.shape not in (columns, lines, blocks, (*batches, 1, 1)):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}, but must have one element, or shape {columns} "
            f"for columns, {lines} for {SCALE_BLOCK}x1 blocks, or {blocks} for "
            f"{SCALE_BLOCK}x{SCALE_BLOCK} blocks; for a Linear, pass scale.T"
        )
    return scale if scale.shape[-2] else frame.full((*batches, 1, 1), 1, scale.dtype)  # K is 0
