"""The way into a mixture of experts, and the two passes of its pipeline as custom ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ops import experts
from ..ops.expert_mlps import Experts
from ..ops.experts import Inputs
from ..ops.routing import padded
from ..runtime.group import Group, group_with_id
from ..runtime.task import Plan
from ..schedules.program import Chunking
from ..spec.dtypes import name_of
from . import expert_mlps, workarounds
from .custom_ops import define
from .dispatch import refuse_transforms

_ARGUMENTS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor gate, Tensor up, Tensor down, "
    "int group, SymInt[] sizes, int? slabs"
)


def _unflatten(arguments: Sequence[Any]) -> tuple[Any, ...]:
    handle, *options = arguments[len(Inputs._fields) :]
    return Inputs(*arguments[: len(Inputs._fields)]), group_with_id(handle), *options


def _fake_forward(*arguments: Any) -> list[torch.Tensor]:
    (x, indices, _, gate, _, _), _, sizes, _, keeps = _unflatten(arguments)
    kept = (sum(sizes), indices.shape[1], gate.shape[1])
    return [x.new_empty(shape) for shape in (x.shape, *[kept] * (2 * keeps))]


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    (x, indices, _, *weights), _, _, _, trains_experts, _, _ = _unflatten(arguments)
    shapes = [weight.shape for weight in weights] if trains_experts else []
    of_tokens = x.shape[0], padded(x.shape[1] + indices.shape[1])
    return [x.new_empty(shape) for shape in (of_tokens, *shapes)]


_forward = define(
    "experts",
    f"({_ARGUMENTS}, bool keeps) -> Tensor[]",
    lambda *arguments: experts.forward(*_unflatten(arguments)),
    _fake_forward,
    collective=True,
)
_backward = define(
    "experts_backward",
    f"({_ARGUMENTS}, bool trains_experts, Tensor grad, Tensor[] kept) -> Tensor[]",
    lambda *arguments: experts.backward(*_unflatten(arguments)),
    _fake_backward,
    collective=True,
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    *tensors, group, sizes, slabs, _ = inputs
    ctx.options = group, sizes, slabs
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiable_gradients(
    inputs: Inputs, grad: torch.Tensor, handle: int, sizes: Sequence[int]
) -> list[torch.Tensor | None]:
    """Repeats the forward pass out of operations that have derivatives of every order."""
    inputs = Inputs(*(tensor.view_as(tensor) for tensor in inputs))  # one may depend on another
    x, indices, weights, gate, up, down = inputs
    sliced = Experts([gate, up], down, experts.ACTIVATION, len(down))
    result = expert_mlps.run(x, indices, weights, sliced, group_with_id(handle), sizes, whole=False)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(result, leaves, grad, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _differentiate(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[object, ...]:
    *tensors, of_gate, of_up = ctx.saved_tensors
    x, indices = tensors[:2]
    grad = torch.zeros_like(x) if grads[0] is None else grads[0]
    if type(grad) is not torch.Tensor:
        workarounds.forbid_recomputation()
    if torch.is_grad_enabled():
        return *_differentiable_gradients(Inputs(*tensors), grad, *ctx.options[:2]), *[None] * 4
    trains = any(ctx.needs_input_grad[3:6])
    both, *of_experts = _backward(*tensors, *ctx.options, trains, grad, [of_gate, of_up])
    hidden, top_k = x.shape[1], indices.shape[1]
    of_tokens = both[:, :hidden], None, both.narrow(1, hidden, top_k)
    return *of_tokens, *(of_experts or [None] * 3), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)


def _in_slabs(
    inputs: Inputs, group: Group, sizes: Sequence[int], slabs: int | None
) -> torch.Tensor:
    keeps = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if not (keeps or torch.compiler.is_compiling()):
        return experts.forward(inputs, group, sizes, slabs, keeps)[0]
    result: torch.Tensor = _forward(*inputs, id(group), sizes, slabs, keeps)[0]
    return result


def _agree(
    tokens: Sequence[torch.Tensor], own: Experts, group: Group, sizes: Sequence[int] | None
) -> tuple[Sequence[torch.Tensor], Sequence[int]]:
    """Returns the tokens and every rank's number of them.

    The backward pass has a round for each input that needs a gradient. So an input that needs one
    on any rank gets one on all, even on a rank that has no tokens or only frozen experts.
    """
    (x, indices, weights), runtime = tokens, group.runtime
    trains = any(tensor.requires_grad for tensor in own.tensors())
    needs = [
        torch.is_grad_enabled() and n for n in (x.requires_grad, weights.requires_grad, trains)
    ]
    activation = own.activation if isinstance(own.activation, str) else None
    shared = {
        "num_experts": own.total,
        "activation": activation,
        "has_bias": bool(own.inward_biases),
    }
    with runtime.turn():
        sizes, said = experts.agree("MixtureOfExperts", x, indices, group, sizes, needs, **shared)
    backend = runtime.backend_for(name_of(own.down.dtype), "rows")
    if group.size == 1:
        name, why = runtime.transport.name, "no token travels"
        runtime.last_plan = Plan("direct", backend, name, Chunking(), None, math.nan, why)
    needs_x, needs_weights, trained = zip(*said, strict=True)
    if any(needs_x) and not x.requires_grad:
        x = x.detach().requires_grad_()
    if (any(needs_weights) or len(set(trained)) > 1) and not weights.requires_grad:
        weights = weights.detach().requires_grad_()
    return (x, indices, weights), sizes


def run(
    tokens: Sequence[torch.Tensor],
    own: Experts,
    group: Group,
    sizes: Sequence[int] | None,
    slabs: int | None,
    *,
    whole: bool,
) -> torch.Tensor:
    """`tokens` are `x`, its indices and its weights. Only `whole` experts need no `sizes`."""
    if not torch.compiler.is_compiling():
        refuse_transforms("MixtureOfExperts", [*tokens, *own.tensors()])
    extras = len(own.inward_biases) + len(own.scales)  # torch 2.11 cannot trace `not` of a tuple
    is_plain = own.activation == experts.ACTIVATION and extras == 0
    if is_plain and not whole and group.size > 1:
        assert sizes is not None
        (x, indices, weights), (gate, up) = tokens, own.inward
        return _in_slabs(Inputs(x, indices, weights, gate, up, own.down), group, sizes, slabs)
    if not torch.compiler.is_compiling():
        tokens, sizes = _agree(tokens, own, group, sizes)
    assert sizes is not None
    x, indices, weights = tokens
    return expert_mlps.run(x, indices, weights, own, group, sizes, whole=whole)
