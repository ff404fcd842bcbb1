"""The ways to run a program: what each offers the planner, and where it binds a call.

They import their own modules only to bind, so that planning needs neither torch nor a GPU.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..gemms.families import FAMILIES, Config, persistent
from ..gemms.hopper import choice
from ..schedules import SCHEDULES, build_programs, inbox, nccl
from ..schedules.cost import Engine, predict_fused, predict_stepwise
from ..schedules.program import Chunking, Product, Program
from ..schedules.resizing import resize, template_for
from .task import Option, Plan, Setting, Task

if TYPE_CHECKING:
    from ..comm.transport import Round, Transport
    from ..spec.frame import Frame
    from ..spec.matrices import Matrices, Multiply

_ADDED_BYTES_PER_SM = 9e9  # a second, by the warps that add while the others multiply
_SECONDS_PER_REREAD_ELEMENT = 0.8e-15  # for each SM, since few of them leave the memory idle
_REREADING_BANDWIDTH = 2.8e12  # an H100's, so that a plan suits the slower memory too
_CACHED_BYTES = 25 << 20  # half of L2, since both halves keep what all SMs read
# Of the time that a tiling loses alone. It moves more bytes through L2, which transfers use too.
_SLOW_TILING_INTERFERENCE, _SLOW_TILING_BESIDE_PUSHES = 0.25, 1
_TILINGS_TRIED = 4
_SPARE_ROWS = 64  # for each rank; fewer seldom change the best tiling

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
    sms: int  # that all ranks have
    has_clusters: bool  # all of them

    def open(self) -> "Round":
        from ..spec.dtypes import DTYPES

        template = _templates(self.task, self.plan)[self.transport.rank]
        program = resize(template, self.task.problem)
        return self.transport.open(program, DTYPES[self.task.sent_type])


def _templates(task: Task, plan: Plan) -> tuple[Program, ...]:
    problem = template_for(task.problem, task.element_size)
    return build_programs(problem, plan.schedule, plan.chunking)


def _busiest(programs: tuple[Program, ...]) -> Program:
    problem = programs[0].problem
    if not problem.hosts:
        return programs[problem.sizes.index(max(problem.sizes))]

    def crossing(program: Program) -> int:
        chunks = program.arrivals if problem.collective == "gather" else program.departures
        return sum(chunk.box.area for chunk in chunks if problem.crosses(chunk))

    return max(programs, key=crossing)


def _programs(task: Task, schedule: str) -> dict[Chunking, Program]:
    """The busiest rank's, for each way to cut the problem."""
    problem = task.problem
    most_slabs = max(_MOST_CHUNKS // problem.ranks, _SLABS_ALWAYS_TRIED[problem.collective])
    return {
        chunking: _busiest(build_programs(problem, schedule, chunking))
        for chunking in SCHEDULES[problem.collective][schedule].chunkings(problem)
        if chunking.slabs <= most_slabs
    }


class Executor(ABC):
    name: str

    @abstractmethod
    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        """Its ways to run that schedule, which the user may have `named`."""

    def refit(
        self, options: list[Option], task: Task, searched: Task, setting: Setting
    ) -> list[Option]:
        """Its options for the larger task that was `searched`, with their times for this one."""
        return options

    def workspace(self, task: Task, plan: Plan) -> int:
        """The bytes of the group's memory that it needs on each rank."""
        return max(program.elements for program in _templates(task, plan)) * task.element_size

    @abstractmethod
    def bind(self, binding: Binding, matrices: "Matrices") -> "Round | None":
        """Adds the call's steps to the frame. Returns the round that it opened, if any."""


class Fused(Executor):
    """One persistent launch covers all of a program's products."""

    name = "fused"

    @staticmethod
    def configs(task: Task, setting: Setting, program: Program) -> Sequence[Config]:
        """Those worth trying. With none, the program cannot be fused."""
        gathers = task.problem.collective == "gather"
        if not (task.extents and task.fusable and setting.kernels_reach_peers):
            return []
        if not (gathers or program.overlaps):
            return []
        shape = task.shape(task.problem.whole)
        configs = setting.family.configs(task.fused_variant, shape, setting.sms)
        return configs[: None if gathers else _TILINGS_TRIED]

    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        programs, machine, best = _programs(task, schedule), setting.machine(task), math.inf
        fastest = math.inf
        for config in self.configs(task, setting, next(iter(programs.values()))):
            family = persistent(setting.family)
            alone = family.seconds(config, task.shape(task.problem.whole), setting.sms)
            if alone > best:
                break  # it and those after it lose even if they never wait
            engine, fastest = _engine(task, config, setting), min(fastest, alone)
            for chunking, program in programs.items():
                seconds = predict_fused(program, machine, engine)
                share = _SLOW_TILING_BESIDE_PUSHES if program.pushed else _SLOW_TILING_INTERFERENCE
                seconds += share * (alone - fastest)
                if program.pushed and not family.has_spare_warps:  # it pushes before it multiplies
                    pushed = sum(chunk.box.area for chunk in program.copies) * task.element_size
                    seconds += pushed / setting.link.store_bandwidth
                best = min(best, seconds)
                yield Option(seconds, schedule, chunking, config.tiling, self.name)

    def refit(
        self, options: list[Option], task: Task, searched: Task, setting: Setting
    ) -> list[Option]:
        """Fewer rows may save a wave with one tiling, and none with another."""
        exact, rounded = (each.shape(each.problem.whole) for each in (task, searched))
        spare = searched.problem.whole.rows - task.problem.whole.rows
        if spare < _SPARE_ROWS * task.problem.ranks or not (
            task.problem.whole.area and all(task.extents)
        ):
            return options

        def refitted(option: Option) -> Option:
            assert option.kernel is not None
            family = persistent(setting.family)
            config = family.config(option.kernel, task.fused_variant)
            times = [family.seconds(config, shape, setting.sms) for shape in (exact, rounded)]
            return option._replace(seconds=option.seconds * times[0] / times[1])

        return [*map(refitted, options)]

    def bind(self, binding: Binding, matrices: "Matrices") -> "Round":
        from . import fused

        assert binding.plan.kernel is not None
        round, family = binding.open(), persistent(FAMILIES[binding.plan.backend])
        fused.bind(binding.frame, round, binding.plan.kernel, matrices, family)
        return round


def _engine(task: Task, config: Config, setting: Setting) -> Engine:
    family, sms = persistent(setting.family), setting.sms
    grid = config.grid(choice.cluster_count(config.tiling, sms))
    height, width = grid.height, grid.width
    if task.gathers_b:
        height, width = width, height
    timing = family.timing(config, shape := task.shape(task.problem.whole), sms)
    column_bytes = shape.depth * (1 if task.variant.scaled else 2) * (1 + task.variant.gated)
    columns = shape.rows if task.gathers_b else sum(shape.columns)
    # Without spare warps, next to nothing is added before the GEMM has ended.
    keeps_up = family.has_spare_warps or task.problem.collective == "gather"
    return Engine(
        height,
        width,
        sum(-(-extent // width) for extent in task.extents),
        grid.clusters,
        timing.tile,
        timing.last_epilogue,
        timing.slowdown,
        _ADDED_BYTES_PER_SM * sms if keeps_up else 1,
        _SECONDS_PER_REREAD_ELEMENT * sms * shape.depth,
        column_bytes / _REREADING_BANDWIDTH if columns * column_bytes > _CACHED_BYTES else 0,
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


class LowLatency(Executor):
    """A whole local GEMM, and one kernel whose data needs no meeting or flag. For few tokens."""

    name = "low-latency"

    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        problem, size = task.problem, task.element_size
        mode = inbox.MODE_OF.get((problem.collective, schedule))
        if named or mode is None or not (setting.kernels_reach_peers and setting.has_inbox):
            return
        if problem.axis or not 1 < problem.ranks <= inbox.MOST_RANKS:
            return
        # Its marker is a NaN, which only floating-point numbers can do without.
        if mode == "gather" and (task.variant.scaled or (task.keeps_nans and not task.extents)):
            return
        if inbox.layout_of(problem, mode, size).used_bytes <= inbox.HALF_BYTES:
            seconds = inbox.predict(problem, mode, size, setting.link, setting.sms)
            seconds += setting.product_seconds(task, problem.whole)
            yield Option(seconds, schedule, Chunking(), None, self.name)

    def refit(
        self, options: list[Option], task: Task, searched: Task, setting: Setting
    ) -> list[Option]:
        """Only real rows are sent, which matters with fewer tokens than ranks."""

        def sending(each: Task, option: Option) -> float:
            mode = inbox.MODE_OF[each.problem.collective, option.schedule]
            return inbox.predict(each.problem, mode, each.element_size, setting.link, setting.sms)

        saved = [sending(searched, option) - sending(task, option) for option in options]
        return [o._replace(seconds=o.seconds - s) for o, s in zip(options, saved, strict=True)]

    def workspace(self, task: Task, plan: Plan) -> int:
        return 0

    def bind(self, binding: Binding, matrices: "Matrices") -> None:
        from . import low_latency

        mode = inbox.MODE_OF[binding.task.problem.collective, binding.plan.schedule]
        low_latency.bind(binding, mode, matrices)


class Nccl(Executor):
    """A whole local GEMM, and one of NCCL's own collectives."""

    name = nccl.NAME

    def options(self, task: Task, setting: Setting, schedule: str, named: bool) -> Iterator[Option]:
        seconds = nccl.predict(task.problem, setting.machine(task))
        seconds += setting.product_seconds(task, task.problem.whole)
        yield Option(seconds, schedule, Chunking(), None, self.name)

    def workspace(self, task: Task, plan: Plan) -> int:
        return nccl.slot_elements(task.problem) * task.problem.ranks * task.element_size

    def bind(self, binding: Binding, matrices: "Matrices") -> "Round":
        from . import collectives

        return collectives.bind(binding, matrices)


EXECUTORS = {executor.name: executor for executor in (Stepwise(), Fused(), LowLatency(), Nccl())}
