"""Predicts how long a program takes, by playing it through on one rank.

The other ranks are taken to be its mirror image: what it receives at a step arrives when what it
sends at that step has left.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .program import Box, Chunk, Copy, Problem, Product, Program, Sum
from .tiles import lay_tiles


class Link(NamedTuple):
    """Bytes a second one way, and the seconds that each chunk adds, flag included."""

    bandwidth: float  # by copy engine
    latency: float
    store_bandwidth: float  # by a kernel's own stores
    store_latency: float

    @classmethod
    def nominal(cls, bandwidth: float, latency: float) -> "Link":
        """Where only copies are known. Stores are taken to be a little slower, with no set-up."""
        return cls(bandwidth, latency, 0.9 * bandwidth, latency / 10)


# A peer copy between H100s, as published. The latency is an assumption.
NVLINK = Link.nominal(370e9, 5e-6)

CPU_LINK = Link.nominal(1e10, 2e-5)
NCCL_SMS = 8  # which the GEMM leaves to NCCL's kernels
SMS_FOR_COPIES = 4  # which ranks that share a GPU leave, because there copies run as kernels

_FLAG_SHARE = 0.4  # of a copy's latency
_PUSH_INTERFERENCE = 3  # times what it would take to read the pushed bytes
_ADDING_INTERFERENCE = 0.5  # the same for the bytes of the sums that spare warps add
_SUM_DELAY = 2  # launches: claiming a piece, waiting for its chunks and raising its flags
_PUSH_DELAY = 2  # launches: claiming, loading and fencing a piece


class Machine(NamedTuple):
    link: Link
    memory_bandwidth: float  # bytes a second
    launch: float  # seconds between two kernels that depend on each other
    element_size: int  # of what is sent
    network: Link | None = None  # between hosts, if `link` is only within one
    bandwidth_beside_gemm: float = math.inf  # of copies that get only the SMs that it leaves


class Engine(NamedTuple):
    """A persistent kernel: `workers` take the tiles in turn.

    In a gather, a tile is `height` gathered rows, and there are `repeats` of each such tile.
    """

    height: int
    width: int
    repeats: int
    workers: int
    tile_seconds: float
    last_epilogue: float
    slowdown: float  # if it never waits, by the power limit
    background_bandwidth: float  # bytes a second that it can add while it multiplies
    line_seconds: float = 0  # that a wave loses for each further row or column that it reads
    column_seconds: float = 0  # in which memory supplies a column, if L2 cannot keep them all

    def streaming(self, rows: int, columns: int, meanwhile: float = 0) -> "Engine":
        """Within a product of that size. With few rows, each wave reads many columns anew."""
        read = min(columns, self.workers * self.width / -(-rows // self.height))
        supplying = read * self.column_seconds + meanwhile
        return self._replace(tile_seconds=longest(self.tile_seconds, supplying))

    def computing(self, tiles: int) -> float:
        return -(-tiles // self.workers) * self.tile_seconds


class _Wire:
    """The rank's outgoing link, which serves one transfer after another."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.free = 0.0
        self._steps: list[int] = []
        self._left: list[float] = []

    def store(self, elements: int, ready: float, *, ends_chunk: bool) -> float:
        link = self._machine.link
        seconds = elements * self._machine.element_size / link.store_bandwidth
        begin = self.free if self.free > ready else ready
        self.free = begin + seconds + link.store_latency * ends_chunk
        return self.free

    def copy(self, chunk: Chunk, ready: float) -> None:
        link = self._machine.link
        seconds = chunk.box.area * self._machine.element_size / link.bandwidth
        self.free = max(self.free, ready) + seconds + link.latency * (1 - _FLAG_SHARE)

    def flag(self, batch: list[Chunk]) -> None:
        """The copied chunks' flags rise together."""
        self.free += min(2, len(batch)) * _FLAG_SHARE * self._machine.link.latency
        self._record(batch)

    def push(self, chunk: Chunk, ready: float, most_bandwidth: float) -> None:
        slowest = (
            max(self.free, ready) + chunk.box.area * self._machine.element_size / most_bandwidth
        )
        self.free = max(slowest, self.store(chunk.box.area, ready, ends_chunk=True))
        self._record([chunk])

    def _record(self, batch: list[Chunk]) -> None:
        for chunk in batch:
            index = bisect.bisect(self._steps, chunk.step)
            self._steps.insert(index, chunk.step)
            self._left.insert(index, self.free)

    def arrival(self, chunk: Chunk) -> float:
        index = bisect.bisect(self._steps, chunk.step)
        return self._left[index - 1] if index and chunk.travels else 0.0


class _TwoWires(_Wire):
    """The link within the host and the network, which work side by side."""

    def __init__(self, machine: Machine, network: Link, problem: Problem) -> None:
        super().__init__(machine)
        self._problem = problem
        self._wires = _Wire(machine), _Wire(machine._replace(link=network))

    def copy(self, chunk: Chunk, ready: float) -> None:
        problem, (_, network) = self._problem, self._wires
        if problem.collective == "gather" and not (problem.block(chunk.sender) & chunk.box).area:
            ready = max(ready, network.free)  # its sender is a relay
        wire = self._wires[problem.crosses(chunk)]
        wire.copy(chunk, ready)
        wire.flag([chunk])
        self.free = max(self.free, wire.free)

    def flag(self, batch: list[Chunk]) -> None:
        """Beside NCCL each flag rises with its chunk."""

    def arrival(self, chunk: Chunk) -> float:
        return self._wires[self._problem.crosses(chunk)].arrival(chunk)


def longest(*times: Any) -> Any:
    """A maximum with a soft corner: limits that are close get in each other's way."""
    return sum([time**8 for time in times]) ** (1 / 8)


def _crossing(program: Program, machine: Machine) -> float:
    """What it costs to hand work to the stream of copies, or to take it back."""
    return machine.launch * (3 if program.overlaps else 1)


def _start(program: Program, machine: Machine, pushing: float = 0) -> tuple[float, _Wire]:
    """When the shard is staged and the ranks have met; and the link, with a gather's copies.

    `pushing` is how many bytes a second the kernel could push.
    """
    if program.overlaps:
        bandwidth = min(machine.link.bandwidth, machine.bandwidth_beside_gemm)
        machine = machine._replace(link=machine.link._replace(bandwidth=bandwidth))
    staged = program.staged.box.area * machine.element_size if program.staged else 0
    start, wire = machine.launch + 2 * staged / machine.memory_bandwidth, _Wire(machine)
    if program.problem.hosts and machine.network:
        wire = _TwoWires(machine, machine.network, program.problem)
    if program.staged:
        for batch in program.batches(sorted(program.arrivals, key=lambda chunk: chunk.step)):
            if program.pushed and pushing:
                wire.push(batch[0], start + _PUSH_DELAY * machine.launch, pushing)
            else:
                for chunk in batch:
                    wire.copy(chunk, start + _crossing(program, machine))
                wire.flag(batch)
    return start, wire


def _bytes_touched(action: Sum, machine: Machine, copies: int = 1) -> int:
    return (action.reads[0].buffer.layers + copies) * action.box.area * machine.element_size


def predict_stepwise(
    program: Program, machine: Machine, product_seconds: Callable[[Box], float]
) -> float:
    """Each action is a launch of its own, and copies run beside them."""
    now, wire = _start(program, machine)
    batches = program.batches_by_last_step()
    for action in program.actions:
        if isinstance(action, Copy):
            continue
        now = max([now, *map(wire.arrival, action.reads)]) + machine.launch
        if isinstance(action, Product):
            now += product_seconds(action.box)
        else:
            now += _bytes_touched(action, machine) / machine.memory_bandwidth
        for chunk in action.writes:
            if chunk.travels:
                wire.copy(chunk, now + _crossing(program, machine))
                if chunk.step in batches:
                    wire.flag(batches[chunk.step])
    return max(now, wire.free) + machine.launch + _crossing(program, machine)


def predict_fused(program: Program, machine: Machine, engine: Engine) -> float:
    """One launch covers all products."""
    play = _play_gather if program.problem.collective == "gather" else _play_reduction
    seconds, computing, adding = play(program, machine, engine)
    # A kernel that waits has power to spare, so it is slowed down less.
    slowed = (engine.slowdown - 1) * computing * min(1, (computing + adding) / seconds) ** 2
    if program.pushed:  # the pushes and the GEMM get in each other's way
        pushed = sum(chunk.box.area for chunk in program.copies) * machine.element_size
        slowed += _PUSH_INTERFERENCE * pushed / machine.memory_bandwidth
    elif program.staged:
        slowed += _crossing(program, machine)
    return seconds + slowed + machine.launch


class _Played(NamedTuple):
    end: float
    computing: float  # by the busiest worker
    adding: float = 0  # if the sums ran alone


# Many tilings have one height, and a gather's tiles differ in nothing else.
_lay_rows = functools.lru_cache(maxsize=64)(lay_tiles)


def _play_gather(program: Program, machine: Machine, engine: Engine) -> _Played:
    busy = min(1, -(-program.problem.whole.rows // engine.height) * engine.repeats / engine.workers)
    start, wire = _start(program, machine, busy * engine.background_bandwidth / 2)
    depth = program.problem.whole.columns
    free, tiles = [start if program.overlaps else wire.free] * engine.workers, 0
    chunks, groups = _lay_rows(program, engine.height, depth)
    arrivals, lefts = [*map(wire.arrival, chunks)], [chunk.box.left for chunk in chunks]
    turns = itertools.cycle(range(engine.workers))
    for group in filter(None, groups):
        rows, columns = len(group) * engine.height, engine.repeats * engine.width
        seconds, earliest_ends = engine.streaming(rows, columns).tile_seconds, []
        for parts in group.values():
            # A tile cannot end before each chunk has arrived and the K from there on is done.
            origin = lefts[parts[0][0]]
            ends = [
                arrivals[index]
                + engine.tile_seconds * (1 - (lefts[index] - origin) % depth / depth)
                for index, _ in parts
            ]
            earliest_ends.append(max(ends))
        tiles += len(group) * engine.repeats
        for earliest_end, turn in zip(earliest_ends * engine.repeats, turns, strict=False):
            end = free[turn] + seconds
            free[turn] = end if end > earliest_end else earliest_end
    return _Played(max(max(free) + engine.last_epilogue, wire.free), engine.computing(tiles))


def _in_waves(program: Program, machine: Machine, engine: Engine) -> Engine:
    """A wave stays within few products. Unless they make it square, it reads more from memory."""
    first = next((each.box for each in program.actions if isinstance(each, Product)), None)
    if first is None or not first.area:
        return engine
    whole, area = program.problem.whole, engine.workers * engine.height * engine.width

    def lines(rows: int, columns: int) -> float:
        height = min(whole.rows, max(min(rows, area**0.5), area / columns))
        return float(height + min(columns, area / height))

    extra = lines(max(first.rows, engine.height), first.columns) - lines(whole.rows, whole.columns)
    engine = engine._replace(tile_seconds=engine.tile_seconds + max(0, extra) * engine.line_seconds)
    # As many partial sums as the wave sends arrive meanwhile, and are read again.
    arriving = 2 * min(area, whole.area) * machine.element_size / machine.memory_bandwidth
    return engine.streaming(first.rows, first.columns, arriving)


def _play_reduction(program: Program, machine: Machine, engine: Engine) -> _Played:
    engine = _in_waves(program, machine, engine)
    start, wire = _start(program, machine)
    sums = [action for action in program.actions if isinstance(action, Sum)][::-1]
    sent_at = {chunk.step: chunk for chunk in program.departures}
    written: dict[Chunk, float] = {}
    adders_free, interference = start, 0.0

    def alone(action: Sum) -> float:
        """The peers' totals land in this rank's memory, as its own do in theirs."""
        return _bytes_touched(action, machine, len(action.writes) or 1) / machine.memory_bandwidth

    adding = sum(map(alone, sums))

    def complete(chunk: Chunk, elements: int, ready: float) -> float:
        landed = wire.store(elements, ready, ends_chunk=True) if chunk.travels else ready
        written[chunk] = landed + machine.launch
        return landed

    def ready_time(action: Sum) -> float:
        mirrors = (sent_at.get(chunk.step) if chunk.travels else chunk for chunk in action.reads)
        return max(written.get(chunk, float("inf")) if chunk else 0.0 for chunk in mirrors)

    def add_next(begin: float, bandwidth: float) -> float:
        action = sums.pop()
        end = (
            begin
            + _SUM_DELAY * machine.launch
            + alone(action) * machine.memory_bandwidth / bandwidth
        )
        return max([end, *(complete(chunk, chunk.box.area, begin) for chunk in action.writes)])

    chunks, groups = lay_tiles(program, engine.height, engine.width)
    tiles = [parts for group in groups for parts in group.values()]
    unsent, travels = [chunk.box.area for chunk in chunks], [chunk.travels for chunk in chunks]
    free, drained = [start] * engine.workers, [start] * engine.workers
    # Most of a search is spent here, so the usual path avoids calls to `max`.
    for parts, turn in zip(tiles, itertools.cycle(range(engine.workers))):
        # A worker holds one finished tile while it multiplies the next.
        end = free[turn] + engine.tile_seconds
        staged = free[turn] = drained[turn] = end if end > drained[turn] else drained[turn]
        while turn == 0 and sums and (begin := max(adders_free, ready_time(sums[-1]))) < staged:
            interference += alone(sums[-1])
            adders_free = add_next(begin, engine.background_bandwidth)
        for index, elements in parts:
            unsent[index] -= elements
            if not unsent[index]:
                drained[turn] = max(drained[turn], complete(chunks[index], elements, staged))
            elif travels[index]:
                drained[turn] = wire.store(elements, staged, ends_chunk=False)
    # Once the GEMM has ended, every SM adds.
    now = max(max(drained), max(free) + _ADDING_INTERFERENCE * interference)
    now += engine.last_epilogue + machine.launch
    now += max(0.0, adders_free - now) * engine.background_bandwidth / machine.memory_bandwidth
    while sums:
        now = add_next(max(now, ready_time(sums[-1])), machine.memory_bandwidth)
    return _Played(max(now, wire.free + machine.launch), engine.computing(len(tiles)), adding)
