"""Chooses a call's schedule, chunking and tiling together, from what all ranks have agreed on."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..gemms.hopper import choice
from ..gemms.hopper.choice import Shape
from ..gemms.hopper.config import KernelConfig, Tiling, Variant
from ..schedules import SCHEDULES, build_programs
from ..schedules.cost import Engine, Link, Machine, predict_fused, predict_stepwise
from ..schedules.program import Box, Chunking, Problem

_LAUNCH_SECONDS = 2.5e-6
_ADDED_BYTES_PER_SM = 9e9  # a second, by the warps that add while the others multiply
_TILINGS_TRIED = 4
_ONE_SHOT_BYTES = 64 << 20
_BUCKET = 64
_LEAD_BYTES = 128  # at least, of scales in each gathered row of FP8
_MARGIN_PER_SLAB = 1e-3  # finer chunks must pay for being harder to predict
NCCL_SMS = 8  # which the GEMM leaves to NCCL's kernels

# Many ranks cut the matrix finely as it is, and trying every cut for 72 would take seconds.
# But sums and broadcasts overlap only slab by slab.
_MOST_CHUNKS = 128  # for each rank; 8 ranks never have more
_SLABS_ALWAYS_TRIED = {"gather": 1, "scatter": 2, "all-reduce": 4}

# Rough rates of the libraries behind the stepwise backends. They only rank schedules.
_FLOPS_PER_SM, _FP32_FLOPS_PER_SM = 5e12, 4e11
_CPU_FLOPS, _CPU_MEMORY_BANDWIDTH, _CPU_CALL_SECONDS = 8e10, 1e10, 3e-5
CPU_LINK = Link.nominal(1e10, 2e-5)


class Setting(NamedTuple):
    """What a group runs a call on."""

    backend: str
    transport: str
    link: Link
    sms: int


class Task(NamedTuple):
    """A call, as far as its speed depends on it.

    `extents` are the GEMM's other dimensions on the busiest rank: in a gather the width of each
    operand that stays put, otherwise the local K. `variant.output` is what the GEMM stores.
    """

    problem: Problem
    extents: tuple[int, ...]
    variant: Variant
    gathers_b: bool = False

    @property
    def sent_type(self) -> str:
        if self.problem.collective != "gather":
            return self.variant.output
        return "bfloat16" if self.variant.scaled else self.variant.dtype  # FP8 travels in pairs

    @property
    def element_size(self) -> int:
        return 4 if self.sent_type == "float32" else 2

    def shape(self, box: Box) -> Shape:
        """The GEMM of a product with that box."""
        if self.problem.collective != "gather":
            return Shape(box.rows, (box.columns,), self.extents[0])
        depth = max(1, 2 * box.columns - _LEAD_BYTES) if self.variant.scaled else box.columns
        if self.gathers_b:
            return Shape(self.extents[0], (box.rows,), depth)
        return Shape(box.rows, self.extents, depth)


class Option(NamedTuple):
    seconds: float
    schedule: str
    chunking: Chunking
    kernel: Tiling | None  # of the one fused launch


@dataclass(frozen=True)
class Plan:
    """What ran, and why. `kernel` is the fused launch's tiling, if there was one."""

    schedule: str
    backend: str
    transport: str
    chunking: Chunking
    kernel: Tiling | None
    predicted_seconds: float
    why: str

    def __str__(self) -> str:
        kernel = (
            f", one launch with tiles of {self.kernel}"
            if self.kernel
            else ", a launch for each region"
        )
        return (
            f"{self.schedule} in {self.chunking}{kernel}, on the {self.backend} backend "
            f"over {self.transport}: {self.why}"
        )


def machine_for(task: Task, setting: Setting) -> Machine:
    if setting.backend == "cpu":
        return Machine(setting.link, _CPU_MEMORY_BANDWIDTH, _CPU_CALL_SECONDS, task.element_size)
    bandwidth = choice.memory_bandwidth(setting.sms)
    return Machine(setting.link, bandwidth, _LAUNCH_SECONDS, task.element_size)


@functools.lru_cache(maxsize=64)
def product_seconds(task: Task, setting: Setting, shape: Shape) -> float:
    if setting.backend == "hopper":
        best = choice.ranked(task.variant, shape, setting.sms)[0]
        return choice.estimate(best, shape, setting.sms)
    per_sm = _FP32_FLOPS_PER_SM if task.variant.dtype == "float32" else _FLOPS_PER_SM
    rate = _CPU_FLOPS if setting.backend == "cpu" else setting.sms * per_sm
    columns = sum(shape.columns)
    traffic = task.element_size * shape.depth * (shape.rows + columns)
    return (
        2 * shape.rows * columns * shape.depth / rate
        + traffic / machine_for(task, setting).memory_bandwidth
    )


def _engine(task: Task, config: KernelConfig, sms: int) -> Engine:
    shape, (height, width) = task.shape(task.problem.whole), choice.cluster_tile(config)
    if task.gathers_b:
        height, width = width, height
    timing = choice.Timing(config, shape, sms)
    return Engine(
        height,
        width,
        sum(-(-extent // width) for extent in task.extents),
        choice.cluster_count(config.tiling, sms),
        timing.tile,
        timing.last_epilogue,
        timing.slowdown,
        _ADDED_BYTES_PER_SM * sms,
    )


def options_for(
    task: Task, setting: Setting, schedule: str, *, must_fuse: bool
) -> Iterator[Option]:
    problem, machine = task.problem, machine_for(task, setting)
    busiest = problem.sizes.index(max(problem.sizes))
    most_slabs = max(_MOST_CHUNKS // problem.ranks, _SLABS_ALWAYS_TRIED[problem.collective])
    programs = {
        chunking: build_programs(problem, schedule, chunking)[busiest]
        for chunking in SCHEDULES[problem.collective][schedule].chunkings(problem)
        if chunking.slabs <= most_slabs
    }
    gathers = problem.collective == "gather"
    # NCCL's kernels need SMs, so nothing may spin beside them.
    fusable = setting.backend == "hopper" and setting.transport != "nccl"
    fusable &= gathers or schedule != "sequential"
    # A fused gather can use the copy engines too, so it gains nothing from more launches.
    if not (fusable and (must_fuse or gathers)):
        for chunking, program in programs.items():
            if chunking.pushed:
                continue
            seconds = predict_stepwise(
                program, machine, lambda box: product_seconds(task, setting, task.shape(box))
            )
            yield Option(seconds, schedule, chunking, None)
    if not fusable:
        return
    shape, best = task.shape(problem.whole), math.inf
    variant = task.variant._replace(role="gather" if gathers else "scatter")
    for config in choice.ranked(variant, shape, setting.sms)[: None if gathers else _TILINGS_TRIED]:
        if choice.estimate(config, shape, setting.sms) > best:
            break  # it and those after it lose even if they never wait
        engine = _engine(task, config, setting.sms)
        for chunking, program in programs.items():
            seconds = predict_fused(program, machine, engine)
            best = min(best, seconds)
            yield Option(seconds, schedule, chunking, config.tiling)


def merit(option: Option) -> float:
    """Lower is better."""
    return option.seconds * (1 + _MARGIN_PER_SLAB * option.chunking.slabs)


def options(task: Task, setting: Setting, schedule: str = "auto") -> list[Option]:
    """The ways to run the task, fastest first. A named schedule is fused if it can be."""
    named = schedule != "auto"
    names = [schedule] if named else eligible(task)
    found = (options_for(task, setting, name, must_fuse=named) for name in names)
    return sorted(itertools.chain(*found), key=merit)


def eligible(task: Task) -> list[str]:
    """The schedules that `auto` considers."""
    problem = task.problem
    names = list(SCHEDULES[problem.collective])
    if "ring" in names and task.sent_type != "float32":
        names.remove("ring")  # it would round at every hop
    if (
        "one-shot" in names
        and problem.ranks * problem.whole.area * task.element_size > _ONE_SHOT_BYTES
    ):
        names.remove("one-shot")  # it holds the whole matrix once for each rank
    return names


def _rounded_up(extent: int) -> int:
    return max(1, extent) if extent <= _BUCKET else -(-extent // _BUCKET) * _BUCKET


def similar(task: Task) -> Task:
    """Similar sizes share a plan, so that a changing token count seldom pays for a search."""
    problem = task.problem
    sizes = (_rounded_up(max(problem.sizes)),) * problem.ranks
    return task._replace(
        problem=Problem(problem.collective, sizes, _rounded_up(problem.breadth), problem.axis),
        extents=tuple(map(_rounded_up, task.extents)),
    )


def plan(task: Task, setting: Setting, schedule: str) -> Plan:
    if task.problem.regathers:  # two matrices of one size share the link
        link = setting.link
        halved = link._replace(
            bandwidth=link.bandwidth / 2, store_bandwidth=link.store_bandwidth / 2
        )
        setting = setting._replace(link=halved)
    return _plan(similar(task), setting, schedule)


@functools.lru_cache(maxsize=4096)
def _plan(task: Task, setting: Setting, schedule: str) -> Plan:
    best, *others = options(task, setting, schedule)
    why = f"predicted at {best.seconds * 1e6:.0f} us"
    if schedule != "auto":
        why = f"asked for by name, and {why}"
    elif rival := next((other for other in others if other.schedule != best.schedule), None):
        why += f", against {rival.seconds * 1e6:.0f} us for {rival.schedule}"
    return Plan(
        best.schedule,
        setting.backend,
        setting.transport,
        best.chunking,
        best.kernel,
        best.seconds,
        why,
    )
