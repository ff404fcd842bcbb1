"""A call's tensors, as matrices."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from .epilogue import Epilogue
from .scaled_rows import ScaledRows, Shard

Tensors = Sequence[torch.Tensor]


class Work(NamedTuple):
    """`shard` is what a gather sends: `a`, or the transposed `b`. `gathered` keeps all shards."""

    a: torch.Tensor
    bs: Tensors
    outputs: Tensors
    epilogue: Epilogue
    shard: torch.Tensor | None = None
    gathers_b: bool = False
    gathered: torch.Tensor | None = None

    def sent(self) -> Shard | None:
        encoding = self.epilogue.encoding
        if self.shard is None or encoding.a_scale is None:
            return self.shard
        return ScaledRows(self.shard, encoding, self.gathers_b)

    def with_gathered(self, rows: torch.Tensor) -> "Work":
        """With gathered rows, as they were sent, in place of the shard."""
        epilogue = self.epilogue
        if isinstance(shard := self.sent(), ScaledRows):
            rows, encoding = shard.in_place_of_shard(rows)
            epilogue = epilogue._replace(encoding=encoding)
        a, bs = (self.a, [rows.mT]) if self.gathers_b else (rows, self.bs)
        return self._replace(a=a, bs=bs, epilogue=epilogue)

    def of_panels(self, indices: Sequence[int]) -> "Work":
        """With only some of the `b`."""
        return self._replace(
            bs=[self.bs[index] for index in indices],
            outputs=[self.outputs[index] for index in indices],
            epilogue=self.epilogue.of_panels(indices),
        )

    def without_empty_outputs(self) -> "Work":
        kept = [index for index, output in enumerate(self.outputs) if output.numel()]
        if len(kept) == len(self.outputs):
            return self
        # A rank with nothing to multiply still sends its `b`, with its scale.
        return self._replace(outputs=[]) if self.gathers_b else self.of_panels(kept)

    def results(self) -> Tensors:
        """All that the call writes."""
        if self.gathered is None and self.epilogue.amax is None:
            return self.outputs
        return [t for t in (*self.outputs, self.gathered, self.epilogue.amax) if t is not None]


class Multiply(Protocol):
    def __call__(
        self,
        a: torch.Tensor,
        bs: Tensors,
        outputs: Tensors,
        epilogue: Epilogue,
    ) -> "Multiply | None":
        """A local GEMM into outputs that are not empty.

        It may return a quicker form for these layouts, which reads only the tensors' addresses.
        """


def layouts_of(*tensors: torch.Tensor) -> tuple[object, ...]:
    """What a prepared launch depends on."""
    return tuple([(t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors])
