"""Schedules turn a problem into one program for each rank."""

import functools
from collections.abc import Iterator
from typing import Protocol

from . import direct, one_shot, ring, rotate, sequential, two_shot
from .program import Chunking, Collective, Problem, Program


class Schedule(Protocol):
    def build(self, problem: Problem, chunking: Chunking) -> tuple[Program, ...]: ...

    def chunkings(self, problem: Problem) -> Iterator[Chunking]:
        """The ways of cutting the problem that are worth comparing."""


SCHEDULES: dict[Collective, dict[str, Schedule]] = {
    "gather": {"rotate": rotate, "sequential": sequential},
    "scatter": {"direct": direct, "ring": ring, "sequential": sequential},
    "all-reduce": {"one-shot": one_shot, "two-shot": two_shot, "sequential": sequential},
}

# In these, one sum adds all ranks' terms of an element.
INVARIANT = ("rotate", "sequential", "direct", "one-shot", "two-shot")
NOT_INVARIANT = "it adds the ranks' terms in an order of its own, so it cannot be invariant"


def why_only_by_name(schedule: str, problem: Problem, element_size: int) -> str | None:
    """Why `auto` must not take the schedule, if its module has a reason."""
    reason = getattr(SCHEDULES[problem.collective][schedule], "why_only_by_name", None)
    return reason(problem, element_size) if reason else None


@functools.lru_cache(maxsize=64)
def build_programs(problem: Problem, schedule: str, chunking: Chunking) -> tuple[Program, ...]:
    return SCHEDULES[problem.collective][schedule].build(problem, chunking)
