"""What the planner is asked, and what it answers. Needs no torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..gemms.families import CROWDED, FAMILIES, Family
from ..gemms.hopper.choice import Shape, memory_bandwidth
from ..gemms.hopper.config import Tiling, Variant
from ..schedules.cost import SMS_FOR_COPIES, Link, Machine
from ..schedules.program import Box, Chunking, Problem

_LEAD_BYTES = 128  # at least, of scales in each gathered row of FP8


class Task(NamedTuple):
    """A call, as far as its speed depends on it.

    `extents` are the GEMM's other dimensions on the busiest rank: in a gather the width of each
    operand that stays put, otherwise the local K. A plain collective has none. `variant.output` is
    what the GEMM stores.
    """

    problem: Problem
    extents: tuple[int, ...]
    variant: Variant
    gathers_b: bool = False
    uneven: bool = False  # if `problem` has been rounded: whether the real blocks differ
    fusable: bool = True
    keeps_nans: bool = True  # whether a plain gather must keep the bits of each NaN

    @property
    def sent_type(self) -> str:
        if self.problem.collective != "gather":
            return self.variant.output
        return "bfloat16" if self.variant.scaled else self.variant.dtype  # FP8 travels in pairs

    @property
    def element_size(self) -> int:
        return 4 if self.sent_type == "float32" else 2

    @property
    def fused_variant(self) -> Variant:
        gathers = self.problem.collective == "gather"
        return self.variant._replace(role="gather" if gathers else "scatter")

    def on_hosts(self, hosts: tuple[int, ...]) -> "Task":
        if not hosts:
            return self
        variant = self.variant
        # A plain reduction sends its terms as they are, but a host's sum of them could overflow.
        if variant.output == "float16" and not self.extents:
            variant = variant._replace(output="float32")
        return self._replace(problem=replace(self.problem, hosts=hosts), variant=variant)

    def shape(self, box: Box) -> Shape:
        """The GEMM of a product with that box."""
        if self.problem.collective != "gather":
            return Shape(box.rows, (box.columns,), self.extents[0])
        depth = max(1, 2 * box.columns - _LEAD_BYTES) if self.variant.scaled else box.columns
        if self.gathers_b:
            return Shape(self.extents[0], (box.rows,), depth)
        return Shape(box.rows, self.extents, depth)


class Setting(NamedTuple):
    """What a group runs a call on."""

    backend: str
    transport: str
    link: Link
    sms: int
    has_inbox: bool = True  # if its kernels reach the peers at all
    network: Link | None = None  # between hosts, if `link` is only within one
    hosts: tuple[int, ...] = ()  # as in a Problem
    shares_gpus: bool = False

    @property
    def family(self) -> Family:
        return (CROWDED if self.shares_gpus else FAMILIES)[self.backend]

    @property
    def has_nccl(self) -> bool:
        return self.transport.endswith("nccl")

    @property
    def kernels_reach_peers(self) -> bool:
        """Beside NCCL nothing may even spin, because its kernels need SMs."""
        return self.sms > 0 and not self.has_nccl

    def machine(self, task: Task) -> Machine:
        bandwidth = self.family.memory_bandwidth(self.sms)
        launch = self.family.launch_seconds
        machine = Machine(self.link, bandwidth, launch, task.element_size, self.network)
        if not self.shares_gpus or self.has_nccl:
            return machine
        # All ranks' copies read and write by those few SMs.
        limit = memory_bandwidth(SMS_FOR_COPIES) / 2 / task.problem.ranks
        return machine._replace(bandwidth_beside_gemm=limit)

    def product_seconds(self, task: Task, box: Box) -> float:
        if not task.extents:
            return 0
        return self.family.estimate(task.variant, task.shape(box), self.sms)


class Option(NamedTuple):
    seconds: float
    schedule: str
    chunking: Chunking
    kernel: Tiling | None  # of the one fused launch
    executor: str


def describe_launches(executor: str, kernel: Tiling | None) -> str:
    if executor == "low-latency":
        return "a whole GEMM and the low-latency kernel"
    if executor == "nccl":
        return "a whole GEMM and NCCL's collective"
    return f"one launch with tiles of {kernel}" if kernel else "a launch for each region"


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
    executor: str = "stepwise"
    collective: str | None = None  # "gather", "scatter" or "all-reduce"; experts have none

    def __str__(self) -> str:
        return (
            f"{self.schedule} in {self.chunking}, {describe_launches(self.executor, self.kernel)}, "
            f"on the {self.backend} backend over {self.transport}: {self.why}"
        )
