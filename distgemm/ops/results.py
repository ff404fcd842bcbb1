"""Presents a call's tensors as matrices, and its results back to the caller."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..spec.dtypes import is_fp8
from ..spec.epilogue import Epilogue
from ..spec.frame import Frame
from ..spec.leaves import Leaves
from ..spec.spec import Shape
from .operands import Operands
from .scales import allocate_scale


class Folding(NamedTuple):
    """Folds the leading dimensions into rows, `outermost` first; or if `batched`, into batches."""

    outermost: int = 0
    batched: bool = False

    def _target(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Shape]:
        kept = 2 if self.batched else 1
        moved = tensor.movedim(self.outermost, 0) if self.outermost else tensor
        return moved, (math.prod(moved.shape[:-kept]), *moved.shape[-kept:])

    def view(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.dim() == 2 and not (self.batched or self.outermost):
            return tensor
        moved, shape = self._target(tensor)
        try:
            return moved.view(shape)
        except RuntimeError:
            return None

    def fold(self, frame: Frame, tensor: torch.Tensor) -> torch.Tensor:
        """A view where the strides allow one, and otherwise a copy."""
        if (matrix := self.view(tensor)) is not None:
            return matrix
        moved, shape = self._target(tensor)
        return frame.copy_of(moved).view(shape)

    def stand_in(self, frame: Frame, tensor: torch.Tensor) -> torch.Tensor:
        return frame.empty(self._target(tensor)[1], tensor.dtype)

    def unfold_into(self, frame: Frame, tensor: torch.Tensor, matrix: torch.Tensor) -> None:
        moved, _ = self._target(tensor)
        frame.copy(moved, matrix.view(moved.shape))


class Results:
    """`matrices` are what an executor writes. `publish` completes the tensors they stand for."""

    def __init__(
        self,
        frame: Frame,
        call: Operands,
        shapes: Sequence[Shape],
        folding: Folding,
        aliased: Sequence[bool],
        leaves: Leaves | None,
    ) -> None:
        self._frame, self._call, self._folding, spec = frame, call, folding, call.spec
        self._stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
        if spec.column_major:
            rows, columns = shapes[0]
            self.tensors = [frame.empty_column_major(rows, columns, call.out_dtype)]
        else:
            self.tensors = call.outs or [frame.empty(shape, call.out_dtype) for shape in shapes]
        detours = aliased if call.outs else [False] * len(shapes)
        self.matrices = [
            self.matrix_for(*pair) for pair in zip(self.tensors, detours, strict=False)
        ]
        encoding = call.encoding
        if encoding.a_scale is not None:
            encoding = encoding._replace(a_scale=folding.fold(frame, encoding.a_scale))
        out_scale = None
        if is_fp8(call.out_dtype):
            scale = allocate_scale(frame, self.tensors[0])
            self.tensors, out_scale = [*self.tensors, scale], self.matrix_for(scale)
        self._amax = amax = call.amax
        if spec.return_amax or (amax is not None and aliased[-1]):
            self._amax = amax = frame.empty((), torch.float32)
        if amax is not None:
            frame.call(torch.Tensor.zero_, amax)
            amax = amax.view(1, 1)
        c = None if call.c is None else folding.fold(frame, call.c)
        beta = 1.0 if spec.beta is None else spec.beta
        self.epilogue = Epilogue(
            spec.alpha, beta, c, call.biases, spec.activation, amax, encoding, leaves, out_scale
        )

    def matrix_for(self, tensor: torch.Tensor, must_stand_in: bool = False) -> torch.Tensor:
        matrix = None if must_stand_in else self._folding.view(tensor)
        if matrix is None:
            matrix = self._folding.stand_in(self._frame, tensor)
            self._stand_ins.append((tensor, matrix))
        return matrix

    def publish(self, *others: torch.Tensor) -> list[torch.Tensor]:
        """All that the call returns. `others` come after the results."""
        frame, call, amax = self._frame, self._call, self._amax
        for tensor, matrix in self._stand_ins:
            self._folding.unfold_into(frame, tensor, matrix)
        if call.amax is not None and amax is not None and amax is not call.amax:
            frame.copy(call.amax, amax)
        if call.outs:  # autograd must know that they changed
            frame.call(torch.autograd.graph.increment_version, call.outs)
        returned = [amax] if call.spec.return_amax and amax is not None else []
        return [*self.tensors, *others, *returned]
