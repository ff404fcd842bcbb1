"""What to measure. Imports no torch, so that bad flags are refused before any rank starts."""

import itertools
import random
import re
from dataclasses import MISSING, dataclass, fields

from ...gemms.hopper.config import Form, form_of
from ...schedules import names_of
from ...schedules.program import Collective, Problem, split
from ...spec.activations import ACTIVATIONS

COLLECTIVES: dict[str, Collective] = {
    "all_gather_gemm": "gather",
    "gemm_reduce_scatter": "scatter",
    "gemm_all_reduce": "all-reduce",
}
OPERATIONS = ("gemm", *COLLECTIVES, "mlp", "experts")

# Contenders: our own call without `invariant`, and torch's GEMM before a compiled activation.
ORDINARY, COMPILED = "ordinary", "torch, compiled"

# The operation, our schedule, and whether columns travel instead of rows.
CUTLASS_SCHEDULES = {
    "AllGather1D_TilingCD_RotatingA": ("all_gather_gemm", "rotate", False),
    "AllGather1D_TilingCD_RotatingB": ("all_gather_gemm", "rotate", True),
    "ReduceScatter1D_TilingA_RotatingC": ("gemm_reduce_scatter", "ring", False),
    "ReduceScatter1D_TilingB_RotatingC": ("gemm_reduce_scatter", "ring", True),
}

# Whether `a` and `b` are contiguous along K. The letters are BLAS's, for row-major matrices.
LAYOUTS = {"nt": (True, True), "nn": (True, False), "tn": (False, False), "tt": (False, True)}

# What each rig is, for whoever reads its figures.
RIGS = {
    "mps": "The ranks share one GPU: this shows that the protocol works, not how fast it is.",
    "paced": "One rank on one GPU, with the peers' chunks paced at NVLink's speed.",
    "scaled": "One rank on 16 SMs of one GPU, with PCIe as its link.",
    "loopback": "One rank on one GPU, whose link is free: it shows what the protocol costs.",
}
ONE_RANK_RIGS = ("paced", "scaled", "loopback")

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_FP8_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "fp8": "float8_e4m3fn"}
SCALINGS = ("tensor", "row", "block")

Size = tuple[int, int, int]


def parse_shape(text: str) -> Size:
    found = re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*[xX]\s*(\d+)\s*", text)
    if not found:
        raise ValueError(f"--shape must look like 8192x7168x8192 (MxNxK), not {text!r}")
    m, n, k = map(int, found.groups())
    return m, n, k


def parse_dtype(text: str, *, fp8: bool = False) -> str:
    names = _DTYPE_NAMES | _FP8_NAMES if fp8 else _DTYPE_NAMES
    name = names.get(text, text)
    if name not in names.values():
        raise ValueError(f"--dtype must be one of {', '.join(names)}, not {text!r}")
    return name


def scaling_for(dtype: str, scaling: str | None) -> str | None:
    """FP8 is scaled per tensor unless the flag says otherwise."""
    return "tensor" if scaling is None and dtype in _FP8_NAMES.values() else scaling


def check_choice(flag: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{flag} must be one of {', '.join(filter(None, choices))}, not {value!r}")


@dataclass(frozen=True)
class Case:
    """Sizes are global. With `columns`, a gather moves `b` and a scatter splits N.

    `scaling` is set for FP8 alone. `groups`, unless it is 0, divides the M rows among weights.
    For "experts" it is their number, of which each token chooses `top_k`.
    """

    op: str
    m: int
    n: int
    k: int
    ranks: int = 1
    batches: int = 1
    dtype: str = "bfloat16"
    schedule: str = "auto"
    columns: bool = False
    layout: str = "nt"
    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: str | None = None
    scaling: str | None = None
    sparse: bool = False
    groups: int = 0
    skew: bool = False
    top_k: int = 0
    backward: bool = False
    invariant: bool = False

    def __post_init__(self) -> None:
        check_choice("--op", self.op, OPERATIONS)
        check_choice("--layout", self.layout, tuple(LAYOUTS))
        check_choice("--activation", self.activation, tuple(ACTIVATIONS))
        names = names_of(COLLECTIVES[self.op]) if self.op in COLLECTIVES else ()
        check_choice(f"--schedule for {self.op}", self.schedule, ("auto", *names))
        if min(self.m, self.n, self.k, self.batches) < 1:
            raise ValueError("--m, --n, --k and --l must be positive")
        if self.op != "gemm" and (self.bias or self.activation):
            raise ValueError("--bias and --activation are measured with --op gemm only")
        if self.op == "mlp" and (self.rows % self.ranks or self.n % self.ranks):
            raise ValueError(
                "--op mlp needs --ranks to divide M (tokens) and N (intermediate size)"
            )
        if self.op == "mlp" and (self.alpha, self.beta, self.batches, self.layout) != (
            1,
            0,
            1,
            "nt",
        ):
            raise ValueError("--op mlp takes no --alpha, --beta, --l or --layout")
        if self.gated and (self.n % 2 or self.beta):
            raise ValueError(
                f"{self.activation} splits N into gate and up, so it needs an even N and no --beta"
            )
        if self.invariant and not (self.is_plain and self.op in ("gemm", *COLLECTIVES)):
            raise ValueError("--invariant takes no FP8, --sparse, --groups, or --op mlp or experts")
        if self.op == "experts":
            self._check_experts()
        elif self.top_k or self.backward:
            raise ValueError("--top-k and --backward are for --op experts")
        else:
            self._check_form()

    def _check_experts(self) -> None:
        if not 1 <= self.top_k <= self.groups:
            raise ValueError("--op experts needs --groups, and a --top-k from 1 to that")
        if not split(self.groups, self.ranks)[-1]:
            raise ValueError(f"{self.groups} experts would leave one of {self.ranks} ranks none")
        if self.n % 8 or self.k % 8:
            raise ValueError("--op experts needs multiples of 8 for N and K, as torch's form does")
        options = self.alpha, self.beta, self.batches, self.layout, self.sparse, self.scaling
        if self.dtype != "bfloat16" or options != (1, 0, 1, "nt", False, None):
            raise ValueError(
                "--op experts is measured in bf16, without --alpha, --beta, --l, --layout, "
                "--sparse or --scaling"
            )

    def _check_form(self) -> None:
        if self.dtype in _FP8_NAMES.values():
            check_choice("--scaling", self.scaling, SCALINGS)
        elif self.scaling is not None:
            raise ValueError("--scaling needs --dtype e4m3 or e5m2")
        if self.sparse and (self.groups or self.dtype not in ("bfloat16", "float16")):
            raise ValueError("--sparse needs --dtype bf16 or fp16, and no --groups")
        if self.skew and not self.groups:
            raise ValueError("--skew needs --groups")
        if self.is_plain:
            return
        flag = "--sparse" if self.sparse else "FP8" if self.scaling else "--groups"
        if self.groups and (self.op != "gemm" or self.dtype == "float32"):
            raise ValueError("--groups needs --op gemm, and a --dtype other than fp32")
        if self.op == "mlp":
            raise ValueError(f"--op mlp trains its weights, so it does not take {flag}")
        layouts = ("nt", "nn") if self.form == "dense" else ("nt",)
        if self.layout not in layouts:
            raise ValueError(f"{flag} needs --layout {' or '.join(layouts)}")
        if self.collective == "gather" and self.columns:
            raise ValueError(f"{flag} is measured with gathers of A only")
        if self.op == "gemm" and self.batches > 1:
            raise ValueError(f"{flag} is measured without --l for --op gemm")
        if self.alpha != 1 or self.beta or self.bias or self.activation:
            raise ValueError(f"{flag} is measured without --alpha, --beta, --bias or --activation")

    def __str__(self) -> str:
        defaults = {field.name: field.default for field in fields(self)}
        unusual = [
            f"{name}={getattr(self, name)}"
            for name, default in defaults.items()
            if default not in (MISSING, getattr(self, name))
        ]
        return " ".join([self.op, f"{self.m}x{self.n}x{self.k}", *unusual])

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation].gated

    @property
    def collective(self) -> Collective | None:
        return COLLECTIVES.get(self.op)

    @property
    def form(self) -> Form:
        return form_of(self.dtype, self.scaling == "block", self.sparse)

    @property
    def is_plain(self) -> bool:
        return self.form == "dense" and not self.groups

    @property
    def result_dtype(self) -> str:
        return "bfloat16" if self.scaling else self.dtype

    @property
    def weight_dtype(self) -> str:
        """e5m2 is for gradients, and cuBLAS does not multiply two such matrices."""
        return _FP8_NAMES["e4m3"] if self.scaling else self.dtype

    @property
    def operands(self) -> str:
        """In words, for a heading."""
        scaled = f" scaled by {self.scaling}" if self.scaling else ""
        words = self.dtype + scaled + ", 2:4 sparse" * self.sparse + ", skewed groups" * self.skew
        words += ", invariant" * self.invariant
        return words + f", top {self.top_k}" * bool(self.top_k) + ", with backward" * self.backward

    def group_sizes(self) -> tuple[int, ...]:
        """Skewed groups follow Zipf's law in a seeded order, and the lightest eighth are empty."""
        if not self.skew:
            return split(self.m, self.groups)
        used = self.groups - (max(1, self.groups // 8) if self.groups > 2 else 0)
        draw = random.Random(0).random
        places = sorted(range(self.groups), key=lambda _: draw())
        sums = [0, *itertools.accumulate((place < used) / (place + 1) for place in places)]
        ends = (round(self.m * (part / sums[-1])) for part in sums)
        return tuple(end - start for start, end in itertools.pairwise(ends))

    def problem(self) -> Problem:
        """The matrix that travels, and each rank's share of it."""
        assert self.collective is not None
        along, across = (self.n, self.rows) if self.columns else (self.rows, self.n)
        sizes = split(along, self.ranks)
        if self.collective != "gather":
            return Problem(self.collective, sizes, across, int(self.columns))
        if self.scaling is None:
            return Problem("gather", sizes, self.k)
        from ...spec.scaled_rows import words_in_row  # which imports torch

        return Problem("gather", sizes, words_in_row(self.k, self.scaling == "block"))

    @property
    def rows(self) -> int:
        """A distributed operation's batches share `b`, so they are more rows."""
        return self.m if self.op == "gemm" else self.m * self.batches

    def local(self, rank: int = 0) -> Size:
        """The GEMM that a rank computes. Rank 0's is the largest."""
        m, n, k = self.rows, self.n, self.k
        if self.op == "gemm":
            return m, n, k
        if self.op == "experts":  # if the router favours none
            return -(-m * self.top_k * split(self.groups, self.ranks)[rank] // self.groups), n, k
        if self.collective in ("scatter", "all-reduce"):
            return m, n, split(k, self.ranks)[rank]
        if self.columns:
            return split(m, self.ranks)[rank], n, k
        return m, split(n, self.ranks)[rank], k

    @property
    def flops(self) -> int:
        """Of one rank."""
        m, n, k = self.local()
        # An MLP has three weights, each in one forward and two backward products.
        products = {"gemm": self.batches, "mlp": 9, "experts": 9 if self.backward else 3}
        return 2 * m * n * k * products.get(self.op, 1)
