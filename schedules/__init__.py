"""Schedules turn a problem into one program for each rank."""

import functools
from collections.abc import Iterator
from typing import Protocol

from . import direct, hierarchical, nccl, one_shot, ring, rotate, sequential, two_shot
from .program import Chunking, Collective, Problem, Program


class Schedule(Protocol):
    def build(self, problem: Problem, chunking: Chunking) -> tuple[Program, ...]: ...

    def chunkings(self, problem: Problem) -> Iterator[Chunking]:
        """The ways of cutting the problem that are worth comparing."""


_FOR_ALL: dict[str, Schedule] = {"sequential": sequential, "hierarchical": hierarchical}
SCHEDULES: dict[Collective, dict[str, Schedule]] = {
    "gather": {"rotate": rotate, **_FOR_ALL},
    "scatter": {"direct": direct, "ring": ring, **_FOR_ALL},
    "all-reduce": {"one-shot": one_shot, "two-shot": two_shot, **_FOR_ALL},
}

# In these, one sum adds all ranks' terms of an element.
_ONE_SUM = ("sequential", "direct", "one-shot", "two-shot")
NOT_INVARIANT = "it adds the ranks' terms in an order of its own, so it cannot be invariant"


def is_invariant(schedule: str, collective: Collective) -> bool:
    return collective == "gather" or schedule in _ONE_SUM


def names_of(collective: Collective) -> list[str]:
    """Every schedule that a call may ask for."""
    return [*SCHEDULES[collective], nccl.NAME]


def schedules_for(collective: Collective, *, hosts: bool, has_nccl: bool) -> list[str]:
    """Those that can run there and differ from each other."""
    names = [name for name in SCHEDULES[collective] if hosts or name != "hierarchical"]
    return names + [nccl.NAME] * has_nccl


def why_only_by_name(schedule: str, problem: Problem, element_size: int) -> str | None:
    """Why `auto` must not take the schedule, if there is a reason."""
    if schedule == nccl.NAME:
        return nccl.why_only_by_name(problem)
    reason = getattr(SCHEDULES[problem.collective][schedule], "why_only_by_name", None)
    if own := reason and reason(problem, element_size):
        return str(own)
    if problem.hosts and schedule != "hierarchical":
        return "it sends each block between two hosts once for each rank there"
    return None


@functools.lru_cache(maxsize=64)
def build_programs(problem: Problem, schedule: str, chunking: Chunking) -> tuple[Program, ...]:
    return SCHEDULES[problem.collective][schedule].build(problem, chunking)
