"""A scatter that regathers, in slabs of rows, whose products are made from the gathered rows.

    copy engine   | G0 | G1 | G2 |  | S0 |     | S1 |     | S2 |        G gathers a slab, and
    SMs                |  slab 0    |  slab 1  |  slab 2  | sums |      S scatters its products.

A slab has a part of every rank's rows, so all links are busy with each. The sums come last: they
would not overlap a product anyway, and there the earlier ones hide some of the last transfer.
"""

import dataclasses
import functools
import itertools

from . import direct
from .program import Box, Builder, Chunk, Copy, Problem, Product, Program


def cut(problem: Problem, count: int) -> list[list[Box]]:
    """Each slab's part of every rank's block. No slab is empty."""
    count = min(count, max(problem.sizes))

    def parts(block: Box) -> list[Box]:
        edges = [block.top + block.rows * index // count for index in range(count + 1)]
        return [block._replace(top=top, bottom=end) for top, end in itertools.pairwise(edges)]

    blocks = map(problem.block, range(problem.ranks))
    return [list(slab) for slab in zip(*map(parts, blocks), strict=True)] if count else []


@functools.lru_cache(maxsize=64)
def build(problem: Problem, count: int, gathered_width: int) -> tuple[Program, ...]:
    """The gathered rows may be wider than the products. Each product reads its whole slab."""
    builder, slabs, hops = Builder(problem), cut(problem, count), problem.ranks - 1

    def widened(box: Box) -> Box:
        return box._replace(right=gathered_width)

    gathered = [builder.buffer(rank, widened(problem.whole)) for rank in builder.ranks]
    staged = [builder.stage(gathered[rank], widened(problem.block(rank))) for rank in builder.ranks]
    reads: dict[tuple[int, Box], tuple[Chunk, ...]] = {}
    for first_step, slab in zip(range(-len(slabs) * hops, 0, hops), slabs, strict=True):
        builder.flag_together(first_step)
        arrivals: list[list[Chunk]] = [[] for _ in builder.ranks]
        for hop, rank in itertools.product(range(hops), builder.ranks):
            owner = (rank + 1 + hop) % problem.ranks
            chunk = builder.chunk(gathered[rank], 0, widened(slab[owner]), owner, first_step + hop)
            builder.add(owner, Copy, chunk.box, [staged[owner]], [chunk])
            arrivals[rank] += [chunk] if chunk.box.area else []
        reads |= {(rank, box): tuple(arrivals[rank]) for rank in builder.ranks for box in slab}

    inboxes = [direct.send_partials(builder, slab, i * hops) for i, slab in enumerate(slabs)]
    for inbox in inboxes:
        direct.add_partials(builder, inbox)

    def with_reads(program: Program) -> Program:
        actions = [
            act._replace(reads=reads[program.rank, act.box]) if isinstance(act, Product) else act
            for act in program.actions
        ]
        return dataclasses.replace(program, actions=tuple(actions))

    return tuple(map(with_reads, builder.programs()))
