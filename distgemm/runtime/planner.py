"""Chooses among what the executors offer for a call, from what all ranks have agreed on."""

import dataclasses
import functools
from collections.abc import Iterator

from ..schedules import NOT_INVARIANT, is_invariant, nccl, schedules_for, why_only_by_name
from ..schedules.resizing import rounded_up
from .executors import EXECUTORS
from .task import Option, Plan, Setting, Task

_GRAIN = 64
_MARGIN_PER_SLAB = 1e-3  # finer chunks must pay for being harder to predict
_FINALISTS = 4


def options_for(task: Task, setting: Setting, schedule: str, *, named: bool) -> Iterator[Option]:
    for executor in EXECUTORS.values():
        if (executor.name == nccl.NAME) == (schedule == nccl.NAME):  # the others need a program
            yield from executor.options(task, setting, schedule, named)


def candidates(task: Task, setting: Setting) -> list[str]:
    problem = task.problem
    return schedules_for(problem.collective, hosts=bool(problem.hosts), has_nccl=setting.has_nccl)


def cost(option: Option) -> float:
    return option.seconds * (1 + _MARGIN_PER_SLAB * option.chunking.slabs)


def left_out(task: Task, setting: Setting) -> dict[str, str]:
    """The schedules that `auto` does not consider, and why."""
    names = candidates(task, setting)
    problem = task.problem
    varying = [n for n in names if task.variant.leaves and not is_invariant(n, problem.collective)]
    if "hierarchical" in varying:  # no other spares the network, so none is barred for it
        problem = dataclasses.replace(problem, hosts=())
    reasons = {name: why_only_by_name(name, problem, task.element_size) for name in names}
    reasons |= dict.fromkeys(varying, NOT_INVARIANT)
    return {name: reason for name, reason in reasons.items() if reason}


def options(task: Task, setting: Setting, schedule: str = "auto") -> list[Option]:
    """The ways to run the task, fastest first."""
    named, barred = schedule != "auto", left_out(task, setting)
    every = candidates(task, setting)
    names = [schedule] if named else [name for name in every if name not in barred]
    found = (option for name in names for option in options_for(task, setting, name, named=named))
    return sorted(found, key=cost)


def _in_grains(extent: int) -> int:
    return max(1, extent) if extent <= _GRAIN else -(-extent // _GRAIN) * _GRAIN


def similar(task: Task) -> Task:
    """Similar sizes share a search, so that a changing token count seldom pays for one."""
    problem = task.problem
    largest, full_extent = _in_grains(max(problem.sizes)), _in_grains(problem.full_extent)
    if problem.axis:
        full_extent = rounded_up(full_extent)
    else:
        largest = rounded_up(largest)
    sizes = (largest,) * problem.ranks
    return task._replace(
        problem=dataclasses.replace(problem, sizes=sizes, full_extent=full_extent, regathers=False),
        extents=tuple(map(_in_grains, task.extents)),
        uneven=problem.axis == 1 or len({*problem.sizes} - {0}) > 1,
    )


@functools.lru_cache(maxsize=1024)
def _search(task: Task, setting: Setting, schedule: str) -> tuple[list[Option], list[Option]]:
    """The best few options of the best executor, and the best with each schedule."""
    best, *others = options(task, setting, schedule)
    finalists = {(best.schedule, best.kernel): best}
    for option in others:
        if option.executor == best.executor and len(finalists) < _FINALISTS:
            finalists.setdefault((option.schedule, option.kernel), option)
    runners_up = {option.schedule: option for option in reversed([best, *others])}
    return list(finalists.values()), sorted(runners_up.values(), key=cost)


def plan(task: Task, setting: Setting, schedule: str) -> Plan:
    if task.problem.regathers:  # two matrices of one size share the link
        link = setting.link
        halved = link._replace(
            bandwidth=link.bandwidth / 2, store_bandwidth=link.store_bandwidth / 2
        )
        network = setting.network and setting.network._replace(
            bandwidth=setting.network.bandwidth / 2
        )
        setting = setting._replace(link=halved, network=network, has_inbox=False)
    searched = similar(task)
    finalists, rivals = _search(searched, setting, schedule)
    refitted = EXECUTORS[finalists[0].executor].refit(finalists, task, searched, setting)
    best = min(refitted, key=cost)
    why = f"predicted at {best.seconds * 1e6:.0f} us"
    if schedule != "auto":
        why = f"asked for by name, and {why}"
    elif rival := next(
        (each for each in (*refitted, *rivals) if each.schedule != best.schedule), None
    ):
        why += f", against {rival.seconds * 1e6:.0f} us for {rival.schedule}"
    return Plan(
        best.schedule,
        setting.backend,
        setting.transport,
        best.chunking,
        best.kernel,
        best.seconds,
        why,
        best.executor,
        task.problem.collective,
    )
