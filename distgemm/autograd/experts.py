"""The two passes of a mixture of experts as custom ops, and the way to them."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ops import experts
from ..ops.experts import Inputs
from ..ops.routing import Routes, padded
from ..runtime.group import Group, group_with_id
from ..spec.spec import Spec
from . import workarounds
from .custom_ops import define
from .dispatch import apply, refuse_transforms
from .replicas import reduce_scatter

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
    group, (*tokens, gate, up, down) = group_with_id(handle), inputs
    gather = Spec("all_gather", "x", sizes=tuple(sizes), sums_gradient=True)
    x, indices, weights = (apply(gather, [tensor], group)[0] for tensor in tokens)
    nearest = indices.clamp(0, len(gate) - 1)
    routes = Routes(nearest, len(gate))
    gated = Spec("grouped_gemm", "a,b[0],b[1],offs", activation=experts.ACTIVATION)
    (hidden,) = apply(gated, [routes.spread(x), gate.mT, up.mT, routes.ends], None)
    weights = routes.sort(weights.masked_fill(nearest != indices, torch.nan)[..., None])
    operands = [(hidden * weights).to(x.dtype), down.mT, routes.ends]
    partial = routes.unsort(apply(Spec("grouped_gemm", "a,b,offs"), operands, None)[0]).sum(1)
    result = reduce_scatter(partial, group, 0, tuple(sizes))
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


def run(inputs: Inputs, group: Group, sizes: Sequence[int], slabs: int | None) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        refuse_transforms("MixtureOfExperts", inputs)
    keeps = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if not (keeps or torch.compiler.is_compiling()):
        return experts.forward(inputs, group, sizes, slabs, keeps)[0]
    result: torch.Tensor = _forward(*inputs, id(group), sizes, slabs, keeps)[0]
    return result
