"""Fits a program to smaller blocks of rows, so that a new token count needs no new program.

Schedules cut rows only where the ranks' blocks meet. So a program for larger blocks, the template,
serves smaller ones too: its buffers, flags and steps stay, and only the edges of its boxes move.
"""

import dataclasses
import functools
import itertools

from .program import Action, Box, Buffer, Chunk, Problem, Program

_FEWEST_ROWS = 64
_MOST_PADDING = 16 << 20  # bytes, of the whole matrix


def rounded_up(extent: int) -> int:
    """To one of four steps between two powers of two."""
    step = 1 << max(0, (extent - 1).bit_length() - 3)
    return -(-extent // step) * step


def template_for(problem: Problem, element_size: int) -> Problem:
    """Blocks of columns set the buffers' pitch, so those stay as they are."""
    if problem.axis:
        return problem
    spare = max(1, _MOST_PADDING // (problem.ranks * problem.full_extent * element_size))
    grain = 1 << spare.bit_length() - 1

    def padded(size: int) -> int:
        return size and min(max(_FEWEST_ROWS, rounded_up(size)), -(-size // grain) * grain)

    return dataclasses.replace(problem, sizes=tuple(map(padded, problem.sizes)))


def row_edges(problem: Problem) -> list[int]:
    return [0, problem.full_extent] if problem.axis else [0, *itertools.accumulate(problem.sizes)]


def resize(template: Program, problem: Problem) -> Program:
    return template if template.problem == problem else _Resized(template, problem)


class _Resized(Program):
    """Its chunks are made on demand, because a fused reduction needs only its template's."""

    _template: Program
    _edges: dict[int, int]

    def __init__(self, template: Program, problem: Problem) -> None:
        kept = ("rank", "elements", "flag_steps", "overlaps", "pushed")
        edges = dict(zip(row_edges(template.problem), row_edges(problem), strict=True))
        vars(self).update({name: getattr(template, name) for name in kept})
        vars(self).update(problem=problem, _template=template, _edges=edges)

    @property
    def template(self) -> Program:
        return self._template

    def _box(self, box: Box) -> Box:
        return Box(self._edges[box.top], self._edges[box.bottom], box.left, box.right)

    def fit(self, chunk: Chunk) -> Chunk:
        (rank, offset, whole, layers, _), layer, box, *rest = chunk
        buffer = Buffer(rank, offset, self._box(whole), layers, whole.rows)
        return Chunk(buffer, layer, self._box(box), *rest)  # type: ignore[arg-type]

    @functools.cached_property
    def staged(self) -> Chunk | None:
        return self._template.staged and self.fit(self._template.staged)

    @functools.cached_property
    def arrivals(self) -> tuple[Chunk, ...]:
        return tuple(map(self.fit, self._template.arrivals))

    @functools.cached_property
    def actions(self) -> tuple[Action, ...]:
        return tuple(
            type(action)(self._box(action.box), *(tuple(map(self.fit, s)) for s in action[1:]))
            for action in self._template.actions
        )
