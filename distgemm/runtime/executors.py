"""The ways to run a program: what each offers the planner, and where it binds a call.

They import their own modules only to bind, so that planning needs neither torch nor a GPU.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..gemms.hopper import choice
from ..gemms.hopper.config import KernelConfig
from ..schedules import SCHEDULES, build_programs
from ..schedules.cost import Engine, predict_fused, predict_stepwise
from ..schedules.program import Chunking, Product, Program
from ..schedules.resizing import resize, template_for
from .task import Option, Plan, Setting, Task

if TYPE_CHECKING:
    from ..comm.transport import Round, Transport
    from ..spec.frame import Frame
    from ..spec.matrices import Matrices, Multiply

_ADDED_BYTES_PER_SM = 9e9  # a second, by the warps that add while the others multiply
_TILINGS_TRIED = 4

# Many ranks cut the matrix finely as it is, and trying every cut for 72 would take seconds.
# But sums and broadcasts overlap only slab by slab.
_MOST_CHUNKS = 128  # for each rank; 8 ranks never have more
_SLABS_ALWAYS_TRIED = {"gather": 1, "scatter": 2, "all-reduce": 4}


class Binding(NamedTuple):
    """What an executor binds with. `multiply` is the backend's local GEMM."""

    frame: "Frame"
    transport: "Transport"
    multiply: "Multiply"
    task: Task
    plan: Plan

    def open(self) -> "Round":
        from ..spec.dtypes import DTYPES

        template = _templates(self.task, self.plan)[self.transport.rank]
        program = resize(template, self.task.problem)
        return self.transport.open(program, DTYPES[self.task.sent_type])


def _templates(task: Task, plan: Plan) -> tuple[Program, ...]:
    problem = template_for(task.problem, task.element_size)
    return build_programs(problem, plan.schedule, plan.chunking)


def _programs(task: Task, schedule: str) -> dict[Chunking, Program]:
    """The busiest rank's, for each way to cut the problem."""
    problem = task.problem
    busiest = problem.sizes.index(max(problem.sizes))
    most_slabs = max(_MOST_CHUNKS // problem.ranks, _SLABS_ALWAYS_TRIED[problem.collective])
    return {
        chunking: build_programs(problem, schedule, chunking)[busiest]
        for chunking in SCHEDULES[problem.collective][schedule].chunkings(problem)
        if chunking.slabs <= most_slabs
    }


class Executor(ABC):
    name: str

    @abstractmethod
    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        """Its ways to run that schedule, which the user may have `named`."""

    def workspace(self, task: Task, plan: Plan) -> int:
        """The bytes of the group's memory that it needs on each rank."""
        return max(program.elements for program in _templates(task, plan)) * task.element_size

    @abstractmethod
    def bind(self, binding: Binding, matrices: "Matrices") -> "Round":
        """Adds the call's steps to the frame."""


class Fused(Executor):
    """One persistent launch covers all of a program's products."""

    name = "fused"

    @staticmethod
    def configs(task: Task, setting: Setting, program: Program) -> list[KernelConfig]:
        """Those worth trying. With none, the program cannot be fused."""
        gathers = task.problem.collective == "gather"
        if not (task.extents and setting.kernels_reach_peers and (gathers or program.overlaps)):
            return []
        shape = task.shape(task.problem.whole)
        configs = setting.family.configs(task.fused_variant, shape, setting.sms)
        return configs[: None if gathers else _TILINGS_TRIED]

    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        programs, machine, best = _programs(task, schedule), setting.machine(task), math.inf
        for config in self.configs(task, setting, next(iter(programs.values()))):
            if choice.estimate(config, task.shape(task.problem.whole), setting.sms) > best:
                break  # it and those after it lose even if they never wait
            engine = _engine(task, config, setting.sms)
            for chunking, program in programs.items():
                seconds = predict_fused(program, machine, engine)
                best = min(best, seconds)
                yield Option(seconds, schedule, chunking, config.tiling, self.name)

    def bind(self, binding: Binding, matrices: "Matrices") -> "Round":
        from . import fused

        assert binding.plan.kernel is not None
        fused.bind(binding.frame, round := binding.open(), binding.plan.kernel, matrices)
        return round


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


class Stepwise(Executor):
    """One action after another, with a local GEMM for each product."""

    name = "stepwise"

    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        programs, machine = _programs(task, schedule), setting.machine(task)
        # A fused gather can use the copy engines too, so it gains nothing from more launches.
        fusing_wins = named or task.problem.collective == "gather"
        if fusing_wins and Fused.configs(task, setting, next(iter(programs.values()))):
            return
        for chunking, program in programs.items():
            if not chunking.pushed and (named or _treats_rows_alike(task, program)):
                seconds = predict_stepwise(
                    program, machine, lambda box: setting.product_seconds(task, box)
                )
                yield Option(seconds, schedule, chunking, None, self.name)

    def bind(self, binding: Binding, matrices: "Matrices") -> "Round":
        from .stepwise import Steps

        Steps(binding.frame, round := binding.open(), binding.multiply, matrices).bind()
        return round


def _treats_rows_alike(task: Task, program: Program) -> bool:
    """Regions of different heights may get kernels that add K in different orders."""
    heights = {action.box.rows for action in program.actions if isinstance(action, Product)}
    if task.gathers_b or not task.extents or heights <= {task.problem.whole.rows}:
        return True
    return len(heights) == 1 and not task.uneven


EXECUTORS = {executor.name: executor for executor in (Stepwise(), Fused())}
