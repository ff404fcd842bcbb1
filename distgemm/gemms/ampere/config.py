"""The configurations of kernels/ampere.cu, and a model of their times. Needs no GPU."""

import math
from typing import NamedTuple

from ...cuda.arguments import TYPES
from ...cuda.jit import Recipe
from ...schedules.tiles import TILE_K, Grid
from ..hopper.choice import Shape, Timing
from ..hopper.config import Tiling, Variant

THREADS = 256
_MOST_STAGES = 4

# Each tiling's share of the tensor cores' rate. Small tiles wait for shared memory, and the
# largest leaves no registers to load ahead. Their ratios were measured on an H100.
_EFFICIENCIES = {Tiling(128, 256): 0.7, Tiling(192, 128): 0.78, Tiling(128, 128): 0.68}
TILINGS = tuple(_EFFICIENCIES)

# An A100's data sheet, for each SM. The rates are rough, because they only rank plans.
_FLOPS = 312e12 / 108
_MEMORY_BANDWIDTH = 1.6e12 / 108
_STORE_BANDWIDTH = 4e10


def shared_limit(capability: tuple[int, int]) -> int:
    """The bytes that a block can have. Every GPU from Ampere on gives at least 99 KB."""
    return 1024 * {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}.get(capability, 99)


def lacks(variant: Variant) -> str | None:
    """What the kernel would need for that call."""
    needs = {
        f"dtype {variant.dtype}": variant.dtype not in ("bfloat16", "float16"),
        "sparse weights": variant.form == "sparse",
        "groups of rows or of K": variant.grouping,
        "invariant=True": variant.leaves,
    }
    return next((name for name, needed in needs.items() if needed), None)


class AmpereConfig(NamedTuple):
    """Every tiling runs on every GPU, so ranks with different ones agree on a plan."""

    tiling: Tiling
    variant: Variant

    @property
    def output_columns(self) -> int:
        return self.tiling.tile_n // 2 if self.variant.gated else self.tiling.tile_n

    @property
    def _stage_bytes(self) -> int:
        return 2 * TILE_K * (self.tiling.tile_m + self.tiling.tile_n)

    def shared_bytes(self, limit: int) -> int:
        return min(_MOST_STAGES, limit // self._stage_bytes) * self._stage_bytes

    def grid(self, clusters: int) -> Grid:
        return Grid(self.tiling.tile_m, self.output_columns, 1, 1, 1, clusters)

    def recipe(self, capability: tuple[int, int], limit: int) -> Recipe:
        """The epilogue is chosen at run time, but for a gate."""
        variant, shared_bytes = self.variant, self.shared_bytes(limit)
        macros = {
            "ROLE": f"k{variant.role.title()}",
            "INPUT": f"Type({TYPES.index(variant.dtype)})",
            "OUTPUT": f"Type({TYPES.index(variant.output)})",
            "GATED": int(variant.gated),
            "A_K_MAJOR": int(variant.a_k_major),
            "B_K_MAJOR": int(variant.b_k_major),
            "TILE_M": self.tiling.tile_m,
            "TILE_N": self.tiling.tile_n,
            "THREADS": THREADS,
            "STAGES": shared_bytes // self._stage_bytes,
            "SHARED_BYTES": shared_bytes,
        }
        return Recipe("ampere.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


def memory_bandwidth(sms: int) -> float:
    return sms * _MEMORY_BANDWIDTH


def timing(config: AmpereConfig, shape: Shape, sms: int) -> Timing:
    """The longer of the busiest SM's time and that of streaming the operands."""
    tiling, size = config.tiling, config.variant.output_size
    area, depth = tiling.tile_m * tiling.tile_n, -(-shape.depth // TILE_K) * TILE_K
    tile = 2 * area * depth / (_FLOPS * _EFFICIENCIES[tiling]) + size * area / _STORE_BANDWIDTH
    tile_columns = sum(math.ceil(columns / config.output_columns) for columns in shape.columns)
    tiles = shape.batches * math.ceil(shape.rows / tiling.tile_m) * tile_columns
    columns = sum(shape.columns) * tiling.tile_n // config.output_columns
    traffic = 2 * shape.batches * shape.depth * (shape.rows + columns)
    # A soft maximum keeps the tilings in order even where memory is the limit.
    total = math.hypot(math.ceil(tiles / sms) * tile, traffic / memory_bandwidth(sms))
    return Timing(total, tile, 0.0, 1.0)


def ranked(variant: Variant, shape: Shape, sms: int) -> list[AmpereConfig]:
    """Fastest first."""
    configs = (AmpereConfig(tiling, variant) for tiling in TILINGS)
    return sorted(configs, key=lambda config: timing(config, shape, sms).total)
