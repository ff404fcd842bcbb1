"""Binds a call as one whole local GEMM and one of NCCL's own collectives."""

import torch

from ..comm.nccl import NcclRound
from ..comm.transport import DATA_OFFSET
from ..schedules import nccl
from ..schedules.program import Builder
from ..spec.dtypes import DTYPES
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.scaled_rows import Shard, copy_shard
from .executors import Binding


class _Slots:
    """The ranks' blocks in the group's memory, each as one contiguous piece."""

    def __init__(self, frame: Frame, round: NcclRound) -> None:
        self._frame, self._round, self._problem = frame, round, round.program.problem
        size, ranks = nccl.slot_elements(self._problem), self._problem.ranks
        memory = round.transport.memory[DATA_OFFSET:].view(round.dtype)
        self._slots = memory[: ranks * size].view(ranks, size)
        self._packs, whole = nccl.needs_packing(self._problem), self._problem.whole
        self.whole = memory[: whole.area].view(whole.rows, whole.columns)
        if self._packs:
            self.whole = frame.empty(self.whole.shape, round.dtype)

    def _block(self, rank: int) -> torch.Tensor:
        box = self._problem.block(rank)
        return self._slots[rank, : box.area].view(box.rows, box.columns)

    def _packed(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each block in its slot, and within the whole, where those differ."""
        problem = self._problem
        return [
            (self._block(rank), self.whole[problem.block(rank).slices(problem.whole)])
            for rank, size in enumerate(problem.sizes)
            if size and self._packs
        ]

    def gather(self, shard: Shard) -> None:
        if (own := self._block(self._round.transport.rank)).numel():
            copy_shard(self._frame, own, shard)
        self._round.all_gather(self._frame, self._slots)
        for slot, part in self._packed():
            self._frame.copy(part, slot)

    def reduce(self) -> torch.Tensor:
        """Adds the ranks' `whole`, and returns this rank's part of the total."""
        for slot, part in self._packed():
            self._frame.copy(slot, part)
        scatters = self._problem.collective == "scatter"
        self._round.reduce(self._frame, self._slots if scatters else self.whole, scatters=scatters)
        return self._block(self._round.transport.rank) if scatters else self.whole


def bind(binding: Binding, matrices: Matrices) -> NcclRound:
    frame, transport, task = binding.frame, binding.transport, binding.task
    # An empty program gives the collective a round's deadline, its checks and its NaNs.
    round = transport.open(Builder(task.problem).programs()[transport.rank], DTYPES[task.sent_type])
    assert isinstance(round, NcclRound)
    round.begin(frame, None)
    slots = _Slots(frame, round)
    if (shard := matrices.sent()) is not None:
        slots.gather(shard)
        if matrices.gathered is not None:
            frame.copy(matrices.gathered, slots.whole)
    if task.problem.collective == "gather":
        binding.multiply(frame, matrices.with_gathered(slots.whole))
    else:
        a, bs, outputs, epilogue, *_ = matrices
        binding.multiply(frame, Matrices(a, bs, [slots.whole], epilogue.of_partials()))
        binding.multiply(frame, Matrices(slots.reduce(), [], outputs, epilogue))
    round.finish(frame, matrices.results())
    matrices.normalise(frame)
    return round
