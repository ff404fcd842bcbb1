"""The contenders for a sequence-parallel gated MLP, forward and backward.

M is the tokens, N the intermediate size and K the hidden size. All ranks hold the same tokens and
weights, so a rig knows what its peers would send, and the reference needs only one rank's share.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...functional import all_gather_gemm, gemm, gemm_reduce_scatter
from ...gemms import gating, library
from ...runtime.group import Group
from ...schedules.program import Chunk, Problem, Program, split
from ...spec.dtypes import DTYPES
from ...spec.epilogue import IDENTITY
from ...spec.matrices import Matrices
from .case import Case
from .distributed import Baselines
from .timing import Contender

Tensors = tuple[torch.Tensor, ...]

# Every result has been through several roundings, each relative to its neighbours' size too.
_ROUNDINGS = 8


class Mlp:
    """A step's results are the output, and the gradients of the input and the three weights."""

    def __init__(self, case: Case, group: Group, baselines: Baselines) -> None:
        self._group, self._baselines, dtype = group, baselines, DTYPES[case.dtype]
        generator = torch.Generator(group.device).manual_seed(0)

        def random(rows: int, columns: int, scale: float = 1) -> torch.Tensor:
            values = torch.randn(rows, columns, generator=generator, device=group.device)
            return (values * scale).to(dtype)

        share = case.n // group.size
        self._x = random(case.m // group.size, case.k)  # also stands for the output's gradient
        shapes = (share, case.k), (share, case.k), (case.k, share)
        self._weights = [random(*shape, shape[1] ** -0.5).requires_grad_() for shape in shapes]
        self._joined, self._down = torch.cat(self._weights[:2]).detach(), self._weights[2].detach()
        self._whole = random(case.m, case.k), random(case.m, share), random(case.m, 2 * share)
        self._gather = Problem("gather", split(case.m, group.size), case.k)
        self._scatter = dataclasses.replace(self._gather, collective="scatter")
        self._partials = self._one_rank_alone()

    def _one_rank_alone(self) -> Tensors:
        precise = torch.float64 if self._x.dtype == torch.float32 else torch.float32
        x, gate, up, down = leaves = [
            t.detach().to(precise).requires_grad_() for t in (self._x, *self._weights)
        ]
        y = (F.silu(x @ gate.T) * (x @ up.T)) @ down.T
        return with_gradients(y, leaves, x.detach())

    def contents_of(self, program: Program, chunk: Chunk) -> torch.Tensor:
        problem = program.problem
        if chunk in program.shards:
            return self._x[chunk.box.slices(problem.block(chunk.sender))]
        partial = self._partials[1 if problem.regathers else 0]
        return partial[chunk.box.slices(problem.block(program.rank))]

    def count_wrong(self, results: Tensors, leeway: float = 1) -> int:
        return sum(
            count_outside(result, self._group.size * partial, self._x.dtype, leeway)
            for result, partial in zip(results, self._partials, strict=True)
        )

    def contenders(self) -> dict[str, Contender]:
        transfer = self._baselines.transfer(self._gather, times=5)
        return {
            "distgemm": self._ours,
            "sequential": self._baseline("sequential"),
            "chunked": self._baseline("chunked"),
            "our gemm": lambda _: self._gemms_alone(gemm),
            "library gemm": lambda _: self._gemms_alone(_by_torch),
            "transfer": transfer,
        }

    def _ours(self, index: int) -> Tensors:
        """`GatedMLP`'s two calls. The layer itself needs a mesh, which no rig can have."""
        x, (gate, up, down) = self._x.detach().requires_grad_(), self._weights
        hidden = all_gather_gemm(x, [gate.T, up.T], self._group, activation="swiglu")
        y = gemm_reduce_scatter(hidden, down.T, self._group)
        return with_gradients(y, [x, *self._weights], self._x)

    def _gemms_alone(self, multiply: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
        (x, hidden, both), joined, down = self._whole, self._joined, self._down
        for a, b in [
            (x, joined.T),
            (hidden, down.T),
            (x, down),
            (x.T, hidden),
            (both, joined),
            (both.T, x),
        ]:
            multiply(a, b)

    def _baseline(self, name: str) -> Contender:
        """Megatron's method, which also gathers the input again during the last reduce-scatter."""
        x, joined, down, tokens = self._x, self._joined, self._down, self._gather.whole.rows
        regathering = dataclasses.replace(self._scatter, regathers=True)
        gather, scatter, scatter_and_gather = (
            self._baselines.runner_of(name, problem)
            for problem in (self._gather, self._scatter, regathering)
        )

        def step(index: int) -> Tensors:
            both, y = x.new_empty((tokens, len(joined))), torch.empty_like(x)
            gather(Matrices(x, [joined.T], [both], IDENTITY, x))
            gate, up = both.chunk(2, 1)
            hidden = F.silu(gate).mul_(up)
            scatter(Matrices(hidden, [down.T], [y], IDENTITY))

            of_hidden, whole, of_x = (
                torch.empty_like(hidden),
                x.new_empty((tokens, x.shape[1])),
                torch.empty_like(x),
            )
            gather(Matrices(x, [down], [of_hidden], IDENTITY, x, gathered=whole))
            of_down = _by_torch(whole.T, hidden)
            of_both = gating.backward_by_torch(
                "swiglu", of_hidden, gate, up, torch.empty_like(both)
            )
            scatter_and_gather(Matrices(of_both, [joined], [of_x], IDENTITY, x, gathered=whole))
            return (y, of_x, *_by_torch(of_both.T, whole).chunk(2), of_down)

        return step


def count_outside(
    result: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, leeway: float
) -> int:
    """The elements that are further off than a layer's roundings to `dtype` explain."""
    share = _ROUNDINGS * torch.finfo(dtype).eps + 1e-4
    bound = leeway * share * (expected.abs() + expected.square().mean().sqrt())
    return int((~((result - expected).abs() <= bound)).sum())


def with_gradients(y: torch.Tensor, leaves: list[torch.Tensor], grad: torch.Tensor) -> Tensors:
    # Autograd's own thread would run outside a rig's context.
    with torch.autograd.set_multithreading_enabled(False):
        return (y.detach(), *torch.autograd.grad(y, leaves, grad))


def _by_torch(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    output = a.new_empty((a.shape[0], b.shape[1]))
    library.multiply(a, [b], [output], IDENTITY)
    return output
