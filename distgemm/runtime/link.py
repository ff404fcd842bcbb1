"""Measures the link between a group's GPUs."""

import contextlib
import hashlib
import itertools
import json
import marshal
from collections.abc import Callable
from pathlib import Path

import torch

from .. import files
from ..comm.device import DeviceTransport
from ..comm.link_check import COLUMNS, FEW_ROWS, only_gather, open_round
from ..comm.transport import Round
from ..cuda.jit import cache_directory
from ..gemms.families import HOPPER
from ..gemms.hopper.tilings import LARGEST_SENT_TILING
from ..schedules.cost import Link
from ..schedules.program import Builder, Copy, Problem, ranks_by_host
from ..spec.epilogue import IDENTITY
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from . import fused

_ROW_BYTES = 2 * COLUMNS
_ALL_ROWS = 8192  # 32 MiB
_ROUND_SECONDS = 20e-6  # three kernels and a flag, whatever they carry
_REPEATS = 5
_DISTURBED = 1.5  # times as long as another measurement, which is more than noise
_HEAD_START_CYCLES = 4_000_000  # lets the host get ahead, so that only the GPU is timed


def _seconds_per_hop(round: Round, run: Callable[[], None], hops: int) -> float:
    """The slowest rank's best."""
    agreement, best = round.transport.agreement, float("inf")
    run()
    for _ in range(_REPEATS):
        agreement.confirm(None)
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        run()
        start.record()
        for _ in range(_REPEATS):
            run()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1e3 / _REPEATS)
    round.release()
    slowest: float = max(map(marshal.loads, agreement.exchange(marshal.dumps(best))))
    return slowest / hops


def _hops(transport: DeviceTransport, across: bool) -> list[list[tuple[int, int]]]:
    """Each step's senders and receivers: a rotation within each host, or one hop to the next."""
    hosts = ranks_by_host(transport.hosts or [0] * transport.size)
    if across:
        routes = itertools.pairwise([*hosts, hosts[0]])
        return [[pair for here, there in routes for pair in zip(here, there, strict=False)]]
    return [
        [
            pair
            for own in hosts
            if own[hop:]
            for pair in zip(own[hop:] + own[:hop], own, strict=True)
        ]
        for hop in range(1, max(map(len, hosts)))
    ]


def _time_copies(transport: DeviceTransport, rows: int, hops: list[list[tuple[int, int]]]) -> float:
    builder = Builder(problem := Problem("gather", (rows,) * transport.size, COLUMNS))
    staged = [
        builder.stage(builder.buffer(r, problem.whole), problem.block(r)) for r in builder.ranks
    ]
    for step, pairs in enumerate(hops):
        for sender, receiver in pairs:
            chunk = builder.chunk(staged[receiver].buffer, 0, staged[sender].box, sender, step)
            builder.add(sender, Copy, chunk.box, [staged[sender]], [chunk])
    program = builder.programs()[transport.rank]
    transport.reserve(2 * program.elements)
    only_gather(frame := Frame(), round := transport.open(program, torch.bfloat16), None)
    return _seconds_per_hop(round, frame.run, len(hops))


def _time_stores(transport: DeviceTransport, rows: int) -> float:
    """A fused scatter with next to nothing to multiply, replayed from a graph."""
    round = open_round(transport, "scatter", rows)
    shapes = (rows * transport.size, 64), (COLUMNS, 64), (rows, COLUMNS)
    a, b, out = (torch.zeros(s, dtype=torch.bfloat16, device=transport.device) for s in shapes)
    fused.bind(frame := Frame(), round, LARGEST_SENT_TILING, Matrices(a, [b.T], [out], IDENTITY))

    def enqueue(stream: int) -> None:
        with transport.streams.using(stream):
            frame.run()

    graph = transport.streams.record(enqueue)
    seconds = _seconds_per_hop(
        round, lambda: graph.replay(transport.gpu.stream()), transport.size - 1
    )
    graph.destroy()
    transport.captured.clear()
    return seconds


def measure_link(transport: DeviceTransport, *, stores: bool, across: bool = False) -> Link:
    """With `stores`, also how fast the Hopper kernel writes into its peers.

    Where there are two classes of link, it is the one within a host unless `across` is given.
    """
    steps, rows = _hops(transport, across), _ALL_ROWS // transport.size
    hops = len(steps)
    small, large = (_time_copies(transport, each, steps) for each in (FEW_ROWS, rows))
    bandwidth = (rows - FEW_ROWS) * _ROW_BYTES / max(large - small, large / 10)
    # A round's own start and end take about as long as two more copies.
    link = Link.nominal(bandwidth, small * hops / (hops + 2))
    if not stores:
        return link
    bare, whole = _time_stores(transport, FEW_ROWS), _time_stores(transport, rows)
    # The sum that follows is no part of the link's time, and plans count it themselves.
    added = (rows - FEW_ROWS) * _ROW_BYTES * (transport.size + 1)
    whole -= added / HOPPER.memory_bandwidth(transport.sms) / hops
    return link._replace(
        store_bandwidth=(rows - FEW_ROWS) * _ROW_BYTES / max(whole - bare, whole / 10),
        store_latency=max(link.store_latency, bare - _ROUND_SECONDS / hops),
    )


def link_of(
    transport: DeviceTransport, gpus: list[str], *, stores: bool = False, across: bool = False
) -> Link:
    """Remembered for these GPUs, so that plans, and with them bits, repeat across jobs.

    Other work on the GPUs can only slow a measurement down, so a far faster one takes its place.
    """
    which = (transport.hosts, across) if transport.hosts else ()
    name = hashlib.sha256(repr((transport.name, gpus, stores, *which)).encode()).hexdigest()[:32]
    path = cache_directory() / "links" / f"{name}.json"
    link = measure_link(transport, stores=stores, across=across)
    if transport.rank == 0:
        size, remembered = _ALL_ROWS // transport.size * _ROW_BYTES, _read(path)
        if remembered and _seconds(remembered, size) < _DISTURBED * _seconds(link, size):
            link = remembered
        else:
            with contextlib.suppress(OSError):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                files.replace(path, files.json_bytes({"version": 1, **link._asdict()}))
    return Link(*marshal.loads(transport.agreement.exchange(marshal.dumps(tuple(link)))[0]))


def _seconds(link: Link, size: int) -> float:
    """Of a copy and a store. Too long a latency gives too high a bandwidth, and here both count."""
    return link.latency + size / link.bandwidth + link.store_latency + size / link.store_bandwidth


def _read(path: Path) -> Link | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        link = Link(*(float(stored[field]) for field in Link._fields))
        if stored["version"] == 1 and min(link) > 0:
            return link
    return None
