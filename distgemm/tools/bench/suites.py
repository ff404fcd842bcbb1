"""Named sets of shapes, from models under 8-way tensor parallelism."""

from typing import NamedTuple

from .case import Size

_RANKS = 8
_TOKENS = (64, 512, 2048, 8192)


class Layer(NamedTuple):
    """A rank's GEMM, and whether it follows a gather, precedes a reduction, or neither."""

    size: Size
    kind: str


_LLAMA_3_70B = [
    Layer((m, n, k), kind)
    for n, k, kind in [
        (1280, 8192, "gather"),
        (7168, 8192, "gather"),
        (8192, 1024, "reduction"),
        (8192, 3584, "reduction"),
    ]
    for m in _TOKENS
]
_GPT_3 = [Layer((4096, 6144, 12288), "gather"), Layer((4096, 12288, 6144), "reduction")]
_CUTLASS = [Layer((16384, 13312, 16384), "gather")]
_SQUARE = [Layer((size, size, size), "local") for size in (4096, 8192)]

# The planner's constants were fitted to none of these. The gathers are from Yi 34B, Command R,
# Phi-3 Medium and Llama 2 13B, and the reductions from Falcon 40B, GPT-NeoX 20B and BLOOM.
_HELD_OUT = [
    *(Layer((m, 1152, 7168), "gather") for m in (768, 3072)),
    *(Layer((m, 5632, 8192), "gather") for m in (512, 1536)),
    *(Layer((m, 4480, 5120), "gather") for m in (2560, 6144)),
    *(Layer((m, 1920, 5120), "gather") for m in (1024, 5120)),
    *(Layer((m, 8192, 4096), "reduction") for m in (512, 3072, 6144)),
    *(Layer((m, 6144, 3072), "reduction") for m in (1536, 5120)),
    *(Layer((m, 14336, 7168), "reduction") for m in (512, 2560)),
]
# Gemma 2 27B and Qwen2.5 14B over 4 and 2 ranks, where the tiles make only a wave or two.
_MIDDLE = [
    Layer((m, n, k), "local")
    for n, k in [
        *((2048, 4608), (18432, 4608), (4608, 1024), (4608, 9216)),
        *((3584, 5120), (13824, 5120), (5120, 2560), (5120, 6912)),
    ]
    for m in (150, 260, 410, 700, 1300)
]
# The q, k and v of Llama 3.2 3B, Qwen2.5 32B and Gemma 2 27B over 8 ranks, and Mistral NeMo over 4.
_NARROW = [
    Layer((m, n, k), "local")
    for n, k in [(640, 3072), (896, 5120), (1024, 4608), (1536, 5120)]
    for m in (2000, 3000, 4500, 7000, 10000)
]

SUITES = {
    "all": _LLAMA_3_70B + _GPT_3 + _CUTLASS + _SQUARE,
    "llama-3-70b": _LLAMA_3_70B,
    "gpt-3": _GPT_3,
    "cutlass": _CUTLASS,
    "square": _SQUARE,
    "held-out": _HELD_OUT,
    "middle": _MIDDLE,
    "narrow": _NARROW,
}


def shapes_in(suite: str, op: str) -> list[Size]:
    """For `gemm`, the local shapes. Otherwise the global shapes of the layers that use `op`."""
    if suite not in SUITES:
        raise ValueError(f"--suite must be one of {', '.join(SUITES)}, not {suite!r}")
    layers = SUITES[suite]
    if op == "gemm":
        return [layer.size for layer in layers]
    if op == "mlp":
        return [
            (m, k * _RANKS, n)
            for (m, n, k), kind in layers
            if kind == "reduction" and k * _RANKS > n
        ]
    if op == "all_gather_gemm":
        return [(m, n * _RANKS, k) for (m, n, k), kind in layers if kind == "gather"]
    return [(m, n, k * _RANKS) for (m, n, k), kind in layers if kind == "reduction"]
