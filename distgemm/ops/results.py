"""Presents a call's tensors to the backends as matrices, and their results back to the caller."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..spec.epilogue import Epilogue
from .operands import Operands, Shape


class Folding(NamedTuple):
    """Folds the leading dimensions into rows, `outermost` first; or if `batched`, into batches."""

    outermost: int = 0
    batched: bool = False

    def _target(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Shape]:
        kept = 2 if self.batched else 1
        moved = tensor.movedim(self.outermost, 0) if self.outermost else tensor
        return moved, (math.prod(moved.shape[:-kept]), *moved.shape[-kept:])

    def fold(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view where the strides allow one, and otherwise a copy."""
        if tensor.dim() == 2 and not self.batched:
            return tensor
        moved, shape = self._target(tensor)
        return moved.reshape(shape)

    def view(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.dim() == 2 and not self.batched:
            return tensor
        moved, shape = self._target(tensor)
        try:
            return moved.view(shape)
        except RuntimeError:
            return None

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(self._target(tensor)[1])

    def unfold_into(self, tensor: torch.Tensor, matrix: torch.Tensor) -> None:
        moved, _ = self._target(tensor)
        moved.copy_(matrix.reshape(moved.shape))


def byte_span(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _overlaps_an_input(out: torch.Tensor, operands: Operands, element_wise: bool = True) -> bool:
    """Only `c` may be written in place, and only element for element."""
    c, start, length = operands.c, out.data_ptr(), byte_span(out)
    if (
        element_wise
        and c is not None
        and (c.data_ptr(), c.stride(), c.dtype) == (start, out.stride(), out.dtype)
    ):
        c = None
    given = (operands.a, *operands.bs, *operands.sides, *operands.biases, c)
    inputs = (tensor for tensor in given if tensor is not None)
    return any(-byte_span(tensor) < tensor.data_ptr() - start < length for tensor in inputs)


class Results:
    """`matrices` are what a backend writes. `publish` completes the tensors they stand for."""

    def __init__(self, operands: Operands, shapes: Sequence[Shape], folding: Folding) -> None:
        self._folding, self._outs = folding, operands.outs
        self._stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._amax: tuple[torch.Tensor, torch.Tensor] | None = None  # and its stand-in
        if operands.outs:
            self.tensors = list(operands.outs)
            self.matrices = [
                self.matrix_for(out.detach(), _overlaps_an_input(out, operands))
                for out in self.tensors
            ]
        else:
            self.tensors = [
                operands.a.new_empty(shape, dtype=operands.out_dtype) for shape in shapes
            ]
            self.matrices = [self.matrix_for(tensor) for tensor in self.tensors]
        c = None if operands.c is None else folding.fold(operands.c)
        encoding, amax = operands.encoding, operands.amax
        if encoding.a_scale is not None:
            encoding = encoding._replace(a_scale=folding.fold(encoding.a_scale))
        if amax is not None:
            amax = amax.view(1, 1)
            if _overlaps_an_input(amax, operands, element_wise=False):
                self._amax = amax, torch.empty_like(amax)
                amax = self._amax[1]
            amax.zero_()
        self.epilogue = Epilogue(
            operands.alpha, operands.beta, c, operands.biases, operands.activation, amax, encoding
        )

    def matrix_for(self, tensor: torch.Tensor, must_stand_in: bool = False) -> torch.Tensor:
        matrix = None if must_stand_in else self._folding.view(tensor)
        if matrix is None:
            matrix = self._folding.stand_in(tensor)
            self._stand_ins.append((tensor, matrix))
        return matrix

    def publish(self) -> list[torch.Tensor]:
        for tensor, matrix in self._stand_ins:
            self._folding.unfold_into(tensor, matrix)
        if self._amax:
            self._amax[0].copy_(self._amax[1])
        if self._outs:  # autograd must know that they changed
            torch.autograd.graph.increment_version(self.tensors)
        return self.tensors
