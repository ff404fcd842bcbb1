"""`all_gather_gemm`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import torch

from ..errors import MismatchError
from ..runtime.group import Group
from ..runtime.planner import Task
from ..runtime.runtime import room_for_gathered
from ..schedules.program import Problem
from ..spec.encoding import SCALE_BLOCK
from ..spec.scaled_rows import ScaledRows, words_in_row
from ..spec.sparse import SparseWeight
from ..spec.work import Work
from . import signature
from .distributed import Agreed, Call, agreed_variant, shared_part
from .operands import (
    Keywords,
    Operands,
    Shape,
    Weights,
    check_choice,
    check_dim,
    check_given,
    check_sizes,
)
from .results import Folding, Results

_NAME = "all_gather_gemm"


def all_gather_gemm(
    a: torch.Tensor,
    b: Weights,
    group: Group,
    dim: int = 0,
    *,
    gather: str = "a",
    schedule: str = "auto",
    sizes: Sequence[int] | None = None,
    return_gathered: bool = False,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    call = Call(group, _NAME)
    if isinstance(b, SparseWeight) and isinstance(gather, str) and gather == "b":
        b = b.to_dense()  # shards need not end where compressed blocks do
    options = dim, gather, schedule, sizes, return_gathered, return_preactivations
    if (result := call.repeat(a, b, keywords, *options)) is not None:
        return result
    try:
        operands = Operands(
            a, b, group.device, return_preactivations=return_preactivations, **keywords
        )
        shared = shared_part(operands, "gather", schedule)
        shared |= _describe_gather(operands, gather, dim)
        shared["sizes"] = check_sizes(sizes, group.size)
    except (TypeError, ValueError) as error:
        call.reject(error)
    agreed = _resolve(call.agree(operands, shared))
    prepared = call.prepare(agreed, schedule, operands, bool(return_gathered))

    with call.runtime.poison_on_error:
        gathers_b, whole = agreed.task.gathers_b, agreed.task.problem.whole
        shapes = agreed.shapes[group.rank]
        results = Results(operands, shapes, agreed.folding)
        rows = agreed.folding.fold(operands.a)
        shard = operands.bs[0].mT if gathers_b else rows
        work = Work(rows, operands.bs, results.matrices, results.epilogue, shard, gathers_b)
        if not return_gathered:
            return call.run(prepared, operands, results, work)
        sent, leading = work.sent(), shapes[0][:-1]
        if gathers_b or isinstance(sent, ScaledRows):
            kept = room_for_gathered(agreed.task, rows.device)
            gathered = kept.mT
        else:
            gathered = rows.new_empty((*leading, whole.columns))
            kept = results.matrix_for(gathered)
        result = call.run(prepared, operands, results, work._replace(gathered=kept))
        if isinstance(sent, ScaledRows):
            return _values_and_scale(sent, kept, agreed.folding, leading), result
        return gathered, result


def _values_and_scale(
    shard: ScaledRows, words: torch.Tensor, folding: Folding, leading: Shape
) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = shard.parts_of(words)
    if shard.of_b:
        # Copies even of a single row, which would otherwise keep sharing the words' memory.
        parts = values, scales[:: shard.rows_per_scale]
        values, scales = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        return values.mT, scales.mT
    wholes = [part.new_empty((*leading, part.shape[1])) for part in (values, scales)]
    folding.unfold_into(wholes[0], values)
    folding.unfold_into(wholes[1], scales)
    return wholes[0], wholes[1]


def _describe_gather(operands: Operands, gather: str, dim: int) -> dict[str, object]:
    check_choice("gather", gather, ("a", "b"))
    shape, encoding = operands.a.shape, operands.encoding
    described: dict[str, object] = {"gather": gather, "scaling in blocks": encoding.blocked}
    if gather == "b":
        if len(operands.bs) > 1 or dim != 0 or encoding.compressed:
            raise ValueError("gather='b' gathers the columns of one b, and takes no dim")
        operands.check_depth()
        return described | {"K": shape[-1]}
    dim = check_dim(dim, len(shape), "a")
    described["dim"] = dim
    if dim < len(shape) - 1:
        operands.check_depth()
    elif encoding.a_scale is not None:
        raise ValueError("FP8 cannot be gathered along K, where each rank has a scale of its own")
    described["a's shape"] = (*shape[:dim], "*", *shape[dim + 1 :])
    return described


@functools.lru_cache(maxsize=1024)
def _resolve(messages: signature.Messages) -> Agreed:
    shared, ranks = signature.compare(messages)
    gathers_b, dim, a_shape = shared["gather"] == "b", shared.get("dim", 0), ranks[0].a_shape
    sizes = tuple(rank.b_shape[1] if gathers_b else rank.a_shape[dim] for rank in ranks)
    if shared["sizes"] not in (None, sizes):
        raise MismatchError(
            f"{_NAME}: sizes is {list(shared['sizes'])}, but the ranks hold {list(sizes)}"
        )
    total, folding = sum(sizes), Folding()
    variant = agreed_variant(shared, ranks, shared["out_dtype"])
    depth = total if dim == len(a_shape) - 1 and not gathers_b else a_shape[-1]
    breadth = words_in_row(depth, ranks[0].blocked) if variant.scaled else depth
    shapes: list[list[Shape]]
    if gathers_b:
        if ranks[0].blocked and any(size % SCALE_BLOCK for size in [*filter(None, sizes)][:-1]):
            raise ValueError(
                f"with scales in blocks, every shard of b but the last needs a multiple of "
                f"{SCALE_BLOCK} columns, not {list(sizes)}"
            )
        problem = Problem("gather", sizes, breadth)
        shapes = [[(*rank.a_shape[:-1], total)] for rank in ranks]
        extents: Shape = (max(math.prod(rank.a_shape[:-1]) for rank in ranks),)
    else:
        whole = (*a_shape[:dim], total, *a_shape[dim + 1 :])
        if dim == len(a_shape) - 1:
            problem = Problem("gather", sizes, math.prod(whole[:-1]), axis=1)
        else:
            inner, folding = math.prod(whole[:dim] + whole[dim + 1 : -1]), Folding(dim)
            problem = Problem("gather", tuple(size * inner for size in sizes), breadth)
        shapes = [[(*whole[:-1], width) for width in rank.widths] for rank in ranks]
        extents = max((rank.widths for rank in ranks), key=sum)
    for index, rank in enumerate(ranks):
        if rank.b_shape[0] != depth:
            raise ValueError(
                f"rank {index}: b has {rank.b_shape[0]} rows, "
                f"but the gathered a has {depth} columns"
            )
        check_given(rank.given, shapes[index], f"rank {index}: ")
    has_c = any(name == "c" for rank in ranks for name, _, _ in rank.given)
    c_type = shared["out_dtype"] if has_c else None
    variant = variant._replace(activation=shared["activation"], c_type=c_type)
    task = Task(problem, extents[:1] if variant.gated else extents, variant, gathers_b)
    return Agreed(task, min(rank.sms for rank in ranks), shapes, folding)
