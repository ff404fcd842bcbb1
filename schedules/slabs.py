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
from .hierarchical import Inboxes, Router
from .program import Box, Builder, Chunk, Copy, Problem, Product, Program

Slabs = list[list[Box]]
Arrivals = list[list[list[Chunk]]]  # of gathered rows, by slab and rank


def cut(problem: Problem, count: int) -> Slabs:
    """Each slab's part of every rank's block. No slab is empty."""
    count = min(count, max(problem.sizes))

    def parts(block: Box) -> list[Box]:
        edges = [block.top + block.rows * index // count for index in range(count + 1)]
        return [block._replace(top=top, bottom=end) for top, end in itertools.pairwise(edges)]

    blocks = map(problem.block, range(problem.ranks))
    return [list(slab) for slab in zip(*map(parts, blocks), strict=True)] if count else []


def _send_straight(builder: Builder, staged: list[Chunk], slabs: Slabs, wide: Slabs) -> Arrivals:
    count, arrivals = builder.problem.ranks, Arrivals()
    hops = count - 1
    for first_step, slab in zip(range(-len(slabs) * hops, 0, hops), wide, strict=True):
        builder.flag_together(first_step)
        arrivals.append([[] for _ in builder.ranks])
        for hop, rank in itertools.product(range(hops), builder.ranks):
            owner = (rank + 1 + hop) % count
            chunk = builder.chunk(staged[rank].buffer, 0, slab[owner], owner, first_step + hop)
            builder.add(owner, Copy, chunk.box, [staged[owner]], [chunk])
            arrivals[-1][rank].append(chunk)
    for inboxes in [direct.send_partials(builder, slab, i * hops) for i, slab in enumerate(slabs)]:
        direct.add_partials(builder, inboxes)
    return arrivals


def _send_by_hosts(builder: Builder, staged: list[Chunk], slabs: Slabs, wide: Slabs) -> Arrivals:
    """A host adds one slab's products after it has made the next one's."""
    router = Router.before_zero(builder, len(slabs))
    arrivals = [[list(held.values()) for held in router.spread(staged, slab)] for slab in wide]
    router, previous = Router(builder), Inboxes()
    sums: list[dict[int, list[Chunk]]] = [{} for _ in range(len(slabs) + 1)]
    for slab, of_previous in zip(slabs, sums, strict=False):
        inboxes = router.send_partials(slab, router.scatter_turns, joined=False)
        router.add_within_hosts(previous, of_previous)
        previous = inboxes
    router.add_within_hosts(previous, sums[-1])
    for by_owner in sums[1:]:
        direct.add_partials(builder, [by_owner[owner] for owner in builder.ranks])
    return arrivals


@functools.lru_cache(maxsize=64)
def build(problem: Problem, count: int, gathered_width: int) -> tuple[Program, ...]:
    """The gathered rows may be wider than the products. Each product reads its whole slab."""
    builder, slabs = Builder(problem), cut(problem, count)

    def widened(box: Box) -> Box:
        return box._replace(right=gathered_width)

    gathered = [builder.buffer(rank, widened(problem.whole)) for rank in builder.ranks]
    staged = [builder.stage(gathered[rank], widened(problem.block(rank))) for rank in builder.ranks]
    send = _send_by_hosts if problem.hosts else _send_straight
    arrivals = send(builder, staged, slabs, [[*map(widened, slab)] for slab in slabs])
    reads = {
        (rank, box): tuple(chunk for chunk in chunks if chunk.flag is not None)
        for slab, by_rank in zip(slabs, arrivals, strict=True)
        for (rank, chunks), box in itertools.product(enumerate(by_rank), slab)
    }

    def with_reads(program: Program) -> Program:
        actions = [
            act._replace(reads=reads[program.rank, act.box]) if isinstance(act, Product) else act
            for act in program.actions
        ]
        return dataclasses.replace(program, actions=tuple(actions))

    return tuple(map(with_reads, builder.programs()))
