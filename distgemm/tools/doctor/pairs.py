"""Sends a pattern from each rank to each other one, reads it back, and times the copy."""

import itertools
import marshal
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...comm.link_check import COLUMNS, describe_loss, only_gather, pattern
from ...comm.topology import Topology
from ...comm.transport import Round, Transport
from ...runtime.group import Group
from ...schedules.program import Builder, Copy, Problem, Program
from ...spec.frame import Frame
from ..terminal import table
from .report import Finding

_ROWS = {"cuda": 1 << 15, "cpu": 1 << 10}  # 128 and 4 MiB
_TIMED_COPIES = 8
_SLOWEST_NVLINK = 100e9
_LARGEST_TABLE = 16


class Pair(NamedTuple):
    sender: int
    receiver: int
    wrong_elements: int
    bytes_per_second: float


def _one_copy(ranks: int, sender: int, receiver: int, rows: int) -> Sequence[Program]:
    problem = Problem("gather", tuple(rows * (rank == sender) for rank in range(ranks)), COLUMNS)
    builder, box = Builder(problem), problem.whole
    staged = builder.stage(builder.buffer(sender, box), box)
    chunk = builder.chunk(builder.buffer(receiver, box), 0, box, sender, 0)
    builder.add(sender, Copy, box, [staged], [chunk])
    return builder.programs()


def _try_pair(transport: Transport, sender: int, receiver: int) -> Pair:
    agreement, rank, rows = transport.agreement, transport.rank, _ROWS[transport.device.type]
    programs = _one_copy(transport.size, sender, receiver, rows)
    transport.reserve(2 * programs[sender].elements)
    values = pattern(sender * transport.size + receiver, rows, transport.device)
    checked, timed = (transport.open(programs[rank], torch.bfloat16) for _ in range(2))

    def send(round: Round, times: int, shard: torch.Tensor | None) -> float:
        only_gather(frame := Frame(), round, shard)
        start = time.perf_counter()
        for _ in range(times):
            agreement.exchange(b"")
            frame.run()
        transport.drain()
        return (time.perf_counter() - start) / times

    send(checked, 1, values)
    wrong = sum(int((checked.view(chunk) != values).sum()) for chunk in checked.program.arrivals)
    seconds = min(send(timed, _TIMED_COPIES, None) for _ in range(2))
    checked.release()
    timed.release()
    seen = agreement.exchange(marshal.dumps((wrong, values.nbytes / seconds)))[receiver]
    return Pair(sender, receiver, *marshal.loads(seen))


def check_pairs(group: Group, topology: Topology) -> Iterator[Finding]:
    transport = group.runtime.transport
    with transport.current():
        pairs = [
            _try_pair(transport, *pair) for pair in itertools.permutations(range(group.size), 2)
        ]
    if not pairs:
        return
    damaged = [pair for pair in pairs if pair.wrong_elements]
    speeds = [pair.bytes_per_second / 1e9 for pair in pairs]
    summary = f"{len(pairs) - len(damaged)} of {len(pairs)} patterns came back whole, "
    summary += f"at {min(speeds):.1f} to {max(speeds):.1f} GB/s"
    if group.size <= _LARGEST_TABLE:
        summary += _table(pairs, group.size)
    details = [pair._asdict() for pair in pairs]
    if damaged:
        advice = (
            f"Do not compute on these links: {describe_loss(*damaged[0][:2])}. On NVLink, see "
            "`nvidia-smi nvlink -e` and the kernel log's Xid messages."
        )
        yield Finding("FAILED", summary, advice, details)
        return
    yield Finding("ok", summary, details=details)
    if topology.gpus and not topology.shares_gpus:
        yield from judge_speeds(pairs, [site.host for site in topology.sites])


def _table(pairs: Sequence[Pair], ranks: int) -> str:
    cells = {
        pair[:2]: "WRONG" if pair.wrong_elements else f"{pair.bytes_per_second / 1e9:.1f}"
        for pair in pairs
    }
    rows = [
        {"from \\ to": str(sender)} | {str(to): cells.get((sender, to), "-") for to in range(ranks)}
        for sender in range(ranks)
    ]
    return f"\n{table(rows, rows[0])}"


def judge_speeds(pairs: Sequence[Pair], hosts: Sequence[str]) -> Iterator[Finding]:
    """Pairs are compared with their like: within a host, or between two."""
    for within in (True, False):
        alike = [pair for pair in pairs if (hosts[pair.sender] == hosts[pair.receiver]) == within]
        if not alike:
            continue
        usual = statistics.median(pair.bytes_per_second for pair in alike)
        if slow := [pair for pair in alike if pair.bytes_per_second < usual / 2]:
            names = ", ".join(f"{pair.sender} to {pair.receiver}" for pair in slow[:8])
            yield Finding(
                "warning",
                f"{len(slow)} links have under half the usual {usual / 1e9:.4g} GB/s: {names}",
                "The slowest link sets every operation's pace. Stop other work on these GPUs, "
                "and look for links that are down with `nvidia-smi nvlink -s` or `ibstat`.",
            )
        if within and usual < _SLOWEST_NVLINK:
            yield Finding(
                "warning",
                f"{usual / 1e9:.4g} GB/s within a host is too slow for NVLink",
                "Only very large GEMMs can hide such a link. If the machine has NVLink, see "
                "`nvidia-smi topo -m`, and whether the fabric manager is running.",
            )
