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

SUITES = {
    "all": _LLAMA_3_70B + _GPT_3 + _CUTLASS + _SQUARE,
    "llama-3-70b": _LLAMA_3_70B,
    "gpt-3": _GPT_3,
    "cutlass": _CUTLASS,
    "square": _SQUARE,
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
