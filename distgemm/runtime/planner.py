"""Chooses among what the executors offer for a call, from what all ranks have agreed on."""

import functools
from collections.abc import Iterator

from ..gemms.hopper import choice
from ..schedules import SCHEDULES, why_only_by_name
from ..schedules.program import Problem
from ..schedules.resizing import rounded_up
from .executors import EXECUTORS
from .task import Option, Plan, Setting, Task

_GRAIN = 64
_MARGIN_PER_SLAB = 1e-3  # finer chunks must pay for being harder to predict
_FINALISTS = 4


def options_for(task: Task, setting: Setting, schedule: str, *, named: bool) -> Iterator[Option]:
    for executor in EXECUTORS.values():
        yield from executor.options(task, setting, schedule, named)


def cost(option: Option) -> float:
    return option.seconds * (1 + _MARGIN_PER_SLAB * option.chunking.slabs)


def left_out(task: Task) -> dict[str, str]:
    """The schedules that `auto` does not consider, and why."""
    names = SCHEDULES[task.problem.collective]
    reasons = {name: why_only_by_name(name, task.problem, task.element_size) for name in names}
    return {name: reason for name, reason in reasons.items() if reason}


def options(task: Task, setting: Setting, schedule: str = "auto") -> list[Option]:
    """The ways to run the task, fastest first."""
    named, barred = schedule != "auto", left_out(task)
    every = SCHEDULES[task.problem.collective]
    names = [schedule] if named else [name for name in every if name not in barred]
    found = (option for name in names for option in options_for(task, setting, name, named=named))
    return sorted(found, key=cost)


def _in_grains(extent: int) -> int:
    return max(1, extent) if extent <= _GRAIN else -(-extent // _GRAIN) * _GRAIN


def similar(task: Task) -> Task:
    """Similar sizes share a search, so that a changing token count seldom pays for one."""
    problem = task.problem
    largest, breadth = _in_grains(max(problem.sizes)), _in_grains(problem.breadth)
    if problem.axis:
        breadth = rounded_up(breadth)
    else:
        largest = rounded_up(largest)
    return task._replace(
        problem=Problem(problem.collective, (largest,) * problem.ranks, breadth, problem.axis),
        extents=tuple(map(_in_grains, task.extents)),
        uneven=problem.axis == 1 or len({*problem.sizes} - {0}) > 1,
    )


@functools.lru_cache(maxsize=1024)
def _search(task: Task, setting: Setting, schedule: str) -> tuple[list[Option], Option | None]:
    """The best option with each of a few tilings, and the best with another schedule."""
    best, *others = options(task, setting, schedule)
    finalists = {best.kernel: best}
    for option in others if best.kernel else ():
        if option.kernel and option.schedule == best.schedule and len(finalists) < _FINALISTS:
            finalists.setdefault(option.kernel, option)
    rival = next((other for other in others if other.schedule != best.schedule), None)
    return list(finalists.values()), rival


def _refitted(option: Option, task: Task, searched: Task, sms: int) -> Option:
    """Fewer rows may save a wave with one tiling, and none with another."""
    config = choice.config_for(option.kernel, task.fused_variant)
    exact, rounded = (t.shape(t.problem.whole) for t in (task, searched))
    share = choice.estimate(config, exact, sms) / choice.estimate(config, rounded, sms)
    return option._replace(seconds=option.seconds * share)


def plan(task: Task, setting: Setting, schedule: str) -> Plan:
    if task.problem.regathers:  # two matrices of one size share the link
        link = setting.link
        halved = link._replace(
            bandwidth=link.bandwidth / 2, store_bandwidth=link.store_bandwidth / 2
        )
        setting = setting._replace(link=halved)
    searched = similar(task)
    finalists, rival = _search(searched, setting, schedule)
    best, problem = finalists[0], task.problem
    why = f"predicted at {best.seconds * 1e6:.0f} us"
    if schedule != "auto":
        why = f"asked for by name, and {why}"
    elif rival:
        why += f", against {rival.seconds * 1e6:.0f} us for {rival.schedule}"
    spare = (
        searched.problem.sizes[0] - max(problem.sizes),
        searched.problem.breadth - problem.breadth,
    )
    if best.kernel and max(spare) >= _GRAIN and problem.whole.area and min(task.extents) > 0:
        best = min((_refitted(each, task, searched, setting.sms) for each in finalists), key=cost)
        why += ", at a slightly larger size"
    return Plan(
        best.schedule,
        setting.backend,
        setting.transport,
        best.chunking,
        best.kernel,
        best.seconds,
        why,
        best.executor,
    )
