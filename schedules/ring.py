"""Reduce-scatter round a ring: at step i, rank r computes block (r - 1 - i) mod P, adds its left
neighbour's running sum and passes that on to the right.

              step 0    1    2    3
    rank 0        D3   D2   D1   D0      Only neighbours talk. The running sum is rounded
    rank 1        D0   D3   D2   D1      to the type that is sent at every hop.
    rank 2        D1   D0   D3   D2
    rank 3        D2   D1   D0   D3
"""

from . import direct
from .program import Chunk, Chunking, Problem, Product, Program, Sum

chunkings = direct.chunkings


def why_only_by_name(problem: Problem, element_size: int) -> str:
    return "each block is added in another order, so a row's bits would depend on its place"


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    count = problem.ranks
    if count == 1:
        return direct.build(problem, chunking)
    builder = direct.start(problem)
    slabs = problem.slabs(chunking.slabs, direct.SLAB_GRAIN)
    running: dict[tuple[int, int], Chunk] = {}  # by block and slab
    for hop in range(count):
        for index, slab in enumerate(slabs):
            for rank in builder.ranks:
                block = (rank - 1 - hop) % count
                box, step = problem.block(block) & slab, hop * len(slabs) + index
                onward = []
                if hop < count - 1:
                    buffer = builder.buffer((rank + 1) % count, box, layers=2)
                    onward = [builder.chunk(buffer, 0, box, rank, step, terms=hop + 1)]
                if hop == 0:
                    builder.add(rank, Product, box, [], onward)
                else:
                    received = running[block, index]
                    own = builder.chunk(received.buffer, 1, box, rank, step)
                    builder.add(rank, Product, box, [], [own])
                    builder.add(rank, Sum, box, [received, own], onward)
                if onward:
                    running[block, index] = onward[0]
    return builder.programs()
