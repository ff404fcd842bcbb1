"""One configuration of kernels/gemm.cu, and what follows from it. Needs no GPU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ..cuda.arguments import ACTIVATIONS, TYPES
from ..cuda.jit import Recipe

TILE_K = 64
_SHARED_LIMIT = 232_448
_BARRIER_BYTES = 1024
_MAX_STAGES = 12

Role = Literal["local", "gather", "scatter"]
Form = Literal["dense", "scaled", "block-scaled", "sparse"]
Grouping = Literal["rows", "depth"]


def form_of(dtype: str, blocked: bool, sparse: bool) -> Form:
    if dtype.startswith("float8"):
        return "block-scaled" if blocked else "scaled"
    return "sparse" if sparse else "dense"


class Tiling(NamedTuple):
    """How the product is cut up: the part of a configuration that is chosen for speed."""

    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    pingpong: bool = False

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.splits

    def __str__(self) -> str:
        words = [f"{self.tile_m}x{self.tile_n}"]
        if self.cluster_m * self.cluster_n > 1:
            words.append(f"cluster {self.cluster_m}x{self.cluster_n}")
        if self.splits > 1:
            words.append(f"split-K {self.splits}")
        if self.pingpong:
            words.append("ping-pong")
        return ", ".join(words)


class Variant(NamedTuple):
    """What the kernel computes: the part of a configuration that the call dictates."""

    dtype: str = "bfloat16"
    output: str = "bfloat16"
    role: Role = "local"
    a_k_major: bool = True
    b_k_major: bool = True
    activation: str | None = None
    keeps_preactivations: bool = False
    has_bias: bool = False
    c_type: str | None = None
    form: Form = "dense"
    b_dtype: str | None = None  # if it is not `dtype`, as only FP8 allows
    grouping: Grouping | None = None
    reports_amax: bool = False

    @property
    def scaled(self) -> bool:
        return self.form in ("scaled", "block-scaled")

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def output_size(self) -> int:
        return 4 if self.output == "float32" else 2


@dataclass(frozen=True)
class KernelConfig:
    tiling: Tiling
    variant: Variant

    @property
    def teams(self) -> int:
        return 2 if self.tiling.pingpong else 1

    @property
    def consumers(self) -> int:
        return 2 if self.tiling.pingpong or self.tiling.tile_m == 256 else self.tiling.tile_m // 64

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def strips(self) -> int:
        return self.tiling.tile_m * self.teams // (64 * self.consumers)

    @property
    def accumulators(self) -> int:
        return self.strips * self.tiling.tile_n // 2

    @property
    def output_columns(self) -> int:
        return self.tiling.tile_n // 2 if self.variant.gated else self.tiling.tile_n

    @property
    def box_row_bytes(self) -> int:
        return math.gcd(self.output_columns * self.variant.output_size, 128)

    @property
    def b_row_bytes(self) -> int:
        return 128 if self.variant.b_k_major else math.gcd(self.output_columns * 2, 128)

    @property
    def holds_tile(self) -> bool:
        """Whether a finished tile waits in registers, to be stored during the next one."""
        tiling, variant = self.tiling, self.variant
        packed = self.strips * self.output_columns // 4
        return (
            self.consumers == 2
            and not (tiling.pingpong or tiling.splits > 1 or variant.role == "scatter")
            and not (variant.output_size == 4 or variant.keeps_preactivations or variant.c_type)
            and self.accumulators + packed + 40 <= self._registers[1]
        )

    def loaded_rows(self, rows: int) -> int:
        """Of `a`, in each stage. TMA is slow to fill rows past the end with zeros, and their
        products are never stored, so a short `a` is loaded in short boxes where that is possible.
        """
        tiling = self.tiling
        short = self.variant.a_k_major and tiling.cluster_m * tiling.cluster_n == 1
        return min(tiling.tile_m, rows) if short else tiling.tile_m

    @property
    def _registers(self) -> tuple[int, int]:
        """For each producer and each consumer thread."""
        if self.consumers == 3:
            return 56, 152
        if self.variant.role == "scatter":
            return 120, 192  # the adders keep many loads in flight
        return (24, 240) if self.accumulators > 192 else (40, 232)

    @cached_property
    def _shared_plan(self) -> tuple[int, int, int]:
        """Stages, store slots for each warp, and bytes. Stages come first."""
        tiling, warps = self.tiling, 4 * self.consumers
        stage = (tiling.tile_m + tiling.tile_n) * TILE_K * 2
        slot = warps * 16 * self.box_row_bytes
        whole = self.strips * self.output_columns * self.variant.output_size // self.box_row_bytes
        partials = -(-warps // tiling.splits) * (tiling.splits - 1) * self.accumulators * 128
        room = _SHARED_LIMIT - _BARRIER_BYTES - partials
        fewest = whole if self.variant.role == "scatter" else min(whole, 2)
        stages = min(_MAX_STAGES, (room - fewest * slot) // stage)
        slots = min(whole, (room - stages * stage) // slot)
        used = stages * stage + slots * slot + partials + _BARRIER_BYTES
        return stages, slots, min(_SHARED_LIMIT, -(-used // 1024) * 1024)

    @property
    def stages(self) -> int:
        return self._shared_plan[0]

    @property
    def shared_bytes(self) -> int:
        return self._shared_plan[2]

    @cached_property
    def is_feasible(self) -> bool:
        """Whether the tiling fits this variant's boxes, registers and shared memory."""
        tiling, variant = self.tiling, self.variant
        spare_registers = 64 if variant.c_type or variant.role == "scatter" else 32
        return (
            self.output_columns % 16 == 0
            and self.output_columns % (8 * tiling.cluster_m) == 0
            and self.accumulators + spare_registers <= self._registers[1]
            and (self.consumers < 3 or (self.accumulators <= 96 and variant.role != "scatter"))
            and self.stages >= 3
        )

    def recipe(self, traced_spans: int = 0) -> Recipe:
        tiling, variant = self.tiling, self.variant
        macros = {
            "ROLE": f"k{variant.role.title()}",
            "OUTPUT": f"Type({TYPES.index(variant.output)})",
            "ACTIVATION": f"Activation({ACTIVATIONS.index(variant.activation)})",
            "KEEPS_PREACTIVATIONS": int(variant.keeps_preactivations),
            "HAS_BIAS": int(variant.has_bias),
            "HAS_C": int(variant.c_type is not None),
            "C_TYPE": f"Type({TYPES.index(variant.c_type or variant.output)})",
            "TILE_M": tiling.tile_m,
            "TILE_N": tiling.tile_n,
            "CLUSTER_M": tiling.cluster_m,
            "CLUSTER_N": tiling.cluster_n,
            "SPLITS": tiling.splits,
            "CONSUMERS": self.consumers,
            "TEAMS": self.teams,
            "PRODUCER_REGISTERS": self._registers[0],
            "CONSUMER_REGISTERS": self._registers[1],
            "STAGES": self.stages,
            "HOLDS_TILE": int(self.holds_tile),
            "SLOTS": self._shared_plan[1],
            "SHARED_BYTES": self.shared_bytes,
            "BOX_ROW_BYTES": self.box_row_bytes,
            "A_K_MAJOR": int(variant.a_k_major),
            "B_K_MAJOR": int(variant.b_k_major),
            "B_ROW_BYTES": self.b_row_bytes,
            "WGMMA_TEXT": self._wgmma_text(),
            "WGMMA_ACCUMULATORS(d)": ", ".join(f'"+f"(d[{i}])' for i in range(tiling.tile_n // 2)),
        }
        if traced_spans:
            macros["TRACED_SPANS"] = traced_spans
        return Recipe("gemm.cu", tuple(macros.items()), "sm_90a")

    def _wgmma_text(self) -> str:
        count, variant = self.tiling.tile_n // 2, self.variant
        kind = "bf16" if variant.dtype == "bfloat16" else "f16"
        accumulators = ", ".join(f"%{i}" for i in range(count))
        return (
            f'"{{ .reg .pred accumulate; setp.ne.b32 accumulate, %{count + 2}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{self.tiling.tile_n}k16.f32.{kind}.{kind} "
            f"{{{accumulators}}}, %{count}, %{count + 1}, accumulate, 1, 1, "
            f'{int(not variant.a_k_major)}, {int(not variant.b_k_major)}; }}"'
        )
