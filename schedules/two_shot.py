"""All-reduce as a direct reduce-scatter and an all-gather, pipelined over slabs.

    multiply and scatter   slab 0 | slab 1 | slab 2 |
    add and broadcast             | slab 0 | slab 1 | slab 2 |
    write the result                       | slab 0 | slab 1 | slab 2

Each element is added by one rank, so all ranks get the same bits.
"""

from . import direct
from .program import Box, Builder, Chunk, Chunking, Problem, Program, Sum

chunkings = direct.chunkings


def broadcast_totals(
    builder: Builder, slab: Box, inboxes: list[list[Chunk]], first_step: int
) -> list[list[Chunk]]:
    """Adds the sums that give every rank all of the slab, in P - 1 steps. Returns those chunks."""
    count = builder.problem.ranks
    builder.flag_together(first_step)
    totals = []
    for rank in builder.ranks:
        buffer = builder.buffer(rank, slab)
        totals.append(
            [
                builder.chunk(
                    buffer,
                    0,
                    inbox[0].box,
                    owner,
                    first_step + (rank - owner - 1) % count,
                    terms=count,
                )
                for owner, inbox in enumerate(inboxes)
            ]
        )
    for owner, inbox in enumerate(inboxes):
        writes = [totals[(owner + turn) % count][owner] for turn in range(1, count + 1)]
        builder.add(owner, Sum, inbox[0].box, inbox, writes)
    return totals


def write_totals(builder: Builder, slab: Box, totals: list[list[Chunk]]) -> None:
    for rank in builder.ranks:
        builder.add(rank, Sum, slab, totals[rank], [])


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    builder, hops = Builder(problem), problem.ranks - 1
    slabs = problem.slabs(chunking.slabs, direct.SLAB_GRAIN)
    inboxes, totals = [], []
    for stage in range(len(slabs) + 2):
        if stage < len(slabs):
            blocks = direct.blocks_of(problem, slabs[stage])
            inboxes.append(direct.send_partials(builder, blocks, 2 * stage * hops))
        if 1 <= stage <= len(slabs):
            first_step = (2 * stage + 1) * hops
            totals.append(
                broadcast_totals(builder, slabs[stage - 1], inboxes[stage - 1], first_step)
            )
        if stage >= 2:
            write_totals(builder, slabs[stage - 2], totals[stage - 2])
    return builder.programs()
