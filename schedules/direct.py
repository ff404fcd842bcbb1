"""Reduce-scatter without hops: each partial block goes straight to its owner, who adds them all.

              turn 1    2    3    4
    rank 0        D1   D2   D3   D0      A rank's own block comes last, while the others travel.
    rank 1        D2   D3   D0   D1      The owner adds the P partial blocks in rank order.
    rank 2        D3   D0   D1   D2
    rank 3        D0   D1   D2   D3

The turns repeat for each slab, so one slab is added while the next is multiplied.
"""

from collections.abc import Iterator

from . import rotate
from .program import Box, Builder, Chunk, Chunking, Problem, Product, Program, Sum

SLAB_GRAIN = 256


def start(problem: Problem) -> Builder:
    """A scatter's builder. The shards of a regather take the steps before 0."""
    builder = Builder(problem)
    if problem.regathers:
        rotate.send_shards(builder, Chunking(), -problem.ranks)
    return builder


def send_partials(
    builder: Builder, blocks: list[Box], first_step: int, *, at_once: Box | None = None
) -> list[list[Chunk]]:
    """Adds the products that give each rank all partials of its block, in P - 1 steps.

    That is a product for each block, or one for all of `at_once`. Returns each rank's inbox.
    """
    count = builder.problem.ranks
    builder.flag_together(first_step)
    inboxes = []
    for owner, block in enumerate(blocks):
        buffer = builder.buffer(owner, block, layers=count)
        inboxes.append(
            [
                builder.chunk(
                    buffer, sender, block, sender, first_step + (owner - sender - 1) % count
                )
                for sender in builder.ranks
            ]
        )
    for rank in builder.ranks:
        writes = [inboxes[(rank + turn) % count][rank] for turn in range(1, count + 1)]
        if at_once is None:
            for chunk in writes:
                builder.add(rank, Product, chunk.box, [], [chunk])
        else:
            builder.add(rank, Product, at_once, [], writes)
    return inboxes


def add_partials(builder: Builder, inboxes: list[list[Chunk]]) -> None:
    for owner, inbox in enumerate(inboxes):
        builder.add(owner, Sum, inbox[0].box, inbox, [])


def blocks_of(problem: Problem, slab: Box) -> list[Box]:
    return [problem.block(owner) & slab for owner in range(problem.ranks)]


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    builder = start(problem)
    previous: list[list[Chunk]] = []
    for index, slab in enumerate(problem.slabs(chunking.slabs, SLAB_GRAIN)):
        inboxes = send_partials(builder, blocks_of(problem, slab), index * (problem.ranks - 1))
        add_partials(builder, previous)
        previous = inboxes
    add_partials(builder, previous)
    return builder.programs()


def chunkings(problem: Problem) -> Iterator[Chunking]:
    for slabs in (1, 2, 4, 8):
        if slabs == 1 or slabs * SLAB_GRAIN <= problem.full_extent:
            yield Chunking(slabs)
