"""Measures the link between a group's GPUs."""

import contextlib
import hashlib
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
from ..gemms.hopper.tilings import LARGEST_SENT_TILING
from ..schedules.cost import Link
from ..spec.epilogue import IDENTITY
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from . import fused

_ROW_BYTES = 2 * COLUMNS
_ALL_ROWS = 8192  # 32 MiB
_ROUND_SECONDS = 20e-6  # three kernels and a flag, whatever they carry
_REPEATS = 5
_HEAD_START_CYCLES = 4_000_000  # lets the host get ahead, so that only the GPU is timed


def _seconds_per_hop(round: Round, run: Callable[[], None]) -> float:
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
    return slowest / (agreement.size - 1)


def _time_copies(transport: DeviceTransport, rows: int) -> float:
    round = open_round(transport, "gather", rows)
    only_gather(frame := Frame(), round, None)
    return _seconds_per_hop(round, frame.run)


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
    seconds = _seconds_per_hop(round, lambda: graph.replay(transport.gpu.stream()))
    graph.destroy()
    transport.captured.clear()
    return seconds


def measure_link(transport: DeviceTransport, *, stores: bool) -> Link:
    """With `stores`, also how fast the Hopper kernel writes into its peers."""
    hops, rows = transport.size - 1, _ALL_ROWS // transport.size
    small, large = _time_copies(transport, FEW_ROWS), _time_copies(transport, rows)
    bandwidth = (rows - FEW_ROWS) * _ROW_BYTES / max(large - small, large / 10)
    # A round's own start and end take about as long as two more copies.
    link = Link.nominal(bandwidth, small * hops / (hops + 2))
    if not stores:
        return link
    bare, whole = _time_stores(transport, FEW_ROWS), _time_stores(transport, rows)
    return link._replace(
        store_bandwidth=(rows - FEW_ROWS) * _ROW_BYTES / max(whole - bare, whole / 10),
        store_latency=max(link.store_latency, bare - _ROUND_SECONDS / hops),
    )


def link_of(transport: DeviceTransport, gpus: list[str], *, stores: bool) -> Link:
    """Measured once for these GPUs and then remembered: plans, and so bits, repeat across jobs."""
    name = hashlib.sha256(repr((transport.name, gpus, stores)).encode()).hexdigest()[:32]
    path = cache_directory() / "links" / f"{name}.json"
    remembered = transport.agreement.exchange(marshal.dumps(_read(path)))[0]
    if figures := marshal.loads(remembered):
        return Link(*figures)
    link = measure_link(transport, stores=stores)
    if transport.rank == 0:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.replace(path, files.json_bytes({"version": 1, **link._asdict()}))
    return link


def _read(path: Path) -> tuple[float, ...] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        figures = tuple(float(stored[field]) for field in Link._fields)
        if stored["version"] == 1 and min(figures) > 0:
            return figures
    return None
