"""One configuration of kernels/gemm.cu, and what follows from it. Needs no GPU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from ...cuda.arguments import FP8_TYPES, TYPES
from ...cuda.jit import Recipe
from ...schedules.tiles import TILE_K, Grid
from ...spec.activations import ACTIVATIONS, code_of

_SHARED_LIMIT = 232_448
_BARRIER_BYTES, _BARRIER_BYTES_PER_STAGE = 384, 48
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_MAX_STAGES = 16
_SPARE_REGISTERS = 32
_SCALE_BLOCK, _SPARSE_BYTES_PER_COLUMN = 128, 72

Role = Literal["local", "gather", "scatter"]
Form = Literal["dense", "scaled", "block-scaled", "sparse"]
Grouping = Literal["rows", "depth"]


def form_of(dtype: str, blocked: bool, sparse: bool) -> Form:
    if dtype.startswith("float8"):
        return "block-scaled" if blocked else "scaled"
    return "sparse" if sparse else "dense"


def default_sent_type(dtype: str, output: str) -> str:
    """For partial sums: bf16 where that loses neither range nor digits that the result keeps."""
    return "bfloat16" if output == "bfloat16" and dtype not in ("float16", "float32") else "float32"


class Tiling(NamedTuple):
    """How the product is cut up: the part of a configuration that is chosen for speed.

    If it is `swapped`, it cuts up the transposed product, so `tile_m` counts columns of `b`.
    """

    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    pingpong: bool = False
    swapped: bool = False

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
        if self.swapped:
            words.append("swapped")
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
    scales_columns: bool = False  # a block-scaled b has 128x1 blocks
    grouping: Grouping | None = None
    reports_amax: bool = False
    leaves: int = 0  # of an invariant order of additions
    rounds_leaves: bool = False
    indexed: str = ""  # the operand, "a" or "b", whose rows an index picks
    weighs_rows: bool = False

    @property
    def scaled(self) -> bool:
        return self.form in ("scaled", "block-scaled")

    @property
    def tile_k(self) -> int:
        return 2 * TILE_K if self.scaled else TILE_K

    @property
    def b_bytes_per_column(self) -> int:
        """In each stage."""
        return _SPARSE_BYTES_PER_COLUMN if self.form == "sparse" else 2 * TILE_K

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation].gated

    @property
    def quantizes(self) -> bool:
        return self.output in FP8_TYPES

    @property
    def rounded(self) -> str:
        """The type to which the epilogue rounds, before it scales any FP8 result."""
        return self.output if not self.quantizes else "bfloat16" if self.scaled else self.dtype

    @property
    def output_size(self) -> int:
        return 4 if self.output == "float32" else 2


class _SharedPlan(NamedTuple):
    stages: int
    box_row_bytes: int
    slots: int  # for each warp's boxes
    size: int


@dataclass(frozen=True)
class KernelConfig:
    tiling: Tiling
    variant: Variant

    @cached_property
    def k_major(self) -> tuple[bool, bool]:
        """Of the operands, in the order in which the kernel takes them."""
        a, b = self.variant.a_k_major, self.variant.b_k_major
        return (b, a) if self.tiling.swapped else (a, b)

    @cached_property
    def own_leaves(self) -> int:
        """That one CTA multiplies and adds."""
        return max(1, self.variant.leaves // self.tiling.splits)

    @cached_property
    def teams(self) -> int:
        return 2 if self.tiling.pingpong else 1

    @cached_property
    def consumers(self) -> int:
        tiling = self.tiling
        if self.variant.form == "sparse":
            return min(2, self.output_columns // 64) or 1
        return 2 if tiling.pingpong or tiling.tile_m == 256 else tiling.tile_m // 64

    @cached_property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @cached_property
    def _column_shares(self) -> int:
        """With a sparse `b` the warpgroups divide a tile's columns, and otherwise its rows."""
        return self.consumers if self.variant.form == "sparse" else 1

    @cached_property
    def strips(self) -> int:
        return self.tiling.tile_m * self.teams * self._column_shares // (64 * self.consumers)

    @cached_property
    def accumulators(self) -> int:
        return self.strips * self.tiling.tile_n // (2 * self._column_shares)

    @cached_property
    def piece_columns(self) -> int:
        """Of each FP8 instruction: the whole strip, if its partial sums fit in registers."""
        whole = self.tiling.tile_n
        fits = self.accumulators + whole // 2 + _SPARE_REGISTERS <= self._registers[1]
        return whole if fits or not self.variant.scaled else whole // 2

    @cached_property
    def _busy_registers(self) -> int:
        leaf = self.accumulators // 2 if self.variant.rounds_leaves else self.accumulators
        subtrees = leaf * (self.own_leaves > 1) + self.accumulators * (self.own_leaves > 2)
        return self.accumulators + subtrees + self.piece_columns // 2 * self.variant.scaled

    @cached_property
    def output_columns(self) -> int:
        return self.tiling.tile_n // 2 if self.variant.gated else self.tiling.tile_n

    @cached_property
    def _stored_bytes(self) -> int:
        """In each row that a warp stores, over all its strips."""
        return self.strips * self.output_columns * self.variant.output_size // self._column_shares

    @cached_property
    def box_row_bytes(self) -> int:
        return self._shared_plan.box_row_bytes

    def _box_widths(self) -> list[int]:
        """In bytes, narrowest first. The wider ones overlap, so a link would carry more."""
        strip = self._stored_bytes // self.strips
        # Scales for each column would cost wide boxes a stage.
        aligned = math.gcd(strip, 64 if self.variant.scales_columns else 128)
        narrowest = 128 if self.tiling.swapped else max(32, aligned)
        widest = narrowest if self.variant.role == "scatter" else strip
        return [width for width in (32, 64, 128) if narrowest <= width <= widest]

    @cached_property
    def b_bytes(self) -> int:
        """In each stage."""
        return self.tiling.tile_n * self.variant.b_bytes_per_column

    @cached_property
    def _columns_per_scale(self) -> int:
        """So many neighbours always lie in one block, wherever the tile is."""
        blocked = self.variant.form == "block-scaled" and not self.variant.scales_columns
        return math.gcd(self.output_columns, _SCALE_BLOCK) if blocked else 1

    @cached_property
    def loaders_of_b(self) -> int:
        """The CTAs that each load a share for all. One that lies along K has whole swizzles."""
        sharers = self.tiling.cluster_m
        return math.gcd(sharers, self.output_columns // 8) if self.k_major[1] else sharers

    @cached_property
    def b_row_bytes(self) -> int:
        return 128 if self.k_major[1] else math.gcd(self.output_columns * 2, 128)

    @cached_property
    def holds_tile(self) -> bool:
        """Whether a finished tile waits in registers, to be stored during the next one."""
        tiling, variant = self.tiling, self.variant
        packed = self._stored_bytes // 8
        return (
            self.consumers == 2
            and not (tiling.pingpong or tiling.splits > 1 or variant.leaves > 1)
            and not (variant.output_size == 4 or variant.keeps_preactivations or variant.c_type)
            and not variant.quantizes
            and self._busy_registers + packed + (32 if variant.role == "scatter" else 40)
            <= self._registers[1]
        )

    @cached_property
    def _registers(self) -> tuple[int, int]:
        """For each producer and each consumer thread."""
        if self.consumers == 3:
            return 56, 152
        if self.variant.role == "scatter":
            return 56, 224  # for the adders
        return (24, 240) if self.accumulators > 192 else (40, 232)

    @cached_property
    def _shared_plan(self) -> _SharedPlan:
        """Stages come first, and then wide boxes."""
        plans = map(self._plan_with_boxes, self._box_widths())
        return max(plans, key=lambda plan: (plan.stages, plan.box_row_bytes))

    def _plan_with_boxes(self, row_bytes: int) -> _SharedPlan:
        tiling, warps = self.tiling, 4 * self.consumers
        form, scales = (
            self.variant.form,
            4 * (tiling.tile_m + tiling.tile_n // self._columns_per_scale + 1),
        )
        stage = -(-(tiling.tile_m * TILE_K * 2 + self.b_bytes) // 1024) * 1024
        stage += _BARRIER_BYTES_PER_STAGE + scales * (form == "block-scaled")
        slot = warps * 16 * row_bytes
        whole = self.strips * -(-self._stored_bytes // (self.strips * row_bytes))
        partials = -(-warps // tiling.splits) * (tiling.splits - 1) * self.accumulators * 128
        sends = self.variant.role == "scatter"
        fixed = _BARRIER_BYTES + partials + scales * (form == "scaled") + 16 * whole * sends
        room = _SHARED_LIMIT - fixed
        fewest = whole if sends and not self.holds_tile else min(whole, 2)
        if self.own_leaves > 4:  # the slots also hold a tile of fp32 sums
            fewest = whole = -(-4 * tiling.tile_n // row_bytes)
        stages = min(_MAX_STAGES, (room - fewest * slot) // stage)
        slots = min(whole, (room - stages * stage) // slot)
        used = stages * stage + slots * slot + fixed
        return _SharedPlan(stages, row_bytes, slots, min(_SHARED_LIMIT, -(-used // 1024) * 1024))

    @cached_property
    def stages(self) -> int:
        return self._shared_plan.stages

    @cached_property
    def shared_bytes(self) -> int:
        return self._shared_plan.size

    @cached_property
    def is_feasible(self) -> bool:
        """Whether the tiling fits this variant's boxes, registers and shared memory."""
        tiling, variant = self.tiling, self.variant
        spare_registers = 64 if variant.c_type else 32
        by_eights = self.k_major[1] and variant.role != "scatter" and not variant.gated
        return (
            self.output_columns % (64 if variant.form == "sparse" else 8 if by_eights else 16) == 0
            and (not tiling.swapped or self._can_swap)
            and not (tiling.pingpong and variant.role == "scatter")  # it measured slower
            and (not variant.leaves or self._can_add_leaves)
            and (not variant.indexed or self._can_index)
            and not (variant.grouping and (self.strips > 1 or tiling.pingpong or tiling.splits > 1))
            and self._busy_registers + _SPARE_REGISTERS <= self._registers[1]
            and self.accumulators + spare_registers <= self._registers[1]
            and (self.consumers < 3 or self.accumulators <= 96)
            and not (variant.has_bias and tiling.splits * self.accumulators > 256)  # it would spill
            and not (variant.quantizes and self.output_columns % _SCALE_BLOCK)
            and self.stages >= 3
        )

    @property
    def _can_swap(self) -> bool:
        """The epilogue transposes only a plain 16-bit tile."""
        variant = self.variant
        has_terms = variant.has_bias or variant.c_type or variant.gated or variant.weighs_rows
        is_plain = not (has_terms or variant.leaves or variant.quantizes or variant.indexed)
        return variant.output_size == 2 and is_plain

    @property
    def _can_index(self) -> bool:
        """Warps copy that operand in slabs of 64 by 128 bytes, and cannot multicast."""
        if self.variant.indexed == "a":
            return self.tiling.cluster_n == 1
        return self.tiling.cluster_m == 1 and self.b_row_bytes == 128

    @property
    def _can_add_leaves(self) -> bool:
        variant = self.variant
        has_terms = variant.has_bias or variant.c_type or variant.gated or variant.reports_amax
        fits = self._busy_registers + (48 if has_terms else 32) <= self._registers[1]
        fits &= self.strips == self.teams == 1
        fits &= self.own_leaves <= 4 or variant.role != "scatter"  # whose slots are the sender's
        return self.tiling.splits <= variant.leaves and (variant.leaves == 1 or fits)

    def grid(self, clusters: int) -> Grid:
        tile_m, tile_n, cluster_m, cluster_n, splits, *_ = self.tiling
        if self.tiling.swapped:
            return Grid(tile_n, tile_m, cluster_n, cluster_m, splits, clusters)
        return Grid(tile_m, self.output_columns, cluster_m, cluster_n, splits, clusters)

    def recipe(self, traced_spans: int = 0) -> Recipe:
        tiling, variant = self.tiling, self.variant
        macros = {
            "ROLE": f"k{variant.role.title()}",
            "FORM": get_args(Form).index(variant.form),
            "GROUPING": (None, *get_args(Grouping)).index(variant.grouping),
            "INDEXED": ("", "a", "b").index(variant.indexed),
            "WEIGHS_ROWS": int(variant.weighs_rows),
            "REPORTS_AMAX": int(variant.reports_amax),
            "PIECE_COLUMNS": self.piece_columns,
            "COLUMNS_PER_SCALE": self._columns_per_scale,
            "OUTPUT": f"Type({TYPES.index(variant.rounded)})",
            "QUANTIZED_TO": FP8_TYPES.index(variant.output) if variant.quantizes else -1,
            "ACTIVATION": f"Activation({code_of(variant.activation)})",
            "GATED": int(variant.gated),
            "KEEPS_PREACTIVATIONS": int(variant.keeps_preactivations),
            "HAS_BIAS": int(variant.has_bias),
            "HAS_C": int(variant.c_type is not None),
            "C_TYPE": f"Type({TYPES.index(variant.c_type or variant.rounded)})",
            "TILE_M": tiling.tile_m,
            "TILE_N": tiling.tile_n,
            "CLUSTER_M": tiling.cluster_m,
            "CLUSTER_N": tiling.cluster_n,
            "SPLITS": tiling.splits,
            "SWAPPED": int(tiling.swapped),
            "LEAVES": max(1, variant.leaves),
            "ROUNDS_LEAVES": int(variant.rounds_leaves and variant.leaves > 1),
            "CONSUMERS": self.consumers,
            "TEAMS": self.teams,
            "PRODUCER_REGISTERS": self._registers[0],
            "CONSUMER_REGISTERS": self._registers[1],
            "STAGES": self.stages,
            "HOLDS_TILE": int(self.holds_tile),
            "SLOTS": self._shared_plan.slots,
            "SHARED_BYTES": self.shared_bytes,
            "BOX_ROW_BYTES": self.box_row_bytes,
            "A_K_MAJOR": int(self.k_major[0]),
            "B_K_MAJOR": int(self.k_major[1]),
            "B_ROW_BYTES": self.b_row_bytes,
            "LOADERS_OF_B": self.loaders_of_b,
            "WGMMA_TEXT": self._wgmma_text(),
            "WGMMA_ACCUMULATORS(d)": ", ".join(
                f'"+f"(d({i}))' for i in range(self._wgmma_columns // 2)
            ),
        }
        if traced_spans:
            macros["TRACED_SPANS"] = traced_spans
        return Recipe("gemm.cu", tuple(macros.items()), "sm_90a")

    @cached_property
    def _wgmma_columns(self) -> int:
        return self.tiling.tile_m if self.variant.form == "sparse" else self.piece_columns

    def _wgmma_text(self) -> str:
        count, variant = self._wgmma_columns // 2, self.variant
        sparse, types = variant.form == "sparse", (variant.dtype, variant.b_dtype or variant.dtype)
        shape = f"m64n{2 * count}k{16 if variant.form == 'dense' else 32}"
        kinds = ".".join(_PTX_TYPES[name] for name in types)
        operands = [f"{{{', '.join(f'%{i}' for i in range(count))}}}", f"%{count}", f"%{count + 1}"]
        operands += [f"%{count + 3}", f"%{count + 4}"] * sparse + ["accumulate", "1", "1"]
        if not variant.scaled:
            operands += [str(int(not k_major)) for k_major in self.k_major]
        return (
            f'"{{ .reg .pred accumulate; setp.ne.b32 accumulate, %{count + 2}, 0; '
            f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{shape}.f32.{kinds} "
            f'{", ".join(operands)}; }}"'
        )
