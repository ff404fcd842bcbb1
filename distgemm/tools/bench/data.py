"""A case's random operands, and the check of its result. Any rank can make any rank's operands."""

import functools
import itertools
import math

import torch

from ...ops.scales import encode_scales
from ...schedules.program import Box, Chunk, Problem, Program
from ...spec.activations import ACTIVATIONS
from ...spec.dtypes import DTYPES
from ...spec.epilogue import activate
from ...spec.frame import EagerFrame
from ...spec.scaled_rows import ScaledRows, copy_shard
from ...spec.sparse import SparseWeight, sparsify
from .case import LAYOUTS, Case
from .factors import Factors, pruned, quantized

_CHECKED_AT_ONCE = 1 << 25

# Hopper keeps 14 bits of an FP8 sum over 128 K, which errs by 1.2e-4 of the result's deviation, as
# a root mean square. This is 16 times that. Losing 128 of 16384 K errs by 0.09.
_FP8_SLACK = 2e-3

# An invariant sum rounds its eight leaves and its total to bf16, and the total has variance 1.
_LEAF_SLACK = 4 * torch.finfo(torch.bfloat16).eps


class Data:
    """Entries are normal, and `b` is scaled so that those of the whole product have variance 1."""

    def __init__(
        self, case: Case, device: torch.device, rank: int, *, mirrored: bool = False
    ) -> None:
        """If `mirrored`, all ranks have the same operands, and the result's blocks are alike."""
        self.case, self.device, self.rank, self._mirrored = case, device, rank, mirrored
        self.dtype = DTYPES[case.result_dtype]
        self.precise = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.factors = self.factors_of(rank)
        self.a, self.b = self.factors.a, self.factors.b
        self._factors = {rank: self.factors}
        self.notes: list[str] = []  # for whoever reads the figures
        self._group_sizes = case.group_sizes() if case.groups else ()
        ends = list(itertools.accumulate(self._group_sizes))
        self.offsets = torch.tensor(ends, dtype=torch.int32, device=device) if ends else None
        shape = (*self.a.shape[:-1], self.b.shape[-1])
        if case.collective == "scatter":
            box = self.problem.result(rank)
            shape = (box.rows, box.columns)
        self.c = self._random(3, rank, *shape) if case.beta else None
        self.bias = self._random(4, 0, case.n) if case.bias else None

    @functools.cached_property
    def problem(self) -> Problem:
        return self.case.problem()

    @functools.cached_property
    def arguments(
        self,
    ) -> tuple[torch.Tensor, torch.Tensor | SparseWeight, torch.Tensor | None, torch.Tensor | None]:
        """The factors, as distgemm takes them."""
        a, b, a_scale, b_scale = self.factors
        return a, sparsify(b.mT) if self.case.sparse else b, a_scale, b_scale

    @functools.cached_property
    def gathered(self) -> torch.Tensor:
        """The whole matrix of a gather, as it travels."""
        a, b, a_scale, b_scale = self.factors
        if a_scale is None or b_scale is None:
            return b.mT if self.case.columns else a
        words = a.new_zeros((len(a), self.problem.whole.columns), dtype=self.dtype)
        frame = EagerFrame(self.device)
        encoding = encode_scales(frame, a, [b], a_scale, [("b_scale", b_scale)])
        copy_shard(frame, words, ScaledRows(a, encoding, of_b=False))
        return words

    def _generator(self, stream: int, rank: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(1000 * stream + rank)

    def _random(self, stream: int, rank: int, *shape: int) -> torch.Tensor:
        generator = self._generator(stream, rank)
        return torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype)

    def operands_of(self, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of the rank's whole local GEMM, as if already gathered, before any FP8."""
        case = self.case
        (m, n, k), (a_k_major, b_k_major) = case.local(rank), LAYOUTS[case.layout]
        batches = (case.batches,) if case.op == "gemm" and case.batches > 1 else ()
        gathered = None if case.collective != "gather" else "b" if case.columns else "a"
        a_seed, b_seed = (0 if gathered == name or self._mirrored else rank for name in "ab")
        a = self._random(1, a_seed, *batches, *((m, k) if a_k_major else (k, m)))
        weights = (case.groups,) if case.groups else batches
        b = self._random(2, b_seed, *weights, *((n, k) if b_k_major else (k, n)))
        b *= case.k**-0.5
        if case.sparse:
            b = pruned(b, self._generator(5, b_seed))
        a, b = a if a_k_major else a.mT, b.mT if b_k_major else b
        if self._mirrored:
            columns = math.gcd(n // case.ranks, 128) if case.columns or not gathered else n
            a.copy_(a[torch.arange(m) % (m if case.columns else m // case.ranks)])
            b.copy_(b[:, torch.arange(n) % columns])
        return a, b

    def factors_of(self, rank: int) -> Factors:
        return quantized(self.case, *self.operands_of(rank))

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Of plain matrices, by torch, with a call for each group."""
        if not self.case.groups:
            return a @ b
        product = a.new_empty((len(a), b.shape[-1]))
        parts = (torch.split(matrix, list(self._group_sizes)) for matrix in (a, product))
        for weight, rows, out in zip(b, *parts, strict=True):
            torch.mm(rows, weight, out=out)
        return product

    def _partial(self, rank: int, box: Box, dtype: torch.dtype) -> torch.Tensor:
        if rank not in self._factors:
            self._factors[rank] = self.factors_of(rank)
        a, b, _, _ = factors = self._factors[rank]
        if self.case.scaling:  # decoded values are not exact in 16 bits
            a, b = factors.decoded(self.precise)
        wide = self.precise if self.case.scaling else dtype
        return (a[box.top : box.bottom].to(wide) @ b[:, box.left : box.right].to(wide)).to(dtype)

    def contents_of(self, program: Program, chunk: Chunk) -> torch.Tensor | None:
        """What a peer would send, for a rig that has no peers."""
        if program.problem != self.problem or self._mirrored:
            return None
        if self.case.collective == "gather":
            return self.gathered[chunk.box.slices(self.problem.whole)]
        senders = ((chunk.sender - back) % self.case.ranks for back in range(chunk.terms))
        partials = [self._partial(rank, chunk.box, self.dtype) for rank in senders]
        return torch.stack(partials).sum(0)

    @functools.cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._reference_in(self.precise)

    def _reference_in(self, precise: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The result in higher precision, and how far from it each element may be."""
        case, eps = self.case, torch.finfo(self.dtype).eps
        if case.collective in ("scatter", "all-reduce"):
            box = self.problem.result(self.rank)
            total = torch.zeros((box.rows, box.columns), dtype=precise, device=self.device)
            magnitude = torch.zeros_like(total)
            for rank in range(case.ranks):
                partial = self._partial(rank, box, precise)
                total += partial
                magnitude += partial.abs_()
            # Each partial sum is rounded to be sent; in a ring, each running sum.
            slack = magnitude.mul_(eps * (case.ranks / 2 if case.schedule == "ring" else 1))
        else:
            total = self.multiply(*self.factors.decoded(precise))
            slack = total.new_zeros(())
        accumulation = 8e-6 * math.sqrt(case.k) + (_FP8_SLACK if case.scaling else 0)
        if case.invariant and self.dtype == torch.bfloat16:
            accumulation += _LEAF_SLACK
        slack = (slack + accumulation) * abs(case.alpha)
        total *= case.alpha
        if self.c is not None:
            total.add_(self.c, alpha=case.beta)
        if self.bias is not None:
            total += self.bias
        if case.gated:
            gate, up = total.chunk(2, -1)
            total = activate(case.activation, gate) * up
            slack = slack * (gate.abs() + up.abs() + 1)
        else:
            if ACTIVATIONS[case.activation].function.squared:
                slack = slack * (2 * total.abs() + 1)
            total = activate(case.activation, total)
        return total, total.abs().mul_(eps).add_(slack).add_(torch.finfo(self.dtype).tiny)

    def errors(self, results: dict[str, torch.Tensor]) -> dict[str, float]:
        """The norm of each one's difference from a product in fp64, over that product's norm."""
        exact, _ = self._reference_in(torch.float64)
        size = float(exact.norm()) or 1.0
        return {name: float((result - exact).norm()) / size for name, result in results.items()}

    def count_wrong(self, result: torch.Tensor, leeway: float = 1) -> int:
        expected, bound = self._reference
        if result.shape != expected.shape:
            return max(result.numel(), expected.numel())
        pieces = (torch.split(t.reshape(-1), _CHECKED_AT_ONCE) for t in (result, expected, bound))
        return sum(
            int((~((got - wanted).abs() <= leeway * allowed)).sum())  # a NaN is wrong too
            for got, wanted, allowed in zip(*pieces, strict=True)
        )


class PerTensorData(Data):
    """What the baselines multiply in place of FP8 in blocks: the same values, with two scales."""

    def factors_of(self, rank: int) -> Factors:
        return super().factors_of(rank).per_tensor()
