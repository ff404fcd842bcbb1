"""Correct programs, and ways to break them for the checkers' tests."""

import re
from dataclasses import replace

import pytest

from distgemm.schedules import build_programs
from distgemm.schedules.checker import BrokenProgram, check
from distgemm.schedules.program import Buffer, Chunk, Chunking, Problem


def build(collective, name, sizes=(4, 4, 4), full_extent=8, axis=0, slabs=1, regathers=False):
    problem = Problem(collective, sizes, full_extent, axis, regathers)
    return build_programs(problem, name, Chunking(slabs))


# Rank 0's actions are given beside each. Blocks are [0:4, 0:8], [4:8, 0:8] and [8:12, 0:8].
ROTATE = build("gather", "rotate")  # copy to 2, copy to 1, multiply blocks 0, 1, 2
GATHER_FIRST = build("gather", "sequential")  # copy to 2, copy to 1, multiply everything
DIRECT = build("scatter", "direct")  # multiply blocks 1, 2, 0, add block 0
RING = build("scatter", "ring")  # multiply 2, multiply 1, add 1, multiply 0, add 0
ONE_SHOT = build("all-reduce", "one-shot")  # multiply everything, add everything
TWO_SHOT = build("all-reduce", "two-shot")  # multiply 1, 2, 0, add and broadcast 0, write all
REGATHER = build("scatter", "direct", regathers=True)  # copy to 2, copy to 1, then as DIRECT
NOTHING = build("scatter", "direct", full_extent=0)


def change(programs, rank, **fields):
    return [replace(p, **fields) if p.rank == rank else p for p in programs]


def change_action(programs, rank, position, kind=None, **fields):
    actions = list(programs[rank].actions)
    action = actions[position]._replace(**fields)
    actions[position] = (kind or type(action))(*action)
    return change(programs, rank, actions=tuple(actions))


def reorder(programs, rank, *positions):
    return change(programs, rank, actions=tuple(programs[rank].actions[i] for i in positions))


def append(programs, rank, action):
    return change(programs, rank, actions=(*programs[rank].actions, action))


def map_chunks(programs, function):
    """Changes chunks wherever they are named, so that both ends still agree."""

    def each(chunks):
        return tuple(map(function, chunks))

    return [
        replace(
            program,
            staged=program.staged and function(program.staged),
            arrivals=each(program.arrivals),
            actions=tuple(
                action._replace(reads=each(action.reads), writes=each(action.writes))
                for action in program.actions
            ),
        )
        for program in programs
    ]


def change_chunk(programs, rank, number, **fields):
    old = programs[rank].arrivals[number]
    return map_chunks(programs, lambda chunk: chunk._replace(**fields) if chunk == old else chunk)


def change_buffer(programs, rank, flag, **fields):
    old = programs[rank].arrivals[flag].buffer
    new = old._replace(**fields)
    programs = change(programs, rank, elements=programs[rank].elements + 4096)
    return map_chunks(programs, lambda c: c._replace(buffer=new) if c.buffer == old else c)


def add_arrival(programs, rank, box, sender, step=99):
    """Returns programs that expect one more chunk, in a buffer of its own, and that chunk."""
    program = programs[rank]
    buffer = Buffer(rank, program.elements, box, 1)
    chunk = Chunk(buffer, 0, box, sender, step, len(program.arrivals))
    elements = program.elements + buffer.spacing
    return change(programs, rank, arrivals=(*program.arrivals, chunk), elements=elements), chunk


def raises(message):
    """Expects exactly this message, where `...` stands for any text."""
    pattern = ".*".join(map(re.escape, message.split("...")))
    return pytest.raises(BrokenProgram, match=f"^{pattern}$")


def rejects(programs, message):
    with raises(message):
        check(programs)
