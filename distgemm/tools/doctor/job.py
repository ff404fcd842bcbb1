"""What each rank of the doctor does."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import launch
from ...comm.failure import Cause
from ...errors import DistGemmError, PeerTimeout
from ...runtime.group import Group, init
from . import layout
from .backends import check_backends
from .overlap import check_overlap
from .pairs import check_pairs
from .rates import describe_machine
from .report import Finding, Report
from .soak import soak

_REPORTING_SECONDS = 30  # beyond the timeout, for a released rank to say what it saw


def examine(report: Report, operations: int, timeout: float, machine: Path | None) -> None:
    """All ranks call. It stops at the first check that raises, which ends the group."""
    with contextlib.ExitStack() as stack:
        report.begin("ranks")
        try:
            # Apart from the group, so that ranks can still talk once that has failed.
            world = launch.connect(timeout=timeout)
            stack.callback(world.close)
            group = init(timeout=timeout)
        except (launch.LaunchError, DistGemmError, ValueError) as error:
            _fail_alone(report, "ranks", error)
            return
        stack.enter_context(contextlib.suppress(DistGemmError))  # reported by then
        stack.enter_context(group)
        topology = layout.discover(group)
        checks: dict[str, Callable[[], Iterator[Finding]]] = {
            "ranks": lambda: layout.check_ranks(group),
            "topology": lambda: layout.check_topology(group, topology),
            "links": lambda: check_pairs(group, topology),
            "backends": lambda: check_backends(group, topology),
            "overlap": lambda: check_overlap(group),
            "races": lambda: soak(group, operations),
        }
        if machine is not None:
            checks["machine"] = lambda: describe_machine(group, topology, machine)
        for name, check in checks.items():
            if not _run(name, check, group, world, report):
                return


def _run(
    name: str,
    check: Callable[[], Iterator[Finding]],
    group: Group,
    world: launch.World,
    report: Report,
) -> bool:
    """Says whether no rank raised."""
    agreement, trace, own = group.runtime.agreement, "", None
    try:
        report.run(name, check())
    except Exception as error:
        trace, own = traceback.format_exc(), error
        agreement.poison(Cause.RAISED, group.rank)
    try:
        everyone = world.exchange(trace.encode(), agreement.timeout + _REPORTING_SECONDS)
    except launch.LaunchError as error:
        _fail_alone(report, name, own or error)
        return False
    traces = {rank: text.decode() for rank, text in enumerate(everyone) if text}
    if traces:
        # The others only saw the group fail.
        rank = min(traces, key=lambda rank: "can no longer be used" in traces[rank])
        summary = f"rank {rank}: {traces[rank].splitlines()[-1]}"
        report.add(name, _failure(own, summary, traces))
    return not traces


def _fail_alone(report: Report, name: str, error: Exception) -> None:
    """The first rank, which keeps the report, may never hear of this."""
    report.add(name, _failure(error, str(error), traceback.format_exception(error)))
    if report.path is None:
        sys.stderr.write(f"distgemm: rank {launch.launched_rank()}: {error}\n")


def _failure(error: Exception | None, summary: str, details: object = None) -> Finding:
    advice = "If that does not say what to change, please report it."
    if isinstance(error, PeerTimeout | launch.RanksAbsent):
        advice = (
            "Look for that rank's own error above, and for other work on its GPU. If it was only "
            "slow, as when it compiles on a busy host, raise --timeout."
        )
    return Finding("FAILED", summary, advice, details)
