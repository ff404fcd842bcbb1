"""The checks of a mixture of experts, and the pipeline for sliced ones: a round for each pass."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import MismatchError
from ..gemms.hopper.config import default_sent_type
from ..runtime.group import Group
from ..runtime.pipeline import Pipeline
from ..runtime.task import Plan
from ..schedules import slabs
from ..schedules.program import Chunking, Problem
from ..spec import signature
from ..spec.dtypes import DTYPES, is_supported, name_of
from . import routed_gemm
from .expert_mlps import Experts
from .routing import Routes, Tokens, pack, packed_width, padded

ACTIVATION = "swiglu"

# Each slab reads every expert's weights again, which this many rows of each hide.
_ROWS_PER_EXPERT = 512
_MOST_SLABS = 4  # each costs the host a score of launches


class Inputs(NamedTuple):
    """This rank's tokens with their routing, and its slice of every expert."""

    x: torch.Tensor  # [tokens, hidden]
    indices: torch.Tensor  # [tokens, top_k]
    weights: torch.Tensor  # [tokens, top_k]
    gate: torch.Tensor  # [experts, features, hidden]
    up: torch.Tensor  # [experts, features, hidden]
    down: torch.Tensor  # [experts, hidden, features]

    def check(self, device: torch.device) -> None:
        check_inputs(*self[:3], Experts(self[3:5], self.down, ACTIVATION, len(self.down)), device)


def check_inputs(
    x: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    device: torch.device,
) -> None:
    matrices = [*experts.inward, experts.down]
    named = [("x", x), ("expert_indices", indices), ("expert_weights", weights)]
    for name, tensor in named + [("an expert's weight", matrix) for matrix in matrices]:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise TypeError(f"{name} must be dense, but has layout {tensor.layout}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the call runs on {device}")
    differs = not experts.scales and any(matrix.dtype != x.dtype for matrix in matrices)
    if differs or not is_supported(x.dtype):
        raise TypeError(
            f"x has dtype {x.dtype} and the experts {experts.down.dtype}; "
            f"all need the same one of {', '.join(DTYPES)}"
        )
    if indices.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise TypeError(
            "expert_indices must be int32 or int64 and expert_weights floating point, "
            f"not {indices.dtype} and {weights.dtype}"
        )
    if x.shape[1:] != (hidden := experts.down.shape[1],):
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be [tokens, {hidden}]")
    fits = indices.dim() == 2 and len(indices) == len(x) and indices.shape[1] > 0
    if not fits or weights.shape != indices.shape:
        raise ValueError(
            f"expert_indices and expert_weights must both be [{len(x)}, top_k], "
            f"not {tuple(indices.shape)} and {tuple(weights.shape)}"
        )
    if experts.scales and torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
        raise ValueError(
            "experts with FP8 weights have no backward pass, but their input requires grad; "
            "run them under torch.no_grad() or torch.inference_mode()"
        )


def agree(
    name: str,
    x: torch.Tensor,
    indices: torch.Tensor,
    group: Group,
    sizes: Sequence[int] | None,
    own: Any = None,
    **shared: Any,
) -> tuple[list[int], list[Any]]:
    """Returns every rank's number of tokens, and its `own`. This rank must have its turn."""
    runtime = group.runtime
    fields = signature.Shared(
        dtype=name_of(x.dtype),
        hidden_size=x.shape[1],
        top_k=indices.shape[1],
        sizes=None if sizes is None else list(sizes),
        capturing=runtime.transport.is_capturing(),
        **shared,
    )
    message = signature.encode(name, fields, (len(x), own))
    _, said = signature.compare(runtime.agreement.exchange(message, "MixtureOfExperts"))
    held = [count for count, _ in said]
    if sizes is not None and held != fields.sizes:
        raise MismatchError(f"{name}: the ranks hold {held} tokens, not sizes={fields.sizes}")
    return held, [each for _, each in said]


def slabs_for(routes: int, experts: int) -> int:
    return max(1, min(_MOST_SLABS, routes // (experts * _ROWS_PER_EXPERT)))


class _Pass:
    """One call, once the ranks have agreed on it. Making it raises on every rank or on none."""

    def __init__(
        self, name: str, inputs: Inputs, group: Group, sizes: Sequence[int], count: int | None
    ) -> None:
        self.runtime = runtime = group.runtime
        self._inputs, self._group, self._sizes = inputs, group, tuple(sizes)
        try:
            inputs.check(group.device)
        except (TypeError, ValueError) as error:
            runtime.reject(error)
        self._experts, _, self._hidden = inputs.gate.shape
        self._top_k = inputs.indices.shape[1]
        # The type of the partial sums. Tokens share their round, and travel as its words.
        dtype = name_of(inputs.x.dtype)
        self.sent = DTYPES[default_sent_type(dtype, dtype) if group.size > 1 else dtype]
        agree(name, *inputs[:2], group, sizes, num_experts=self._experts, slabs=count)

        backend = runtime.backend_for(name_of(inputs.x.dtype), "rows")
        self._count = count or slabs_for(sum(sizes) * self._top_k, self._experts)
        self._count = max(1, min(self._count, max(sizes))) if group.size > 1 else 1
        cut = "as asked for" if count else "by the rows of each expert"
        why = runtime.why(f"slabs of tokens, {cut}")
        schedule = "hierarchical" if runtime.transport.hosts else "direct"
        runtime.last_plan = Plan(
            schedule, backend, runtime.transport.name, Chunking(self._count), None, math.nan, why
        )

    @contextlib.contextmanager
    def pipeline(self, vectors: int, result_width: int) -> Iterator[Pipeline]:
        """For tokens of so many vectors. It may grow the group's memory."""
        transport, dtype, program = self.runtime.transport, self.sent, None
        problem = Problem(
            "scatter", self._sizes, result_width, regathers=True, hosts=transport.hosts
        )
        if problem.ranks > 1 and problem.whole.area:
            width = packed_width(self._top_k, self._hidden, vectors, self._inputs.x.dtype)
            width = width * self._inputs.x.itemsize // dtype.itemsize
            programs = slabs.build(problem, self._count, width)
            transport.reserve(max(each.elements for each in programs) * dtype.itemsize)
            program = programs[transport.rank]
        with self.runtime.poisoning_on_error():
            round = None if program is None else transport.open(program, dtype)
            yield Pipeline(round, slabs.cut(problem, self._count))

    def pack(self, *vectors: torch.Tensor) -> torch.Tensor:
        rows = pack(vectors, self._inputs.indices, self._inputs.weights, self._experts)
        return rows.view(self.sent)

    def unpack(self, rows: torch.Tensor) -> tuple[Tokens, Routes]:
        tokens = Tokens(rows.view(self._inputs.x.dtype), self._top_k, self._hidden)
        return tokens, Routes(tokens.indices, self._experts)

    def for_each_route(self, width: int) -> torch.Tensor:
        return self._inputs.x.new_empty((sum(self._sizes), self._top_k, width))

    def multiply(
        self, a: torch.Tensor, bs: Sequence[torch.Tensor], routes: Routes, **options: Any
    ) -> torch.Tensor:
        return routed_gemm.multiply(a, bs, routes, self._group, **options)[0]


@torch.no_grad()
def forward(
    inputs: Inputs, group: Group, sizes: Sequence[int], count: int | None, keeps: bool
) -> list[torch.Tensor]:
    """The result, and with `keeps` the two pre-activations, sorted within each of `count` slabs."""
    x, _, _, gate, up, down = inputs

    def apply_experts(rows: torch.Tensor, place: slice) -> torch.Tensor:
        tokens, routes = call.unpack(rows)
        own = [whole[place].flatten(0, 1) for whole in kept]
        weighs = routed_gemm.can_weigh(x.dtype)
        hidden = call.multiply(
            *(tokens.vector(0), [gate.mT, up.mT], routes),
            tokens="a",
            activation=ACTIVATION,
            weights=tokens.weights if weighs else None,
            keeps=keeps,
            out=[torch.empty_like(own[0]), *own] if keeps else None,
        )
        partial = call.multiply(hidden, [down.mT], routes, out_dtype=call.sent)
        return routes.collect(partial, None if weighs else tokens.weights)

    with group.runtime.turn():
        call = _Pass("MixtureOfExperts", inputs, group, sizes, count)
        with call.pipeline(1, x.shape[1]) as pipeline:
            kept = [call.for_each_route(gate.shape[1]) for _ in range(2 * keeps)]
            pipeline.run(call.pack(x), apply_experts)
            return [pipeline.finish().to(x.dtype), *kept]


@torch.no_grad()
def backward(
    inputs: Inputs,
    group: Group,
    sizes: Sequence[int],
    count: int | None,
    trains_experts: bool,
    grad: torch.Tensor,
    kept: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The gradients of `x` and the routing weights side by side, then those of the experts."""
    name = f"the backward pass of {'trained' if trains_experts else 'frozen'} experts"
    x, indices, _, gate, up, down = inputs
    widths = [x.shape[1], indices.shape[1]]
    vectors = [grad, x] if trains_experts else [grad]

    def differentiate(rows: torch.Tensor, place: slice) -> torch.Tensor:
        tokens, routes = call.unpack(rows)
        own = [whole[place].flatten(0, 1) for whole in kept]
        grad_hidden = call.multiply(tokens.vector(0), [down], routes, tokens="a")
        hidden, grad_joined, grad_weights = routes.through_gate(
            ACTIVATION, grad_hidden, own, tokens.weights
        )
        if trains_experts:
            routes.unsort(grad_joined, all_grad_joined[place])
            routes.unsort(hidden, all_hidden[place])
        partial = rows.new_empty((len(rows), padded(sum(widths))))
        of_x, of_weights = torch.split(partial[:, : sum(widths)], widths, 1)
        of_routes = call.multiply(grad_joined, [joined], routes, out_dtype=call.sent)
        of_x.copy_(routes.collect(of_routes))
        # Such a weight's index was out of range.
        of_weights.copy_(grad_weights.masked_fill_(tokens.weights.isnan(), torch.nan))
        return partial

    with contextlib.ExitStack() as stack:
        stack.enter_context(group.runtime.turn())
        call = _Pass(name, inputs, group, sizes, count)
        pipeline = stack.enter_context(call.pipeline(len(vectors), padded(sum(widths))))
        joined, features = torch.cat([gate, up], 1), gate.shape[1] * trains_experts
        all_grad_joined, all_hidden = map(call.for_each_route, (2 * features, features))
        rows = pipeline.run(call.pack(*vectors), differentiate)
        grads = []
        if trains_experts:  # over all slabs at once, or each would pass over these gradients
            tokens, routes = call.unpack(rows)
            halves = routes.sort(all_grad_joined).tensor_split(2, 1)
            grads = [call.multiply(h.T, [tokens.vector(1)], routes, tokens="b") for h in halves]
            hidden = routes.sort(all_hidden)
            grads.append(call.multiply(tokens.vector(0).T, [hidden], routes, tokens="a"))
        return [pipeline.finish([grad.flatten(0, 1) for grad in grads]).to(x.dtype), *grads]
