"""Chooses a tiling for any shape, from a model of the kernel's time. Needs no GPU.

A GEMM takes about the longest of three times: its busiest SM's at full clock, that of streaming its
operands from memory, and that in which the power limit supplies its energy. Small tiles can also
run into L2's bandwidth, or wait for memory. The constants were fitted to timings on an H200.
"""

import functools
import math
from typing import NamedTuple

from ...schedules.tiles import TILE_K
from ...spec.activations import ACTIVATIONS
from .config import KernelConfig, Tiling, Variant

LARGEST_SENT_TILING = Tiling(128, 256, 2)

TILINGS = (
    LARGEST_SENT_TILING,
    Tiling(128, 256, 1, 2),
    Tiling(128, 256),
    Tiling(256, 192, 1, 2),
    Tiling(256, 160, 1, 2),
    Tiling(128, 224, 2),
    Tiling(128, 160, 1, 2),
    Tiling(128, 160, 2),
    Tiling(128, 192, 2, pingpong=True),
    Tiling(128, 128, 2, pingpong=True),
    Tiling(128, 128),
    Tiling(128, 112, 2),
    Tiling(128, 112, 1, 2),
    Tiling(128, 96, 1, 2),
    Tiling(128, 80, 2),
    Tiling(128, 64),
    Tiling(192, 112, 1, 2),
    Tiling(192, 96, 1, 2),
    Tiling(192, 64, 1, 2),
    Tiling(192, 64, splits=2),
    Tiling(128, 112, splits=2),
    Tiling(128, 96, splits=2),
    Tiling(128, 80, splits=2),
    Tiling(128, 64, splits=2),
    Tiling(128, 48, splits=2),
    Tiling(128, 64, splits=4),
    Tiling(64, 128),
    Tiling(64, 64),
    Tiling(64, 112, splits=2),
    Tiling(64, 64, splits=2),
    Tiling(64, 48, splits=2),
    Tiling(64, 64, splits=4),
    Tiling(64, 48, splits=4),
)

# FP8 pauses at every step, which needs both warpgroups at work and registers for partial sums.
_FP8_TILINGS = (
    *(tiling for tiling in TILINGS if not tiling.pingpong and tiling.tile_m < 192),
    Tiling(128, 192, 2),
    Tiling(128, 128, 2),
)
# With scales to wait for as well, these tiles measured faster without a cluster.
_BLOCK_SCALED_TILINGS = (
    *(tiling for tiling in _FP8_TILINGS if tiling.tile_n not in (160, 224)),
    Tiling(128, 224),
    Tiling(128, 160),
)
_SPARSE_TILINGS = (
    Tiling(192, 256, 2),
    Tiling(192, 256, 1, 2),
    Tiling(256, 128, 1, 2),
    Tiling(256, 128, 2),
    Tiling(128, 256, 2),
    Tiling(128, 256),
    Tiling(128, 128),
    Tiling(128, 64),
    Tiling(64, 128),
    Tiling(64, 64),
)
_TILINGS_BY_FORM = {
    "dense": TILINGS,
    "scaled": _FP8_TILINGS,
    "block-scaled": _BLOCK_SCALED_TILINGS,
    "sparse": _SPARSE_TILINGS,
}

_LAUNCH_SECONDS = 1.9e-6
_MEMORY_BANDWIDTH, _L2_BANDWIDTH = 4.7e12, 9e12
_SATURATING_SHARE = 0.9  # of the SMs, which it takes to reach the memory's bandwidth
_COPYING_BANDWIDTH = 3.9e12  # with reads and writes mixed
_CLOCK = 1.755e9
_FLOPS_PER_CLOCK = 4096 / 0.98  # of one SM
_TMA_BYTES_PER_CLOCK = 85  # into one SM
_LOADED_BYTES_PER_CLOCK = 32  # from memory into one SM, for which it has only so many requests
_ALONE_IN_PAIR = 0.6  # of that time, if the SM's neighbour leaves it the requests that they share
_LOADER_CLOCKS = 180  # for one step
_EPILOGUE_CLOCKS_PER_ELEMENT = 0.076
_HELD_SHARE = 0.3  # of a plain epilogue, which a held tile hides
_EXCHANGE_CLOCKS, _EXCHANGE_CLOCKS_PER_ELEMENT = 150, 0.34  # for split K
_PAUSE_CLOCKS = 100
_FP8_PACES = {"scaled": 1.05, "block-scaled": 1.08}
_SPARSE_OVERHEAD_ROWS = 56  # each instruction also reads its weights, however few its rows

# Energy, in seconds of the power limit.
_PER_FLOP = 1 / 2.6e15
_PER_L2_BYTE = 5.3 * _PER_FLOP
_PER_SHARED_BYTE = 54 * _PER_FLOP
_PER_MEMORY_BYTE = 2.6e-14
_PER_BUSY_SECOND = 0.72

# Of 132 SMs, how many can hold clusters of that size, which must fit within a GPC.
_SMS_IN_CLUSTERS = {1: 132, 2: 132, 4: 120}


class Shape(NamedTuple):
    """`columns` has the width of each `b`; with a gate, only the gate's."""

    rows: int
    columns: tuple[int, ...]
    depth: int
    batches: int = 1


def memory_bandwidth(sms: int) -> float:
    return min(_COPYING_BANDWIDTH, sms * _LOADED_BYTES_PER_CLOCK * _CLOCK)


def cluster_count(tiling: Tiling, sms: int) -> int:
    return sms * _SMS_IN_CLUSTERS[tiling.cluster_size] // 132 // tiling.cluster_size


def cluster_tile(config: KernelConfig) -> tuple[int, int]:
    """The rows and columns of the result that one cluster computes at a time."""
    tiling = config.tiling
    return tiling.tile_m * tiling.cluster_m, config.output_columns * tiling.cluster_n


def longest(*times: float) -> float:
    """A maximum with a soft corner: limits that are close get in each other's way."""
    return float(sum([time**8 for time in times]) ** (1 / 8))


def _multiplying_clocks(config: KernelConfig, flops: int) -> float:
    """Of one step."""
    clocks, form = flops / _FLOPS_PER_CLOCK, config.variant.form
    if form == "dense":
        return clocks
    # A warpgroup pauses after each batch of instructions, and only another one can fill the gap.
    batches = 1 if form == "sparse" else config.tiling.tile_n // config.piece_columns
    alone = clocks / config.consumers + batches * _PAUSE_CLOCKS
    if form == "sparse":
        return longest(clocks * (1 + _SPARSE_OVERHEAD_ROWS / config.tiling.tile_m), alone)
    return longest(clocks * _FP8_PACES[form], alone + config.accumulators)


def _step_clocks(
    config: KernelConfig, flops: int, rows: int, grid: tuple[float, float], latency: float
) -> float:
    """`grid` counts rows and columns of tiles. `latency` is a share of the memory's worst."""
    tiling = config.tiling
    a_bytes = 2 * TILE_K * (min(tiling.tile_m, rows) if config.variant.a_k_major else tiling.tile_m)
    # A box's narrow row takes TMA as long as a whole one.
    loaded = a_bytes + config.b_bytes * max(1, 128 / config.b_row_bytes / tiling.cluster_m)
    # The more tiles read the same bytes, the likelier another has brought them into L2.
    missed = a_bytes / tiling.cluster_n / math.sqrt(max(1, grid[1]))
    missed += config.b_bytes / tiling.cluster_m / math.sqrt(max(1, grid[0]))
    return longest(
        max(_multiplying_clocks(config, flops), loaded / _TMA_BYTES_PER_CLOCK),
        latency * missed / _LOADED_BYTES_PER_CLOCK,
        _LOADER_CLOCKS,
    )


def _exchange_clocks(tiling: Tiling) -> float:
    if tiling.splits == 1:
        return 0
    sent = tiling.tile_m * tiling.tile_n * (1 - 1 / tiling.splits)
    return _EXCHANGE_CLOCKS + sent * _EXCHANGE_CLOCKS_PER_ELEMENT


class Timing:
    """The parts of a configuration's time on a shape, in seconds."""

    def __init__(self, config: KernelConfig, shape: Shape, sms: int) -> None:
        tiling, variant = config.tiling, config.variant
        rows, columns, (height, width) = tiling.tile_m, tiling.tile_n, cluster_tile(config)
        steps = -(-shape.depth // (variant.tile_k * tiling.splits))
        # In dense 16-bit terms: an FP8 step takes as long, and a sparse one half as long.
        step_flops = TILE_K * rows * columns * (1 if variant.form == "sparse" else 2)
        step_bytes = 2 * TILE_K * rows + config.b_bytes
        tile_rows: float = -(-shape.rows // height)
        if variant.grouping == "rows":  # their sizes are unknown, so half a tile is wasted on each
            tile_rows = max(1, shape.rows / height + 0.5)
        tile_columns = sum(-(-n // width) for n in shape.columns)
        tiles = shape.batches * tile_rows * tile_columns
        alone = _ALONE_IN_PAIR if tiling.cluster_size == 1 and 2 * tiles <= sms else 1
        latency = alone * (1 + min(1, sms / 132)) / 2  # few SMs make no queue at the memory
        step = _step_clocks(config, step_flops, shape.rows, (tile_rows, tile_columns), latency)
        weight = ACTIVATIONS[variant.activation].cost + 2 * bool(variant.c_type)
        epilogue = rows * columns * _EPILOGUE_CLOCKS_PER_ELEMENT * weight
        if tiling.pingpong:  # one warpgroup does it, beside the other's multiplication
            clocks, exposed = max(steps * step, 1.2 * epilogue), 2 * epilogue
        elif (
            config.holds_tile and not variant.scaled
        ):  # only the arithmetic holds the tensor cores up
            hidden = epilogue * _HELD_SHARE / weight
            clocks, exposed = steps * step + epilogue - hidden, hidden
        else:
            clocks, exposed = steps * step + epilogue + _exchange_clocks(tiling), 0
        self.tile, self.last_epilogue = clocks / _CLOCK, exposed / _CLOCK

        waves = -(-tiles // cluster_count(tiling, sms))
        busiest_sm = waves * self.tile + self.last_epilogue
        all_columns = sum(shape.columns) * (2 if variant.gated else 1)
        all_steps = 2 * TILE_K * shape.rows + config.b_bytes / columns * all_columns
        traffic = shape.batches * (
            shape.depth / variant.tile_k * all_steps + 2 * shape.rows * all_columns
        )
        fetched = 2 * TILE_K * rows / tiling.cluster_n + config.b_bytes / tiling.cluster_m
        step_energy = (
            step_flops * _PER_FLOP + fetched * _PER_L2_BYTE + step_bytes * _PER_SHARED_BYTE
        )
        powering = (
            tiles * tiling.cluster_size * steps * step_energy
            + traffic * _PER_MEMORY_BYTE
            + busiest_sm * _PER_BUSY_SECOND * min(1, sms / 132)
        )
        busy_share = tiles * tiling.cluster_size / (waves * sms * alone)
        streaming = traffic / _MEMORY_BANDWIDTH / min(1, busy_share / _SATURATING_SHARE)
        # A single wave reads each K block at one time, and has not been seen to reach this limit.
        from_l2 = (waves > 1) * tiles * tiling.cluster_size * steps * fetched / _L2_BANDWIDTH
        self.total = max(longest(busiest_sm, streaming, powering), from_l2)
        self.tile *= longest(busiest_sm, streaming) / busiest_sm
        self.slowdown = self.total / longest(busiest_sm, streaming)  # by the power limit


def estimate(config: KernelConfig, shape: Shape, sms: int) -> float:
    """Seconds for the whole GEMM."""
    return _LAUNCH_SECONDS + Timing(config, shape, sms).total


# One object for each, because it remembers what follows from it.
config_for = functools.cache(KernelConfig)


@functools.cache
def configs_for(variant: Variant) -> tuple[KernelConfig, ...]:
    configs = (config_for(tiling, variant) for tiling in _TILINGS_BY_FORM[variant.form])
    return tuple(config for config in configs if config.is_feasible)


@functools.lru_cache(maxsize=256)
def ranked(
    variant: Variant, shape: Shape, sms: int, *, crowded: bool = False
) -> list[KernelConfig]:
    """The configurations that can run, fastest first.

    On a `crowded` GPU another kernel's blocks break up the pairs of SMs that clusters need.
    """
    fitting = [
        config
        for config in configs_for(variant)
        if cluster_count(config.tiling, sms) > 0
        and not (crowded and config.tiling.cluster_size > 1)
    ]
    return sorted(fitting, key=lambda config: estimate(config, shape, sms))
