"""How a gather sends FP8: each row travels behind its scales, as one row of 16-bit words.

    | scales, fp32 | padding to 128 bytes | K values | padding to 16 bytes |

So schedules and transports move one matrix, whatever its type, and ranks' scales may differ.
"""

from typing import NamedTuple

import torch

from .encoding import SCALE_BLOCK, Encoding, blocks_in
from .frame import Frame

_LINE_BYTES = 128  # TMA loads whole lines fastest


def lead_bytes(depth: int, blocked: bool) -> int:
    return blocks_in(4 * (blocks_in(depth) if blocked else 1), _LINE_BYTES) * _LINE_BYTES


def words_in_row(depth: int, blocked: bool) -> int:
    return lead_bytes(depth, blocked) // 2 + blocks_in(depth, 16) * 8


class ScaledRows(NamedTuple):
    """A shard of `a`, or if `of_b`, of the transposed `b`."""

    values: torch.Tensor
    encoding: Encoding
    of_b: bool

    @property
    def scale(self) -> torch.Tensor:
        scale = self.encoding.b_scales[0] if self.of_b else self.encoding.a_scale
        assert scale is not None
        return scale

    @property
    def rows_per_scale(self) -> int:
        return SCALE_BLOCK if self.of_b and self.encoding.blocked else 1

    @property
    def lead_bytes(self) -> int:
        return lead_bytes(self.values.shape[1], self.encoding.blocked)

    def scale_rows(self) -> torch.Tensor:
        return self.scale.mT if self.of_b else self.scale

    def parts_of(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values and the scales in rows of words that hold shards like this one."""
        depth, lead, rows = self.values.shape[1], self.lead_bytes, words.view(torch.uint8)
        count = blocks_in(depth) if self.encoding.blocked else 1
        values = rows[:, lead : lead + depth].view(self.values.dtype)
        return values, words.view(torch.float32)[:, :count]

    def in_place_of_shard(self, words: torch.Tensor) -> tuple[torch.Tensor, Encoding]:
        values, scales = self.parts_of(words)
        if self.of_b:
            return values, self.encoding._replace(b_scales=(scales[:: self.rows_per_scale].mT,))
        return values, self.encoding._replace(a_scale=scales)


Shard = torch.Tensor | ScaledRows


def copy_shard(frame: Frame, target: torch.Tensor, shard: Shard) -> None:
    if isinstance(shard, torch.Tensor):
        frame.copy(target, shard)
        return
    values, scales = shard.parts_of(target)
    frame.copy(values.view(torch.uint8), shard.values.view(torch.uint8))
    own = shard.scale_rows()
    if shard.rows_per_scale > 1:
        own = frame.repeated(own, shard.rows_per_scale, 0)[: len(scales)]
    frame.copy(scales, own)
