"""What each rank of a benchmark does: join, measure every case, and on rank 0 report."""

import contextlib
import dataclasses
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ...errors import DistGemmError
from ...runtime.group import Group, init
from ..terminal import progress
from . import report
from .case import ONE_RANK_RIGS, Case
from .measure import Measurement, measure
from .timeline import percentage
from .timing import Effort
from .trace import trace

if TYPE_CHECKING:
    from ...comm.communicator import Communicator

# Neither runs into a power limit, so their turns can be short.
_SHORT_TURN_SECONDS = 0.01


@dataclasses.dataclass(frozen=True)
class Bench:
    """A group that is ready to measure. `setting` is what the results were measured on."""

    group: Group
    effort: Effort
    communicator: "Communicator | None"
    setting: dict[str, object]

    def measure(self, case: Case) -> Measurement:
        return measure(case, self.group, self.effort, self.communicator)

    def free_memory(self) -> None:
        if self.group.device.type == "cuda":
            torch.cuda.empty_cache()  # the graphs' pools


@contextlib.contextmanager
def open_bench(ranks: int, effort: Effort, rig: str | None, backend: str | None) -> Iterator[Bench]:
    """`ranks` is how many a rig imitates. Otherwise they are the launcher's."""
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(_open_group(ranks, rig, backend))
        if rig == "mps" and not group.runtime.shares_gpus:
            raise ValueError("--rig mps needs several ranks on one GPU; leave --rig out")
        rig = rig or ("mps" if group.runtime.shares_gpus else "none")
        communicator = None
        if group.device.type == "cuda" and rig in ("none", "mps"):
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))  # type: ignore[no-untyped-call]
            if group.size > 1 and (rig == "none" or "nccl" in group.runtime.transport.name):
                from ...comm.communicator import Communicator, leave
                from ...cuda.driver import get_device

                communicator = Communicator(group.runtime.agreement, get_device(group.device.index))
                stack.callback(leave, [communicator], abort=False)
        if rig in ("scaled", "mps") and effort.seconds == Effort.seconds:
            effort = dataclasses.replace(effort, seconds=_SHORT_TURN_SECONDS)
        yield Bench(group, effort, communicator, _describe(group, rig, effort))


def run(
    cases: Sequence[Case],
    effort: Effort,
    rig: str | None,
    backend: str | None,
    json: Path | None,
    trace_file: Path | None = None,
) -> bool:
    """Returns whether every result was right."""
    with open_bench(cases[0].ranks, effort, rig, backend) as bench:
        group, setting = bench.group, bench.setting
        measurements: list[Measurement] = []
        try:
            for case in progress(cases, "Measuring", quiet=group.rank != 0):
                measurements.append(bench.measure(case))
                bench.free_memory()
        finally:  # what was measured before a failure is still worth having
            if group.rank == 0 and measurements:
                report.print_tables(measurements, setting)
                if json is not None:
                    report.save_json(json, measurements, setting)
        if trace_file is not None:
            shares = trace(cases[0], group, setting, trace_file)
            if group.rank == 0:
                listed = ", ".join(map(percentage, shares))
                print(f"\nTime spent waiting, by rank: {listed}. The timeline is {trace_file}")
        group.runtime.agreement.confirm(None)  # a launcher ends all ranks when one exits in error
    return not any(measurement.wrong_elements for measurement in measurements)


def _open_group(
    ranks: int, rig: str | None, backend: str | None
) -> contextlib.AbstractContextManager[Group]:
    if rig not in ONE_RANK_RIGS:
        return init(backend=backend)
    if not torch.cuda.is_available() or backend == "cpu":
        raise DistGemmError(f"--rig {rig} needs a CUDA GPU and a backend for it")
    from .rigs import open_rig

    return open_rig(rig, ranks, backend)


def _describe(group: Group, rig: str, effort: Effort) -> dict[str, object]:
    on_gpu, runtime = group.device.type == "cuda", group.runtime
    return {
        "hardware": torch.cuda.get_device_name(group.device)
        if on_gpu
        else f"{platform.machine()} CPU",
        "rig": rig,
        "ranks": group.size,
        "transport": runtime.transport.name,
        "link": runtime.link._asdict() if on_gpu and group.size > 1 else None,
        "torch": torch.__version__,
        "effort": dataclasses.asdict(effort),
    }
