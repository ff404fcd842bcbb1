"""`all_gather`, which multiplies nothing and so takes any dtype."""

import math
from collections.abc import Callable, Sequence

import torch

from ..gemms.hopper.config import Variant
from ..runtime.call import Agreed
from ..runtime.task import Task
from ..schedules.program import PITCH_MULTIPLE, Problem
from ..spec.epilogue import IDENTITY
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.signature import Messages
from ..spec.spec import Spec, check_dim, check_sizes
from .gather import agreed_sizes, shard_shape
from .operands import Operands, compare

# Every transport carries this type, and copies it bit for bit, so other types travel as it.
_WORD = torch.bfloat16


class AllGather(Operands):
    any_dtype = ("x",)

    def check(self) -> None:
        dim = check_dim(self.spec.dim, self.a.dim(), "x")
        sizes = check_sizes(self.spec.sizes, self.site.ranks)
        self.sign("gather", dim=dim, shard_shape=shard_shape(self.a.shape, dim), sizes=sizes)

    def resolve(self, messages: Messages) -> Agreed:
        shared, ranks = compare(messages)
        dim, shape = shared.dim, self.a.shape
        sizes = agreed_sizes("all_gather", shared, [rank.a_shape[dim] for rank in ranks])
        outer = math.prod(shape[:dim])
        inner = math.prod(shape[dim + 1 :]) * max(1, self.a.itemsize // _WORD.itemsize)
        if outer == 1 and inner >= PITCH_MULTIPLE:
            problem = Problem("gather", sizes, inner)
        else:
            problem = Problem("gather", tuple(size * inner for size in sizes), outer, axis=1)
        shapes = [[(*shape[:dim], sum(sizes), *shape[dim + 1 :])]] * len(ranks)
        return Agreed(Task(problem, (), Variant()), min(r.sms for r in ranks), shapes, sizes)

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        assert agreed is not None
        problem, x = agreed.task.problem, self.a
        result = whole = frame.empty(agreed.shapes[0][0], x.dtype)
        if x.itemsize == 1:  # a word for each byte, because a shard may have an odd number
            frame.copy(wide := frame.empty(x.shape, torch.int16), x.view(torch.uint8))
            x, whole = wide, frame.empty(result.shape, torch.int16)

        def words(tensor: torch.Tensor, rank: int | None) -> torch.Tensor:
            box = problem.whole if rank is None else problem.block(rank)
            if not box.area:
                return frame.empty((box.rows, box.columns), _WORD)
            flat = frame.contiguous(tensor).as_strided((tensor.numel(),), (1,))
            return flat.view(_WORD).view(box.rows, box.columns)

        shard = words(x, self.site.rank)
        execute(Matrices(shard, [], [words(whole, None)], IDENTITY, shard))
        if whole is not result:
            frame.copy(result.view(torch.uint8), whole)
        return [result]

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        assert spec.sizes is not None
        shape = list(tensors[0].shape)
        shape[spec.dim] = sum(spec.sizes)
        return [tensors[0].new_empty(shape)]
