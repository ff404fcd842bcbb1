"""Hunts races: every schedule, eager and replayed, in random order with random delays.

Operands are small integers, so every result is exact, and they change from call to call, so that
what an earlier call left behind is wrong.
"""

import functools
import marshal
import mmap
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import functional
from ...cuda.arguments import Control
from ...runtime.group import Group
from ...schedules import SCHEDULES, schedules_for
from .report import Finding

# Decoding, ragged with uneven shards, and on a GPU many tiles for each rank.
_SHAPES = [(24, 256, 256), (203, 328, 136), (2048, 2048, 1024)]
_VERSIONS = 3
_DELAYED_SHARE, _LONGEST_DELAY = 0.01, 2e-3
_CYCLES_PER_SECOND = 1.5e9
_CALLS_BETWEEN_LOOKS = 500
_FLAT_BYTES = 32 << 20


class _Form(NamedTuple):
    """Along which dimension, if any, a rank holds only its part of `a`, `b` and the result."""

    operation: Callable[..., torch.Tensor]
    options: dict[str, Any]
    parts: tuple[int | None, int | None, int | None]


_FORMS = {
    "gather": [
        _Form(functional.all_gather_gemm, {}, (0, 1, 1)),
        _Form(functional.all_gather_gemm, {"dim": -1}, (1, 1, 1)),
        _Form(functional.all_gather_gemm, {"gather": "b"}, (0, 1, 0)),
    ],
    "scatter": [
        _Form(functional.gemm_reduce_scatter, {}, (1, 0, 0)),
        _Form(functional.gemm_reduce_scatter, {"dim": -1}, (1, 0, 1)),
    ],
    "all-reduce": [_Form(functional.gemm_all_reduce, {}, (1, 0, None))],
}


class _Trial:
    """One call, with several versions of its operands and of its result."""

    def __init__(
        self, group: Group, form: _Form, schedule: str, wholes: list[list[torch.Tensor]]
    ) -> None:
        (m, k), n = wholes[0][0].shape, wholes[0][1].shape[1]
        options = {**form.options, "schedule": schedule}
        self.name = f"{form.operation.__name__} at {m}x{n}x{k} with {options}"
        self._call = functools.partial(form.operation, group=group, **options)
        self._versions = [
            [
                whole if dim is None else group.shard(whole, dim).clone()
                for whole, dim in zip(version, form.parts, strict=True)
            ]
            for version in wholes
        ]
        self._turn = 0
        # Counted on the device, so that the host can run ahead of it.
        self.wrong = torch.zeros((), dtype=torch.int64, device=group.device)

    def capture(self) -> None:
        self._inputs = [operand.clone() for operand in self._versions[0][:2]]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = self._call(*self._inputs)

    def run(self, *, replay: bool) -> None:
        self._turn += 1
        *operands, expected = self._versions[self._turn % _VERSIONS]
        if replay:
            for captured, operand in zip(self._inputs, operands, strict=True):
                captured.copy_(operand)
            self._graph.replay()
        result = self._output if replay else self._call(*operands)
        self.wrong += (result != expected).sum()


def _trials(group: Group) -> Iterator[_Trial]:
    generator, transport = torch.Generator().manual_seed(0), group.runtime.transport
    for m, n, k in _SHAPES[: None if group.device.type == "cuda" else -1]:
        wholes = []
        for _ in range(_VERSIONS):
            a, weight = (
                torch.randint(-1, 2, (rows, k), generator=generator).to(group.device, torch.float32)
                for rows in (m, n)
            )
            wholes.append([whole.bfloat16() for whole in (a, weight.T, a @ weight.T)])
        for collective in SCHEDULES:
            schedules = schedules_for(
                collective, hosts=bool(transport.hosts), has_nccl="nccl" in transport.name
            )
            for form in _FORMS[collective]:
                yield from (_Trial(group, form, schedule, wholes) for schedule in schedules)
                yield _Trial(group, form, "auto", wholes)  # the only way to the low-latency kernel


def _wind_counters(group: Group, calls_left: int) -> None:
    """Sets the host's and the device's count that many calls before they wrap around."""
    transport = group.runtime.transport
    group.synchronize()
    transport.agreement.confirm(None)
    # By an even step, because the board's two slots must go on taking turns.
    transport.agreement.sequence += (-calls_left - transport.agreement.sequence) % (1 << 32) & ~1
    if transport.gpu is not None:
        transport.memory.view(torch.int32)[Control.round.offset // 4] = -calls_left


def _delay(group: Group, dice: random.Random) -> None:
    """Every rank throws the same dice."""
    if dice.random() >= _DELAYED_SHARE:
        return
    late, seconds = dice.randrange(group.size), dice.uniform(0, _LONGEST_DELAY)
    on_device = dice.random() < 0.5 and group.device.type == "cuda"
    if late == group.rank and on_device:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))  # type: ignore[no-untyped-call]
    elif late == group.rank:
        time.sleep(seconds)


def memory_in_use(group: Group) -> int:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    on_gpu = group.device.type == "cuda"
    reserved = torch.cuda.memory_reserved(group.device) if on_gpu else 0
    return resident + reserved + group.runtime.transport.capacity


def _first_mistake(group: Group, trials: list[_Trial]) -> str | None:
    group.synchronize()
    counts = torch.stack([trial.wrong for trial in trials]).tolist()
    own = next(
        (f"{n} wrong elements in {t.name}" for n, t in zip(counts, trials, strict=True) if n), ""
    )
    everyone = enumerate(group.runtime.agreement.exchange(own.encode()))
    return next((f"rank {rank} got {text.decode()}" for rank, text in everyone if text), None)


def soak(group: Group, operations: int) -> Iterator[Finding]:
    on_gpu, dice, plans = group.device.type == "cuda", random.Random(0), {}
    trials = list(_trials(group))
    for trial in trials:
        for _ in range(2):  # the second call builds the graph of its copies
            trial.run(replay=False)
        plans[trial.name] = str(group.last_plan)
        if on_gpu:
            trial.capture()
            trial.run(replay=True)
    _wind_counters(group, operations // 4)

    done, start, settled = 0, time.monotonic(), None
    while not (mistake := _first_mistake(group, trials)) and done < operations:
        if settled is None and done >= operations // 5:
            settled = memory_in_use(group)
        for _ in range(min(_CALLS_BETWEEN_LOOKS, -(-operations // 5), operations - done)):
            _delay(group, dice)
            dice.choice(trials).run(replay=dice.random() < 0.5 and on_gpu)
            done += 1
    if mistake:
        advice = "Do not trust results from this set-up, and please report it."
        yield Finding("FAILED", f"within {done:,} operations, {mistake}", advice, plans)
        return

    grown = memory_in_use(group) - (settled or memory_in_use(group))
    grown = max(map(marshal.loads, group.runtime.agreement.exchange(marshal.dumps(grown))))
    yield Finding(
        "ok",
        f"{done:,} operations of {len(trials)} kinds{', eager and replayed,' * on_gpu} "
        f"were exact in {time.monotonic() - start:.0f} s; memory grew by {grown / 2**20:.1f} MiB",
        details=plans,
    )
    if grown > _FLAT_BYTES:
        yield Finding("FAILED", "memory did not stay flat", "This is a leak: please report it.")
