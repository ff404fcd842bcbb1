"""Times contenders against each other.

On a GPU each is captured in a graph. They take turns, round after round, with no pause between.
Under a power limit the clock follows the load with a lag, so each turn begins with untimed calls.
"""

import marshal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...comm.agreement import Agreement

# Takes the call's index, by which it rotates its buffers, and returns its result if it has one.
Contender = Callable[[int], Any]

_GRAPH_SECONDS = 2e-3
_MOST_CALLS_PER_GRAPH = 64
_HOST_BOUND = 16  # an eager call's time over a replayed one's


@dataclass(frozen=True)
class Effort:
    """Calls in each turn. Unless given, they are as many as take `seconds`."""

    iterations: int | None = None
    warmup_iterations: int | None = None
    rounds: int = 5
    seconds: float = 0.06


class Timing(NamedTuple):
    seconds: float  # the median round of the slowest rank
    spread: float  # between that rank's slowest and fastest round, as a share of the median
    result: Any  # of the last timed call


class _Calls:
    """Repeats a contender eagerly, and reads the host's clock."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.result = contender(0)

    def capture(self, seconds: float, effort: Effort) -> None:
        """The CPU has no graphs."""

    def count(self, seconds: float, effort: Effort) -> None:
        automatic = max(1, round(effort.seconds / seconds))
        self.timed = effort.iterations or automatic
        self.untimed = automatic if effort.warmup_iterations is None else effort.warmup_iterations

    def run(self, calls: int) -> int:
        for index in range(calls):
            self.result = self.contender(index)
        return calls

    def time(self, calls: int) -> Callable[[], float]:
        """Returns a function that gives the seconds per call, waiting for them if it must."""
        start = time.perf_counter()
        self.run(calls)
        seconds = (time.perf_counter() - start) / calls
        return lambda: seconds


class _GpuCalls(_Calls):
    _graph: torch.cuda.CUDAGraph | None = None

    def capture(self, seconds: float, effort: Effort) -> None:
        wanted = min(_MOST_CALLS_PER_GRAPH, max(1, round(_GRAPH_SECONDS / seconds)))
        # A given number of iterations is run exactly.
        self._per_graph = max(n for n in range(1, wanted + 1) if (effort.iterations or n) % n == 0)
        self._graph, graph = None, torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.run(self._per_graph)
        finally:
            graph.capture_end()
        self._graph = graph

    def run(self, calls: int) -> int:
        if self._graph is None:
            return super().run(calls)
        replays = -(-calls // self._per_graph)
        for _ in range(replays):
            self._graph.replay()
        return replays * self._per_graph

    def time(self, calls: int) -> Callable[[], float]:
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        made = self.run(calls)
        end.record()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / made

        return read


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    for index in range(rounds):
        yield from names[::-1] if index % 2 else names


def compare(
    contenders: Mapping[str, Contender],
    device: torch.device,
    effort: Effort,
    agreement: Agreement | None = None,
) -> dict[str, Timing]:
    """With an `agreement`, all its ranks call. On a GPU the current stream must allow capture."""

    def from_all(values: list[float]) -> list[list[float]]:
        if agreement is None:
            return [values]
        return [marshal.loads(message) for message in agreement.exchange(marshal.dumps(values))]

    def estimate(each: _Calls) -> float:
        return max(map(min, from_all([each.time(1)() for _ in range(2)])))

    kind = _Calls if device.type == "cpu" else _GpuCalls
    calls = {name: kind(contender) for name, contender in contenders.items()}
    for each in calls.values():
        # Eager calls overstate a short kernel's time, so it is estimated again from the graph.
        each.capture(eager := estimate(each), effort)
        replayed = estimate(each)
        if eager > _HOST_BOUND * replayed:
            # So short a graph would be charged for its launches. cuSPARSELt plans in every call.
            each.capture(max(replayed, eager / _MOST_CALLS_PER_GRAPH), effort)
            replayed = estimate(each)
        each.count(replayed, effort)

    first = next(iter(calls.values()))
    first.run(3 * first.untimed)
    readings: dict[str, list[Callable[[], float]]] = {name: [] for name in calls}
    for name in _turns(list(calls), effort.rounds):
        calls[name].run(calls[name].untimed)
        readings[name].append(calls[name].time(calls[name].timed))

    timings = {}
    for name, each in calls.items():
        ranks = from_all([read() for read in readings[name]])
        rounds = max(ranks, key=statistics.median)
        median = statistics.median(rounds)
        timings[name] = Timing(median, (max(rounds) - min(rounds)) / median, each.result)
    return timings
