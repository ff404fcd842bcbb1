"""A call's tensors, as matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .epilogue import Epilogue, Norm
from .frame import Frame
from .scaled_rows import ScaledRows, Shard

Tensors = Sequence[torch.Tensor]


class Matrices(NamedTuple):
    """`shard` is what a gather sends: `a`, or the transposed `b`. `gathered` keeps all shards.

    With no `bs` nothing is multiplied, and `a` takes the product's place.
    """

    a: torch.Tensor
    bs: Tensors
    outputs: Tensors
    epilogue: Epilogue
    shard: torch.Tensor | None = None
    gathers_b: bool = False
    gathered: torch.Tensor | None = None
    norm: Norm | None = None

    def sent(self) -> Shard | None:
        encoding = self.epilogue.encoding
        if self.shard is None or encoding.a_scale is None:
            return self.shard
        return ScaledRows(self.shard, encoding, self.gathers_b)

    def with_gathered(self, rows: torch.Tensor) -> "Matrices":
        """With gathered rows, as they were sent, in place of the shard."""
        epilogue = self.epilogue
        if isinstance(shard := self.sent(), ScaledRows):
            rows, encoding = shard.in_place_of_shard(rows)
            epilogue = epilogue._replace(encoding=encoding)
        a, bs = (self.a, [rows.mT]) if self.gathers_b else (rows, self.bs)
        return self._replace(a=a, bs=bs, epilogue=epilogue)

    def of_panels(self, indices: Sequence[int]) -> "Matrices":
        """With only some of the `b`."""
        return self._replace(
            bs=[self.bs[index] for index in indices],
            outputs=[self.outputs[index] for index in indices],
            epilogue=self.epilogue.of_panels(indices),
        )

    def without_empty_outputs(self) -> "Matrices":
        kept = [index for index, output in enumerate(self.outputs) if output.numel()]
        if len(kept) == len(self.outputs):
            return self
        # A rank with nothing to multiply still sends its `b`, with its scale.
        return self.of_panels(kept) if kept else self._replace(outputs=[])

    def normalise(self, frame: Frame) -> None:
        """Adds the norm as a step of its own, once the result is complete."""
        if self.norm is not None:
            frame.call(type(self.norm).apply, self.norm, self.outputs[0])

    def results(self) -> Tensors:
        """All that the call writes. The scales of an FP8 result stand for it."""
        scale = self.epilogue.out_scale
        every = (*(self.outputs if scale is None else [scale]), self.gathered, self.epilogue.amax)
        return [tensor for tensor in every if tensor is not None]


# Adds the steps of a local GEMM to a frame.
Multiply = Callable[[Frame, Matrices], None]
