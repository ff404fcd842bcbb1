"""Chooses a tiling for any shape, from a model of the kernel's time. Needs no GPU.

A GEMM takes about the longest of three times: its busiest SM's at full clock, that of streaming its
operands from memory, and that in which the power limit supplies its energy. Small tiles can also
run into L2's bandwidth, or wait for memory. The constants were fitted to timings on an H200,
and those for tall and narrow results on an H100.

A GPU is `crowded` if other kernels use the SMs that this one leaves.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...schedules.cost import longest
from ...schedules.tiles import TILE_K
from ...spec.activations import ACTIVATIONS
from .config import KernelConfig, Tiling, Variant
from .tilings import CLOSE_FITS, NARROW, configs_for

_LAUNCH_SECONDS, _PAIR_SECONDS = 1.9e-6, 0.6e-6
_MEMORY_BANDWIDTH, _L2_BANDWIDTH = 4.7e12, 9e12
_SATURATING_SHARE = 0.9  # of the SMs, which it takes to reach the memory's bandwidth
_COPYING_BANDWIDTH = 3.9e12  # with reads and writes mixed
_CLOCK = 1.755e9
_FLOPS_PER_CLOCK = 4096 / 0.98  # of one SM
_TMA_BYTES_PER_CLOCK = 85  # into one SM
_OVERHANG_BYTES = 5000
_LOADED_BYTES_PER_CLOCK = 32  # from memory into one SM, for which it has only so many requests
_ALONE_IN_PAIR = 0.6  # of that time, if the SM's neighbour leaves it the requests that they share
_LOADER_CLOCKS = 180  # for one step
_HIDING_STEP_CLOCKS, _STALLED_SHARE = 700, 0.25  # of what a step lacks to hide the memory's latency
_EPILOGUE_CLOCKS_PER_ELEMENT = 0.076
_HELD_SHARE = 0.3  # of a plain epilogue, which a held tile hides
_EXCHANGE_CLOCKS, _EXCHANGE_CLOCKS_PER_ELEMENT = 150, 0.34  # for split K
_PAUSE_CLOCKS = 100
_LEAF_CLOCKS_PER_ACCUMULATOR = 3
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


def _supply(sms: int, crowded: bool) -> float:
    """The kernel's share of the GPU's power and bandwidth."""
    return min(1, sms / 132) if crowded else 1


def memory_bandwidth(sms: int, crowded: bool = False) -> float:
    return min(_COPYING_BANDWIDTH * _supply(sms, crowded), sms * _LOADED_BYTES_PER_CLOCK * _CLOCK)


def cluster_count(tiling: Tiling, sms: int) -> int:
    return sms * _SMS_IN_CLUSTERS[tiling.cluster_size] // 132 // tiling.cluster_size


def cluster_tile(config: KernelConfig) -> tuple[int, int]:
    """The rows and columns of the result that one cluster computes at a time."""
    tiling = config.tiling
    return tiling.tile_m * tiling.cluster_m, config.output_columns * tiling.cluster_n


def _multiplying_clocks(config: KernelConfig, flops: int) -> float:
    """Of one step."""
    clocks, form = flops / _FLOPS_PER_CLOCK, config.variant.form
    if form == "dense":
        return clocks
    # A warpgroup pauses after each batch of instructions, and only another one can fill the gap.
    batches = 1 if form == "sparse" else config.tiling.tile_n // config.piece_columns
    alone = clocks / config.consumers + batches * _PAUSE_CLOCKS
    if form == "sparse":
        return float(longest(clocks * (1 + _SPARSE_OVERHEAD_ROWS / config.tiling.tile_m), alone))
    return float(longest(clocks * _FP8_PACES[form], alone + config.accumulators))


def _exchange_clocks(tiling: Tiling) -> float:
    if tiling.splits == 1:
        return 0
    sent = tiling.tile_m * tiling.tile_n * (1 - 1 / tiling.splits)
    return _EXCHANGE_CLOCKS + sent * _EXCHANGE_CLOCKS_PER_ELEMENT


class _Traits(NamedTuple):
    """What the model needs of a configuration, whatever the shape. Times are in clocks."""

    height: Any
    width: Any
    tile_m: Any
    cluster_m: Any
    cluster_n: Any
    splits: Any
    size: Any  # of a cluster
    sms_in_clusters: Any
    swapped: Any
    is_close_fit: Any
    pairs_weights: Any  # its two CTAs share `a`, and each waits for the other's `b` to leave memory
    pairs_rows: Any  # the same, with the operands' parts exchanged
    loaded_rows: Any  # at least, however few `a` has
    b_bytes: Any
    b_bytes_by_tma: Any
    multiplying: Any  # one step
    shortest_tile: Any
    between_tiles: Any
    last_epilogue: Any
    fetched: Any  # bytes from L2, in one step
    step_energy: Any


def _traits_of(config: KernelConfig) -> _Traits:
    tiling, variant = config.tiling, config.variant
    rows, columns = tiling.tile_m, tiling.tile_n
    # In dense 16-bit terms: an FP8 step takes as long, and a sparse one half as long.
    flops = TILE_K * rows * columns * (1 if variant.form == "sparse" else 2)
    weight = ACTIVATIONS[variant.activation].cost + 2 * bool(variant.c_type)
    epilogue = rows * columns * _EPILOGUE_CLOCKS_PER_ELEMENT * weight
    if tiling.pingpong:  # one warpgroup does it, beside the other's multiplication
        around = 1.2 * epilogue, 0.0, 2 * epilogue
    elif config.holds_tile and not variant.scaled:  # only the arithmetic holds the tensor cores up
        hidden = epilogue * _HELD_SHARE / weight
        around = 0.0, epilogue - hidden, hidden
    else:
        adding = (config.own_leaves - 1) * config.accumulators * _LEAF_CLOCKS_PER_ACCUMULATOR
        around = 0.0, epilogue + adding + _exchange_clocks(tiling), 0.0
    fetched = 2 * TILE_K * rows / tiling.cluster_n + config.b_bytes / tiling.cluster_m
    staged, grid = 2 * TILE_K * rows + config.b_bytes, config.grid(1)
    return _Traits(
        *cluster_tile(config),
        rows,
        tiling.cluster_m,
        tiling.cluster_n,
        tiling.splits,
        tiling.cluster_size,
        _SMS_IN_CLUSTERS[tiling.cluster_size],
        tiling.swapped,
        tiling in CLOSE_FITS and variant.leaves <= 1 and variant.role == "local",
        (grid.cluster_m, grid.cluster_n) == (1, 2) and variant.form == "dense",
        (grid.cluster_m, grid.cluster_n) == (2, 1) and variant.form == "dense",
        0 if config.k_major[0] else rows,
        config.b_bytes,
        # A box's narrow row takes TMA as long as a whole one.
        config.b_bytes * max(1, 128 / config.b_row_bytes / tiling.cluster_m),
        _multiplying_clocks(config, flops),
        *around,
        fetched,
        flops * _PER_FLOP + fetched * _PER_L2_BYTE + staged * _PER_SHARED_BYTE,
    )


@functools.cache
def _traits(variant: Variant) -> _Traits:
    """Each field is an array, so that a new shape costs the host little."""
    return _Traits(*np.array([*map(_traits_of, configs_for(variant))], float).T.copy())


class Timing(NamedTuple):
    """The parts of a configuration's time on a shape, in seconds."""

    total: Any
    tile: Any
    last_epilogue: Any
    slowdown: Any  # by the power limit


@functools.lru_cache(maxsize=256)
def _timings(variant: Variant, shape: Shape, sms: int, crowded: bool) -> Timing:
    """Of all the variant's configurations."""
    each, supply = _traits(variant), _supply(sms, crowded)
    share = min(1, sms / 132) / supply  # of the SMs that are busy
    first, *others = shape.columns
    if not (shape.rows and any(shape.columns) and shape.batches):
        none = np.zeros(len(each.size))
        return Timing(none, none, none, none + 1)
    rows, columns = np.where(each.swapped, [[first], [shape.rows]], [[shape.rows], [first]])
    if variant.grouping == "rows":  # their sizes are unknown, so half a tile is wasted on each
        tile_rows = np.maximum(1, rows / each.height + 0.5)
    else:
        tile_rows = np.ceil(rows / each.height)
    tile_columns = sum(np.ceil(n / each.width) for n in (columns, *others))
    tiles = shape.batches * tile_rows * tile_columns
    ctas, steps = tiles * each.size, np.ceil(shape.depth / variant.tile_k / each.splits)
    waves = np.ceil(tiles / np.maximum(1, sms * each.sms_in_clusters // (132 * each.size)))
    alone = np.where((each.size == 1) & (2 * tiles <= sms), _ALONE_IN_PAIR, 1)

    a_bytes = 2 * TILE_K * rows.clip(each.loaded_rows, each.tile_m)
    # Boxes of a transposed `a` are loaded even if they lie past its end, and TMA is slow at those.
    overhangs = (each.loaded_rows > 0) & (tile_rows * each.height - rows >= 64)
    by_tma = a_bytes + each.b_bytes_by_tma + overhangs * _OVERHANG_BYTES / waves
    # The more tiles read the same bytes, the likelier another has brought them into L2.
    missed = a_bytes / each.cluster_n / np.sqrt(tile_columns)
    missed += each.b_bytes / each.cluster_m / np.sqrt(tile_rows)
    step = longest(
        np.maximum(each.multiplying, by_tma / _TMA_BYTES_PER_CLOCK),
        # Few SMs make no queue at the memory.
        missed * alone * ((1 + share) / 2 / _LOADED_BYTES_PER_CLOCK),
        _LOADER_CLOCKS,
    )
    if variant.role == "local" and sum(shape.columns) <= NARROW < shape.rows:
        step = step + each.pairs_rows * _STALLED_SHARE * np.maximum(0, _HIDING_STEP_CLOCKS - step)
    tile = (np.maximum(steps * step, each.shortest_tile) + each.between_tiles) / _CLOCK
    last_epilogue = each.last_epilogue / _CLOCK
    busiest_sm = waves * tile + last_epilogue

    all_columns = sum(shape.columns) * (2 if variant.gated else 1)
    all_steps = 2 * TILE_K * shape.rows + variant.b_bytes_per_column * all_columns
    traffic = shape.depth / variant.tile_k * all_steps + 2 * shape.rows * all_columns
    traffic *= shape.batches
    powering = (ctas * steps * each.step_energy + traffic * _PER_MEMORY_BYTE) / supply
    powering += busiest_sm * (_PER_BUSY_SECOND * share)
    idling = np.maximum(1, waves * alone * (sms * _SATURATING_SHARE) / ctas)
    unlimited = longest(busiest_sm, idling * (traffic / _MEMORY_BANDWIDTH / supply))
    # A single wave reads each K block at one time, and has not been seen to reach this limit.
    from_l2 = (waves > 1) * ctas * steps * each.fetched / (_L2_BANDWIDTH * supply)
    total = np.maximum(longest(unlimited, powering), from_l2) + each.pairs_weights * _PAIR_SECONDS
    return Timing(total, tile * unlimited / busiest_sm, last_epilogue, total / unlimited)


def timing(config: KernelConfig, shape: Shape, sms: int, crowded: bool = False) -> Timing:
    index = _places(config.variant)[config.tiling]
    return Timing(*[part.item(index) for part in _timings(config.variant, shape, sms, crowded)])


@functools.cache
def _places(variant: Variant) -> dict[Tiling, int]:
    return {config.tiling: index for index, config in enumerate(configs_for(variant))}


def estimate(config: KernelConfig, shape: Shape, sms: int, crowded: bool = False) -> float:
    """Seconds for the whole GEMM."""
    return float(_LAUNCH_SECONDS + timing(config, shape, sms, crowded).total)


@functools.lru_cache(maxsize=256)
def ranked(
    variant: Variant, shape: Shape, sms: int, *, crowded: bool = False
) -> list[KernelConfig]:
    """The configurations that can run, fastest first."""
    each, configs = _traits(variant), configs_for(variant)
    fits = sms * each.sms_in_clusters >= 132 * each.size
    # Foreign blocks break up the pairs of SMs that clusters need. A fused kernel is crowded only by
    # other ranks' like it.
    if crowded and variant.role == "local":
        fits = each.size == 1
    if shape.rows <= 128 or min(shape.rows, sum(shape.columns)) > NARROW:
        fits &= each.is_close_fit == 0
    if len(shape.columns) > 1:
        fits &= each.swapped == 0
    order = _timings(variant, shape, sms, crowded).total.argsort(kind="stable")
    return [configs[index] for index in order[fits[order]].tolist()]
