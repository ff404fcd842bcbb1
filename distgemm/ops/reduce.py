"""The reductions, of a product or of a tensor that is already there."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..gemms.hopper.config import default_sent_type
from ..gemms.quantization import QuantizedNorm
from ..runtime.call import Agreed
from ..runtime.task import Task
from ..schedules.program import Collective, Problem, split
from ..spec.dtypes import is_fp8, name_of, result_dtype
from ..spec.epilogue import Norm
from ..spec.frame import Frame
from ..spec.leaves import LEAVES, Leaves, depths_of_ranks
from ..spec.matrices import Matrices
from ..spec.signature import Messages, Shared
from ..spec.spec import Shape, Spec, check_dim, check_sizes, having
from .operands import Operands, Own, agreed_variant, check_given, compare, empty_results, widths_of
from .results import Folding, Results
from .scales import allocate_scale


class _Reduction(Operands):
    _folding = Folding()

    def sign_reduction(self, collective: Collective, part: Shape, **shared: Any) -> None:
        """`part` is the shape of this rank's result."""
        spec, dtype = self.spec, self.a.dtype
        if self.b_is_list:
            raise TypeError(f"b must be one tensor in {spec.operation}, not a list")
        self.check_depth()
        check_given(self.given, [part])
        if spec.reduce_dtype not in (None, usual := result_dtype(dtype), torch.float32):
            raise TypeError(
                f"reduce_dtype must be {usual} or torch.float32, not {spec.reduce_dtype!r}"
            )
        if spec.reduce_dtype is not None:
            sent = name_of(spec.reduce_dtype)
        elif not self.bs and self.c is None:  # its terms are exact, and its total is the result
            sent = name_of(dtype)
        else:
            sent = default_sent_type(name_of(dtype), name_of(self.out_dtype))
        if spec.invariant and self.bs:
            sent = self._sent_type_of_subtrees()
        self.sign(collective, reduce_dtype=sent, shape=self.shape, **shared)

    def _sent_type_of_subtrees(self) -> str:
        """A leaf is rounded to what eight ranks send. Any sum of leaves needs fp32."""
        if LEAVES % (ranks := self.site.ranks):
            raise ValueError(
                f"invariant=True cuts K into {LEAVES} parts, which {ranks} ranks cannot share; "
                "it needs 1, 2, 4 or 8"
            )
        if self.spec.reduce_dtype is not None:
            raise ValueError(
                "invariant=True sets how partial sums travel, and takes no reduce_dtype"
            )
        usual = default_sent_type(name_of(self.a.dtype), name_of(self.out_dtype))
        return usual if ranks == LEAVES else "float32"

    def _agreed_leaves(self, depths: list[int]) -> Leaves | None:
        if not (self.spec.invariant and self.bs):
            return self.leaves_of(0)
        if depths != (needed := depths_of_ranks(sum(depths), len(depths))):
            raise ValueError(
                f"invariant=True cuts K = {sum(depths)} into {LEAVES} parts, so the ranks must "
                f"hold {needed} of it, not {depths}"
            )
        return self.leaves_of(sum(depths), len(depths))

    @property
    def shape(self) -> Shape:
        return (*self.a.shape[:-1], self.widths[0])

    def agreed(
        self, problem: Problem, shared: Shared, ranks: list[Own], shapes: list[list[Shape]]
    ) -> Agreed:
        leaves = self._agreed_leaves(depths := [rank.a_shape[-1] for rank in ranks])
        variant = agreed_variant(shared, ranks, shared.reduce_dtype, leaves)
        task = Task(problem, (max(depths),) if self.bs else (), variant)
        return Agreed(task, min(rank.sms for rank in ranks), shapes, leaves=leaves)

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        assert agreed is not None
        shapes = agreed.shapes[self.site.rank]
        results = Results(frame, self, shapes, self._folding, aliased, agreed.leaves)
        rows = self._folding.fold(frame, self.a)
        matrices, others = Matrices(rows, self.bs, results.matrices, results.epilogue), []
        if (shard := self.single("shard")) is not None:
            others = [frame.empty(self.shape, shard.dtype)]
            matrices = matrices._replace(shard=shard, gathered=others[0])
        if (weight := self.single("rms_norm")) is not None:
            others = [frame.empty(self.shape, self.spec.out_dtype or self.out_dtype)]
            norm = Norm(
                weight, self.spec.eps or 0.0, results.matrix_for(others[0]), self.spec.invariant
            )
            if is_fp8(others[0].dtype):
                others.append(allocate_scale(frame, others[0]))
                norm = QuantizedNorm(*norm._replace(scale=results.matrix_for(others[1])))
            matrices = matrices._replace(norm=norm)
        execute(matrices)
        return results.publish(*others)


class ReduceScatter(_Reduction):
    """With a `shard`, shaped like its rows of the sum, it also gathers all shards meanwhile."""

    def check(self) -> None:
        shape = self.shape
        dim = check_dim(self.spec.dim, len(shape), "the result")
        sizes = check_sizes(self.spec.sizes, self.site.ranks)
        if sizes is not None and sum(sizes) != shape[dim]:
            raise ValueError(
                f"sizes add up to {sum(sizes)}, but the result has {shape[dim]} along dim"
            )
        by_rows = dim < len(shape) - 1
        self._folding = Folding(dim if by_rows else 0)
        own = (sizes or split(shape[dim], self.site.ranks))[self.site.rank]
        part = (*shape[:dim], own, *shape[dim + 1 :])
        self.sign_reduction(
            "scatter", part, dim=dim, sizes=sizes, has_bias=by_rows and bool(self.biases)
        )

    def resolve(self, messages: Messages) -> Agreed:
        shared, ranks = compare(messages)
        shape, dim = shared.shape, shared.dim
        sizes = shared.sizes or split(shape[dim], len(ranks))
        if dim == len(shape) - 1:
            problem = Problem("scatter", sizes, math.prod(shape[:-1]), axis=1)
        else:
            inner, regathers = math.prod(shape[:dim] + shape[dim + 1 : -1]), self.single("shard")
            blocks = tuple(size * inner for size in sizes)
            problem = Problem("scatter", blocks, shape[-1], regathers=regathers is not None)
        shapes = [[(*shape[:dim], size, *shape[dim + 1 :])] for size in sizes]
        return self.agreed(problem, shared, ranks, shapes)

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        whole = [*tensors[0].shape[:-1], widths_of(spec, tensors)[0]]
        part = list(whole)
        part[spec.dim] = (spec.sizes or split(whole[spec.dim], ranks))[rank]
        gathered = [shard.new_empty(whole) for shard in having("shard", spec, tensors)]
        return empty_results(spec, tensors[0], part[:-1], part[-1:]) + gathered


class AllReduce(_Reduction):
    quantizes = True

    def check(self) -> None:
        spec, weight = self.spec, self.single("rms_norm")
        if is_fp8(self.out_dtype):  # which is for the norm alone
            self.out_dtype = result_dtype(self.a.dtype)
        if weight is not None:
            self.given.append(("rms_norm", 0, tuple(weight.shape)))
            if spec.final_activation is not None:
                raise ValueError("rms_norm cannot be combined with an activation")
            if spec.eps is None or not 0 <= spec.eps < math.inf:
                raise ValueError(f"eps must be finite and not negative, but is {spec.eps}")
        has_c = self.c is not None
        self.sign_reduction(
            "all-reduce",
            self.shape,
            has_bias=bool(self.biases),
            has_c=has_c,
            beta=(1.0 if spec.beta is None else spec.beta) if has_c else None,
            eps=None if weight is None else spec.eps,
        )

    def resolve(self, messages: Messages) -> Agreed:
        shared, ranks = compare(messages)
        rows, columns = math.prod(shared.shape[:-1]), shared.shape[-1]
        problem = Problem("all-reduce", split(rows, len(ranks)), columns)
        return self.agreed(problem, shared, ranks, [[shared.shape]] * len(ranks))

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        shape = tensors[0], tensors[0].shape[:-1], widths_of(spec, tensors)[:1]
        wide = spec._replace(out_dtype=None) if is_fp8(spec.out_dtype) else spec
        normed = empty_results(spec, *shape) if having("rms_norm", spec, tensors) else []
        return empty_results(wide, *shape) + normed
