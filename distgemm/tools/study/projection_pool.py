"""Projects many cases in seconds.

A schedule writes a chunk for each slab and pair of ranks, which for 72 ranks takes seconds a case.
So large groups are projected on all cores.
"""

import collections
import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence

from ...runtime.task import Setting
from ...schedules import build_programs
from ...schedules.program import Problem
from ..bench.case import Case
from ..machine import Description
from . import projection
from .results import Outcome

_FEW_RANKS = 8

_Batch = list[tuple[Case, Description, Setting]]


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    gc.disable()  # programs have no cycles, and searching them for some doubles the time


def _project_batch(batch: _Batch) -> list[tuple[Case, Outcome]]:
    outcomes = [(each[0], projection.project(*each)) for each in batch]
    build_programs.cache_clear()  # they are large, and the next batch needs others
    return outcomes


def project_all(cases: Sequence[Case], machine: Description) -> Iterator[tuple[Case, Outcome]]:
    """In any order."""
    batches: dict[Problem, _Batch] = collections.defaultdict(list)  # each shares its programs
    for case in sorted(cases, key=lambda case: -case.ranks):
        setting = projection.setting_on(machine, case)
        batches[projection.problem_played(case)].append((case, machine, setting))
    if all(case.ranks <= _FEW_RANKS for case in cases):
        for batch in batches.values():
            yield from _project_batch(batch)
        return
    processes = min(len(batches), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes, _prepare_process) as pool:
        for outcomes in pool.imap_unordered(_project_batch, batches.values()):
            yield from outcomes
