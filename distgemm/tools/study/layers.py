"""The GEMMs that a study is about, from ranges of sizes or from a suite."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..bench.case import COLLECTIVES
from ..bench.suites import shapes_in

GATHERS, REDUCTIONS = ("all_gather_gemm",), ("gemm_reduce_scatter", "gemm_all_reduce")
LARGEST_SIZE = 2**31 - 1
MOST_POINTS = 20_000  # days of measuring, so more is a slip


class Layer(NamedTuple):
    """A global shape, and the operations that it suits."""

    name: str
    m: int
    n: int
    k: int
    ops: tuple[str, ...] = tuple(COLLECTIVES)


class Gemm(NamedTuple):
    """One of a model's. It follows a gather or else precedes a reduction."""

    name: str
    n: int
    k: int
    gathers: bool
    calls: int  # in a forward pass


class Model(NamedTuple):
    """`head_groups` is how many parts its attention can be cut into, with every head whole."""

    kind: str
    blocks: int
    head_groups: int
    split_parameters: int
    whole_parameters: int  # which every rank holds
    gemms: list[Gemm]

    def __str__(self) -> str:
        billions = (self.split_parameters + self.whole_parameters) / 1e9
        return f"{self.kind}, with {self.blocks} blocks and {billions:.3g} billion parameters"

    def layers(self, tokens: list[int]) -> list[Layer]:
        return [
            Layer(name, m, n, k, GATHERS if gathers else REDUCTIONS)
            for name, n, k, gathers, _ in self.gemms
            for m in tokens
        ]


def parse_sizes(flag: str, text: str, largest: int = LARGEST_SIZE) -> list[int]:
    """Numbers and START:END:STEP ranges, which include their end, separated by commas."""
    sizes: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,18})(?::(\d{1,18})(?::(\d{1,18}))?)?", part.strip())
        if not found:
            raise ValueError(f"{flag} must look like 8, 1,2,4 or 512:8192:512, not {text!r}")
        start, end, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if end < start or not step:
            raise ValueError(f"{flag}: the range {part.strip()} must go up, as START:END:STEP")
        if start < 1 or end > largest:
            raise ValueError(f"{flag} must be from 1 to {largest}, not {part.strip()}")
        count = len(sizes) + len(range(start, end + 1, step))
        check_count(count, f"sizes in {flag}", "does each range have a step?")
        sizes += range(start, end + 1, step)
    return sorted(set(sizes))


def check_count(count: int, what: str, remedy: str = "divide it into several") -> None:
    if count > MOST_POINTS:
        raise ValueError(
            f"there are {count} {what}, and a study has at most {MOST_POINTS} points; {remedy}"
        )


def grid(ms: list[int], ns: list[int], ks: list[int]) -> list[Layer]:
    check_count(len(ms) * len(ns) * len(ks), "combinations of --m, --n and --k")
    return [Layer("", m, n, k) for n, k, m in itertools.product(ns, ks, ms)]


def of_suite(suite: str) -> list[Layer]:
    layers = [
        Layer("", *size, ops) for ops in (GATHERS, REDUCTIONS) for size in shapes_in(suite, ops[0])
    ]
    if not layers:
        raise ValueError(f"--suite {suite} has no shape of a distributed layer")
    return layers


def with_tokens(layers: Iterable[Layer], tokens: list[int]) -> list[Layer]:
    """Each layer with each M in place of its own."""
    return list(dict.fromkeys(layer._replace(m=m) for layer in layers for m in tokens))
