"""All-reduce in one hop: every rank sends its whole partial product to every rank.

rank 0  D --+--> rank 0: D(0) + D(1) + D(2)      P / 2 times the bytes of two-shot, with half
rank 1  D --+--> rank 1: D(0) + D(1) + D(2)      the latency: for decoding. All ranks add the
rank 2  D --+--> rank 2: D(0) + D(1) + D(2)      same rounded partials in the same order.
"""

from collections.abc import Iterator

from . import direct
from .program import Builder, Chunking, Problem, Program

_MOST_BYTES = 64 << 20


def why_only_by_name(problem: Problem, element_size: int) -> str | None:
    if problem.ranks * problem.whole.area * element_size <= _MOST_BYTES:
        return None
    return "it would hold the whole result once for each rank, which is too much memory"


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    builder = Builder(problem)
    for index, slab in enumerate(problem.slabs(chunking.slabs, direct.SLAB_GRAIN)):
        blocks, first_step = [slab] * problem.ranks, index * (problem.ranks - 1)
        direct.add_partials(
            builder, direct.send_partials(builder, blocks, first_step, at_once=slab)
        )
    return builder.programs()


def chunkings(problem: Problem) -> Iterator[Chunking]:
    yield Chunking()
