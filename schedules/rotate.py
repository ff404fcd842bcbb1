"""All-gather by rotation: at step i, rank r works on the shard of rank (r + i) mod P.

              step 0    1    2    3
    rank 0        A0   A1   A2   A3      Each shard comes straight from its owner, so every
    rank 1        A1   A2   A3   A0      rank sends and receives one shard at a time.
    rank 2        A2   A3   A0   A1
    rank 3        A3   A0   A1   A2

Shards can be cut into slabs of K. Their tiles then advance as data comes in, instead of starting
when all of it has: in the first turn that shortens the start, and in the last the tail.
"""

import itertools
from collections.abc import Iterator

from .program import Builder, Chunk, Chunking, Copy, Problem, Product, Program

_K_GRAIN = 256
_FEWEST_PUSHED = 1 << 16  # elements in a slab; a smaller one takes less time than its flag
MOST_PUSHED = 1 << 24  # elements in a shard; beyond, a copy engine's set-up no longer counts


def send_shards(
    builder: Builder, chunking: Chunking, first_step: int = 0
) -> list[list[list[Chunk]]]:
    """Adds the copies. Returns, for each rank and turn of the rotation, the chunks it gets."""
    problem, count = builder.problem, builder.problem.ranks
    gathered = [builder.buffer(rank, problem.whole) for rank in builder.ranks]
    staged = [builder.stage(gathered[rank], problem.block(rank)) for rank in builder.ranks]
    shards = [[[staged[rank]], *([] for _ in range(1, count))] for rank in builder.ranks]
    cut = [turn for turn in range(1, count) if turn in (chunking.turns or range(count))]
    steps = [(turn, problem.whole) for turn in range(1, count) if turn not in cut]
    position = cut[0] - 1 if cut else 0
    slabs = problem.slabs(chunking.slabs, _K_GRAIN)
    steps[position:position] = [(turn, slab) for slab in slabs for turn in cut]
    builder.pushed = chunking.pushed
    if chunking.batch > 1:
        builder.flag_steps = frozenset(
            range(first_step, first_step + len(steps))[:: -chunking.batch]
        )
    for step, (turn, slab) in enumerate(steps, first_step):
        for rank in builder.ranks:
            owner = (rank + turn) % count
            chunk = builder.chunk(gathered[rank], 0, staged[owner].box & slab, owner, step)
            builder.add(owner, Copy, chunk.box, [staged[owner]], [chunk])
            shards[rank][turn].append(chunk)
    return shards


def multiply(builder: Builder, rank: int, shards: list[list[Chunk]]) -> None:
    """One product over neighbouring shards."""
    reads = sorted((c for shard in shards for c in shard if c.box.area), key=lambda c: c.step)
    if reads:
        top, bottom = min(c.box.top for c in reads), max(c.box.bottom for c in reads)
        builder.add(
            rank, Product, builder.problem.whole._replace(top=top, bottom=bottom), reads, []
        )


def multiply_at_once(builder: Builder, shards: list[list[list[Chunk]]]) -> None:
    for rank in builder.ranks:
        multiply(builder, rank, shards[rank])


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    builder, count = Builder(problem), problem.ranks
    shards = send_shards(builder, chunking)
    if problem.axis == 1:  # shards of K, which every row needs
        multiply_at_once(builder, shards)
        return builder.programs()
    for rank in builder.ranks:
        apart = range((count + 1) // 2 + 1 if chunking.joined else count)
        # The rotation wraps round from the last shard to the first, which are no neighbours.
        starts = sorted({*apart, count - rank, count})
        for start, stop in itertools.pairwise(starts):
            multiply(builder, rank, shards[rank][start:stop])
    return builder.programs()


def chunkings(problem: Problem) -> Iterator[Chunking]:
    """Of equally fast ones the first is taken, and a joined product makes better use of L2."""
    count, hops = problem.ranks, max(1, problem.ranks - 1)
    found = [Chunking(batch=batch) for batch in (1, min(2, hops), (hops + 1) // 2, hops)]
    if problem.axis == 0 and count > 1:
        first, last = range(1, 2), range(count - 1, count)
        found = [Chunking(joined=True), Chunking(4, first, joined=True), *found]
        found += [Chunking(slabs, turns) for slabs in (2, 4) for turns in (first, last)]
        found += [Chunking(slabs, batch=hops) for slabs in (2, 4)]
        shard = max(problem.sizes) * problem.full_extent
        if shard <= MOST_PUSHED:
            cuts = [
                Chunking(joined=True),
                Chunking(),
                Chunking(4),
                Chunking(4, first),
                Chunking(4, last),
            ]
            found += [
                cut._replace(pushed=True)
                for cut in cuts
                if cut.slabs == 1 or shard >= cut.slabs * _FEWEST_PUSHED
            ]
    yield from dict.fromkeys(found)
