"""`gemm_reduce_scatter` and `gemm_all_reduce`."""

import functools
import math
from collections.abc import Sequence
from typing import Unpack, cast

import torch

from ..runtime.group import Group
from ..runtime.planner import Task
from ..schedules.program import Collective, Problem, split
from ..spec.dtypes import name_of, result_dtype
from ..spec.work import Work
from . import signature
from .distributed import Agreed, Call, agreed_variant, shared_part
from .operands import Keywords, Operands, Weight, check_dim, check_given, check_sizes
from .results import Folding, Results

_NAMES = {"scatter": "gemm_reduce_scatter", "all-reduce": "gemm_all_reduce"}


def reduce(
    collective: Collective,
    a: torch.Tensor,
    b: Weight,
    group: Group,
    dim: int = 0,
    *,
    schedule: str = "auto",
    sizes: Sequence[int] | None = None,
    reduce_dtype: torch.dtype | None = None,
    regather: tuple[torch.Tensor, torch.Tensor] | None = None,
    **keywords: Unpack[Keywords],
) -> torch.Tensor:
    """`regather` is a shard shaped like this rank's rows of the sum, and room for all shards."""
    name = _NAMES[collective]
    call = Call(group, name)
    result: torch.Tensor = call.repeat(a, b, keywords, dim, schedule, sizes, reduce_dtype, regather)
    if result is not None:
        return result
    try:
        if isinstance(b, list | tuple):
            raise TypeError(f"b must be one tensor in {name}, not a list")
        operands = Operands(a, b, group.device, **keywords)
        operands.check_depth()
        usual = result_dtype(a.dtype)
        if reduce_dtype not in (None, usual, torch.float32):
            raise TypeError(f"reduce_dtype must be {usual} or torch.float32, not {reduce_dtype!r}")
        shared = shared_part(operands, collective, schedule)
        shared["reduce_dtype"] = name_of(reduce_dtype or usual)
        shared["the shape of a @ b"] = shape = (*a.shape[:-1], b.shape[1])
        shared["gathering meanwhile"] = regather is not None
        if collective == "scatter":
            shared["dim"] = dim = check_dim(dim, len(shape), "the result")
            shared["sizes"] = sizes = check_sizes(sizes, group.size)
            if sizes is not None and sum(sizes) != shape[dim]:
                raise ValueError(
                    f"sizes add up to {sum(sizes)}, but the result has {shape[dim]} along dim"
                )
    except (TypeError, ValueError) as error:
        call.reject(error)
    agreed = _resolve(call.agree(operands, shared))
    prepared = call.prepare(agreed, schedule, operands)

    with call.runtime.poison_on_error:
        results = Results(operands, agreed.shapes[group.rank], agreed.folding)
        rows = agreed.folding.fold(operands.a)
        shard, gathered = regather or (None, None)
        work = Work(rows, operands.bs, results.matrices, results.epilogue, shard, False, gathered)
        return cast(torch.Tensor, call.run(prepared, operands, results, work))


@functools.lru_cache(maxsize=1024)
def _resolve(messages: signature.Messages) -> Agreed:
    shared, ranks = signature.compare(messages)
    shape, folding = shared["the shape of a @ b"], Folding()
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if "dim" not in shared:
        problem = Problem("all-reduce", split(rows, len(ranks)), columns)
        shapes = [[shape] for _ in ranks]
    else:
        dim = shared["dim"]
        sizes = shared["sizes"] or split(shape[dim], len(ranks))
        shapes = [[(*shape[:dim], size, *shape[dim + 1 :])] for size in sizes]
        if dim == len(shape) - 1:
            problem = Problem("scatter", sizes, rows, axis=1)
        else:
            inner, folding = math.prod(shape[:dim] + shape[dim + 1 : -1]), Folding(dim)
            blocks = tuple(size * inner for size in sizes)
            problem = Problem("scatter", blocks, columns, regathers=shared["gathering meanwhile"])
    for index, rank in enumerate(ranks):
        check_given(rank.given, shapes[index], f"rank {index}: ")
    depth = max(rank.a_shape[-1] for rank in ranks)
    task = Task(problem, (depth,), agreed_variant(shared, ranks, shared["reduce_dtype"]))
    return Agreed(task, min(rank.sms for rank in ranks), shapes, folding)
