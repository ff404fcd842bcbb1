"""`all_gather_gemm`."""

import math
from collections.abc import Callable, Sequence

import torch

from ..errors import MismatchError
from ..runtime.call import Agreed
from ..runtime.task import Task
from ..schedules.program import Problem
from ..schedules.tiles import TILE_K
from ..spec.encoding import PLAIN, SCALE_BLOCK, blocks_in
from ..spec.frame import EagerFrame, Frame
from ..spec.matrices import Matrices
from ..spec.scaled_rows import ScaledRows, words_in_row
from ..spec.signature import Messages, Shared
from ..spec.sparse import expand
from ..spec.spec import Shape, Spec, check_choice, check_dim, check_sizes, having
from .operands import Operands, Own, agreed_variant, check_given, compare, empty_results, widths_of
from .results import Folding, Results
from .scales import encode_scales


def agreed_sizes(operation: str, shared: Shared, sizes: Sequence[int]) -> Shape:
    if shared.sizes not in (None, tuple(sizes)):
        raise MismatchError(
            f"{operation}: sizes is {list(shared.sizes)}, but the ranks hold {list(sizes)}"
        )
    return tuple(sizes)


def shard_shape(shape: Sequence[int], dim: int) -> tuple[object, ...]:
    return (*shape[:dim], "*", *shape[dim + 1 :])


class AllGatherGemm(Operands):
    quantizes = True
    _folding = Folding()

    def check(self) -> None:
        spec, shape = self.spec, self.a.shape
        check_choice("gather", spec.gather, ("a", "b"))
        dim = depth = shard = None
        if spec.gather == "b":
            if len(self.bs) > 1 or spec.dim != 0:
                raise ValueError("gather='b' gathers the columns of one b, and takes no dim")
            self._expand_sparse()
            depth = shape[-1]
        else:
            dim = check_dim(spec.dim, len(shape), "a")
            shard = shard_shape(shape, dim)
        if dim != len(shape) - 1:
            self.check_depth()
            self._folding = Folding(dim or 0)
        elif self.encoding.a_scale is not None:
            raise ValueError(
                "FP8 cannot be gathered along K, where each rank has a scale of its own"
            )
        self.sign(
            "gather",
            "all_gather_gemm with gradients" * spec.differentiated,
            gather=spec.gather,
            blocked=self.encoding.blocked,
            depth=depth,
            dim=dim,
            shard_shape=shard,
            sizes=check_sizes(spec.sizes, self.site.ranks),
        )

    def _expand_sparse(self) -> None:
        """Shards need not end where compressed blocks do."""
        for blocks in self.encoding.compressed:
            depth, width = self.bs[0].shape
            self.bs, self.encoding = [self.frame.empty((width, depth), blocks.dtype).mT], PLAIN
            self.frame.call(lambda b, blocks: b.copy_(expand(blocks, *b.shape)), self.bs[0], blocks)

    def resolve(self, messages: Messages) -> Agreed:
        shared, ranks = compare(messages)
        gathers_b, dim, a_shape = shared.gather == "b", shared.dim, ranks[0].a_shape
        extents = [rank.b_shape[1] if gathers_b else rank.a_shape[dim] for rank in ranks]
        sizes = agreed_sizes("all_gather_gemm", shared, extents)
        total = sum(sizes)
        depth = total if dim == len(a_shape) - 1 else a_shape[-1]
        variant = agreed_variant(shared, ranks, shared.out_dtype, leaves := self.leaves_of(depth))
        full_extent = words_in_row(depth, shared.blocked) if variant.scaled else depth
        shapes: list[list[Shape]]
        if gathers_b:
            _check_blocks(sizes, ranks[0])
            problem = Problem("gather", sizes, full_extent)
            shapes = [[(*rank.a_shape[:-1], total)] for rank in ranks]
            fixed: Shape = (max(math.prod(rank.a_shape[:-1]) for rank in ranks),)
        else:
            whole = (*a_shape[:dim], total, *a_shape[dim + 1 :])
            if dim == len(a_shape) - 1:
                problem = Problem("gather", sizes, math.prod(whole[:-1]), axis=1)
            else:
                inner = math.prod(whole[:dim] + whole[dim + 1 : -1])
                problem = Problem("gather", tuple(size * inner for size in sizes), full_extent)
            shapes = [[(*whole[:-1], width) for width in rank.widths] for rank in ranks]
            fixed = max((rank.widths for rank in ranks), key=sum)
        for index, rank in enumerate(ranks):
            if rank.b_shape[0] != depth:
                raise ValueError(
                    f"rank {index}: b has {rank.b_shape[0]} rows, "
                    f"but the gathered a has {depth} columns"
                )
            check_given(rank.given, shapes[index], f"rank {index}: ")
        has_c = any(name == "c" for rank in ranks for name, _, _ in rank.given)
        c_type = shared.out_dtype if has_c else None
        variant = variant._replace(activation=shared.activation, c_type=c_type)
        task = Task(problem, fixed[:1] if variant.gated else fixed, variant, gathers_b)
        if leaves:  # the fused kernel starts K at its own shard, and cannot pad what it gathers
            task = task._replace(
                fusable=not problem.axis and leaves.are_whole_blocks(depth, TILE_K)
            )
        return Agreed(task, min(rank.sms for rank in ranks), shapes, sizes, leaves)

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        assert agreed is not None
        gathers_b, whole = agreed.task.gathers_b, agreed.task.problem.whole
        shapes = agreed.shapes[self.site.rank]
        results = Results(frame, self, shapes, self._folding, aliased, agreed.leaves)
        rows = self._folding.fold(frame, self.a)
        shard = self.bs[0].mT if gathers_b else rows
        matrices = Matrices(rows, self.bs, results.matrices, results.epilogue, shard, gathers_b)
        if not self.spec.return_gathered:
            execute(matrices)
            return results.publish()
        if isinstance(sent := matrices.sent(), ScaledRows):
            words = frame.empty((whole.rows, whole.columns), torch.bfloat16)
            execute(matrices._replace(gathered=words))
            return results.publish(*self._values_and_scale(frame, sent, words, shapes[0][:-1]))
        if gathers_b:
            gathered = frame.empty_column_major(whole.columns, whole.rows, rows.dtype)
            execute(matrices._replace(gathered=gathered.mT))
        else:
            gathered = frame.empty((*shapes[0][:-1], whole.columns), rows.dtype)
            execute(matrices._replace(gathered=results.matrix_for(gathered)))
        return results.publish(gathered)

    def _values_and_scale(
        self, frame: Frame, shard: ScaledRows, words: torch.Tensor, leading: Shape
    ) -> list[torch.Tensor]:
        values, scales = shard.parts_of(words)
        wholes = []
        for part in (values, scales[:: shard.rows_per_scale]):
            if shard.of_b:
                wholes.append(frame.empty_column_major(part.shape[1], len(part), part.dtype))
                frame.copy(wholes[-1], part.mT)
            else:
                wholes.append(frame.empty((*leading, part.shape[1]), part.dtype))
                self._folding.unfold_into(frame, wholes[-1], part)
        return wholes

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        assert spec.sizes is not None
        (a, b, *_), total, gathers_b = tensors, sum(spec.sizes), spec.gather == "b"
        shape, widths = list(a.shape), [total] if gathers_b else widths_of(spec, tensors)
        if not gathers_b:
            shape[spec.dim] = total
        if spec.column_major:
            results = [a.new_empty((widths[0], shape[0]), dtype=spec.out_dtype).mT]
        else:
            results = empty_results(spec, a, shape[:-1], widths)
        if not spec.return_gathered:
            return results
        results.append(b.new_empty((total, shape[-1])).mT if gathers_b else a.new_empty(shape))
        for a_scale in having("a_scale", spec, tensors):
            bs, named = (
                having("b", spec, tensors),
                [("", s) for s in having("b_scale", spec, tensors)],
            )
            blocked = encode_scales(EagerFrame(a.device), a, bs, a_scale, named).blocked
            along_k = blocks_in(shape[-1]) if blocked else 1
            if gathers_b:
                results.append(
                    a_scale.new_empty((blocks_in(total) if blocked else total, along_k)).mT
                )
            else:
                results.append(a_scale.new_empty((*shape[:-1], along_k)))
        return results


def _check_blocks(sizes: Shape, first: Own) -> None:
    if first.blocked and any(size % SCALE_BLOCK for size in [*filter(None, sizes)][:-1]):
        raise ValueError(
            f"with scales in blocks, every shard of b but the last needs a multiple of "
            f"{SCALE_BLOCK} columns, not {list(sizes)}"
        )
