"""Checks that need GPU ranks. It runs the sections of operations.py too, in the same way."""

import random
import time

import pytest
import torch

import distgemm as dg
from distgemm.gemms.ampere import config as ampere
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.schedules.program import Chunking
from tests.exact import (
    assert_exact,
    check_all_reduce,
    check_gather,
    check_gather_b,
    check_scatter,
    forcing,
    lopsided,
    product,
)
from tests.programs import encoded_operations, experts, operations
from tests.programs.operations import ALL_REDUCES, GATHERS, SCATTERS


def tilings_of(group, role):
    if group.runtime.backend == "ampere":
        return ampere.TILINGS
    return [config.tiling for config in configs_for(Variant(role=role))]


def tilings(group, numbers):
    """Every configuration serves the distributed operations."""
    shape, n = (700, 1096), 1000
    sizes = lopsided(shape[0], group.size)
    for tiling in tilings_of(group, "gather"):
        with forcing(group, Chunking(2, range(1, 2)), tiling):
            check_gather(group, numbers, shape, n, sizes=sizes, schedule="rotate")
            check_gather(group, numbers, shape, n, dim=-1, schedule="rotate")
            check_gather_b(group, numbers, shape, n, schedule="rotate")
        with forcing(group, Chunking(2, pushed=True), tiling):
            check_gather(group, numbers, (700, 1099), n, sizes=sizes, schedule="rotate")
            check_gather_b(group, numbers, shape, n, schedule="rotate")
    for tiling in tilings_of(group, "scatter"):
        with forcing(group, Chunking(2), tiling):
            check_scatter(group, numbers, shape, n, sizes=sizes, schedule="direct")
            check_all_reduce(group, numbers, shape, n, schedule="two-shot")


def ampere_refusals(group, numbers):
    """What its kernel lacks is an error on every rank, after which the group still works."""
    a, weight = numbers(16, 128), numbers(128, 128)
    calls = {
        "dtype float32": (a.float(), weight.float().T, {}),
        "dtype float8_e4m3fn": (dg.quantize(a), dg.quantize(weight).mT, {}),
        "sparse weights": (a, dg.sparsify(torch.zeros_like(weight)), {}),
        "invariant=True": (a, weight.T, {"invariant": True}),
    }
    for operation in (dg.all_gather_gemm, dg.gemm_reduce_scatter, dg.gemm_all_reduce):
        for lacked, (left, right, keywords) in calls.items():
            with pytest.raises(TypeError, match=f"{lacked}, which the ampere backend does not"):
                operation(left, right, group, **keywords)
    for check, schedule in [(check_gather, "rotate"), (check_scatter, "direct")]:
        check(group, numbers, (300, 128), 136, dtype=torch.float16, schedule=schedule)
        assert group.size == 1 or group.last_plan.executor == "fused"
    check_all_reduce(group, numbers, (50, 128), 128, dtype=torch.float16)


def repeats(group, numbers):
    """From its second time on, a call takes a short cut and replays its copies from a graph."""
    for _ in range(3):
        for section in (operations.epilogues, operations.lists, operations.layouts):
            section(group, numbers)
    a, b = numbers(3 * group.size, 64), numbers(64, 64).T
    for first in (1, 5):
        sizes = torch.tensor([first, 6 - first] + [3] * (group.size - 2))
        assert (
            len(dg.gemm_reduce_scatter(a, b, group, sizes=sizes, schedule="direct"))
            == sizes[group.rank]
        )
    # Only some ranks repeat themselves.
    for extra in (0, 0, 8, 0):
        sizes = [16] * (group.size - 1) + [16 + extra]
        check_gather(group, numbers, (sum(sizes), 64), 64, sizes=sizes, schedule="rotate")


class Layer:
    """Operands that stay in place, so that a graph can be replayed with new values in them."""

    def __init__(self, group, numbers, rows, width):
        self.group, self.numbers = group, numbers
        self.x, self.weight = numbers(rows, width), numbers(width, width)
        self.wrong = torch.zeros((), dtype=torch.int64, device=group.device)

    def refresh(self):
        for tensor in (self.x, self.weight):
            tensor.copy_(self.numbers(*tensor.shape))

    def gather(self, schedule="auto"):
        shard = self.group.shard
        return dg.all_gather_gemm(
            shard(self.x), shard(self.weight).T, self.group, schedule=schedule
        )

    def _along_k(self):
        return self.group.shard(self.x, 1), self.group.shard(self.weight, 1).T, self.group

    def scatter(self, schedule="auto"):
        return dg.gemm_reduce_scatter(*self._along_k(), schedule=schedule)

    def all_reduce(self, schedule="auto"):
        return dg.gemm_all_reduce(*self._along_k(), schedule=schedule)

    def count_wrong(self, gathered=(), scattered=(), reduced=()):
        """Counts on the device, so that the host can run ahead of it."""
        total, shard = product(self.x, self.weight.T), self.group.shard
        for results, expected in [
            (gathered, shard(total, 1)),
            (scattered, shard(total)),
            (reduced, total),
        ]:
            for result in results:
                self.wrong += (result != expected).sum()


def delay_someone(group, dice, longest=2e-3):
    late, on_host, share = dice.randrange(4 * group.size), dice.random() < 0.5, dice.random()
    if late == group.rank and on_host:
        time.sleep(longest * share)
    elif late == group.rank:
        torch.cuda._sleep(int(1e9 * longest * share))


def thousand_calls(group, numbers):
    layer, dice = Layer(group, numbers, 1000, 768), random.Random(0)
    for _ in range(1000):
        layer.refresh()
        delay_someone(group, dice)
        gathered = layer.gather("rotate")
        delay_someone(group, dice)
        layer.count_wrong([gathered], [layer.scatter("direct")])
    assert layer.wrong.item() == 0


def copied_and_pushed(group, numbers):
    """The planner would pick only one of the two ways to send a shard of this size."""
    layer, dice = Layer(group, numbers, 1000, 768), random.Random(3)
    for pushed in (False, True):
        with forcing(group, Chunking(2, pushed=pushed)):
            for _ in range(200):
                layer.refresh()
                delay_someone(group, dice)
                layer.count_wrong([layer.gather("rotate")])
    assert layer.wrong.item() == 0


def graphs(group, numbers, replays=20):
    layer, dice = Layer(group, numbers, 200, 384), random.Random(1)

    def every_schedule():
        return (
            [layer.gather(schedule) for schedule in GATHERS],
            [layer.scatter(schedule) for schedule in SCATTERS],
            [layer.all_reduce(schedule) for schedule in ALL_REDUCES],
        )

    first = every_schedule()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = every_schedule()
    graph.replay()
    for eager, replayed in zip(first, results, strict=True):
        assert all(map(torch.equal, eager, replayed))
    # Memory grows after the capture, and what the graph refers to must stay where it is.
    check_gather(group, numbers, (40_000, 1024), 64)
    sentinel = torch.full((1 << 20,), 7, device=group.device)
    for index in range(replays):
        layer.refresh()
        delay_someone(group, dice)
        graph.replay()
        layer.count_wrong(*results)
        if index % 4 == 0:
            layer.count_wrong(*every_schedule())
    assert layer.wrong.item() == 0
    assert_exact(sentinel, torch.full_like(sentinel, 7))


def two_streams(group, numbers, rounds=30, longest_delay=2e-3):
    first, second = (Layer(group, numbers, 1000, 768) for _ in range(2))
    streams, dice = (torch.cuda.Stream(), torch.cuda.Stream()), random.Random(2)
    torch.cuda.synchronize()
    for turn in range(rounds):
        # At this size `auto` takes the low-latency kernel, and a named schedule never does.
        gather, scatter = ("auto", "rotate")[turn % 2], ("auto", "direct")[turn // 2 % 2]
        with torch.cuda.stream(streams[0]):
            first.refresh()
            delay_someone(group, dice, longest_delay)
            first.count_wrong(gathered=[first.gather(gather)])
        with torch.cuda.stream(streams[1]):
            second.refresh()
            delay_someone(group, dice, longest_delay)
            second.count_wrong(scattered=[second.scatter(scatter)])
    torch.cuda.synchronize()
    assert first.wrong.item() == second.wrong.item() == 0


SECTIONS = [
    *operations.SECTIONS,
    tilings,
    repeats,
    thousand_calls,
    copied_and_pushed,
    graphs,
    two_streams,
]

if __name__ == "__main__":
    encoded = [*encoded_operations.SECTIONS, encoded_operations.encoded_tilings]
    operations.main([*SECTIONS, *encoded, *experts.SECTIONS, ampere_refusals])
