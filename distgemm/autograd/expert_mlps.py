"""One rank's experts under autograd, and the layer that sends tokens to them and back."""

from collections.abc import Sequence
from typing import Any

import torch

from ..gemms.hopper.config import default_sent_type
from ..ops.expert_mlps import Experts, Mlps
from ..ops.routing import Routes, is_recorded, nearest_experts, padded
from ..runtime.group import Group
from ..schedules.program import split
from ..spec.dtypes import DTYPES, name_of
from .dispatch import apply
from .exchange import combine, dispatch


def _trained(experts: Experts) -> list[torch.Tensor]:
    return [experts.down, *experts.inward, *experts.inward_biases]


class _Lean(torch.autograd.Function):
    """Saves less than autograd would, which is a row of `hidden` for each route, twice."""

    @staticmethod
    def forward(
        ctx: Any,
        experts: Experts,
        routes: Routes,
        group: Group,
        x: torch.Tensor,
        weights: torch.Tensor,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        # The products have room for all routes. If most of it is empty, they are made again.
        keeps = 2 * len(experts.down) >= experts.total
        result, kept = Mlps(experts, routes, group).forward(x, weights, keeps)
        ctx.routes, ctx.group, ctx.counts = routes, group, (len(experts.inward), len(kept))
        ctx.options = experts.activation, experts.total, experts.first
        ctx.save_for_backward(*kept, x, weights, *trained)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inward, kept), needs, saved = ctx.counts, ctx.needs_input_grad[3:], ctx.saved_tensors
        # Views, because one of them may depend on another.
        x, weights, down, *rest = inputs = [tensor.view_as(tensor) for tensor in saved[kept:]]
        experts = Experts(rest[:inward], down, *ctx.options, inward_biases=rest[inward:])  # type: ignore[misc]
        with torch.autocast(x.device.type, enabled=False):
            if not torch.is_grad_enabled():
                grads = Mlps(experts, ctx.routes, ctx.group).backward(
                    x, weights, saved[:kept], grad, needs_x=needs[0], trains=any(needs[2:])
                )
                return None, None, None, *grads
            result, _ = Mlps(experts, ctx.routes, ctx.group, apply).forward(x, weights)
        leaves = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(result, leaves, grad, create_graph=True))
        return None, None, None, *[next(found) if needed else None for needed in needs]


def _nothing(x: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Zeros that depend on every input, so that this rank takes part in the backward pass.

    Squaring saves the input, as the other ranks' GEMMs do. A checkpoint runs its collectives again
    when a saved tensor is first needed, and all ranks must do that at the same point.
    """
    result = torch.zeros_like(x)
    for tensor in x, *others:
        result = result + tensor.narrow(0, 0, 0).square().sum().to(x.dtype)
    return result


def partial_results(
    x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, experts: Experts, group: Group
) -> torch.Tensor:
    """For each token, the terms of this rank's experts. `weights` are fp32."""
    count, trained = len(experts.down), [] if experts.scales else _trained(experts)
    bias = [] if experts.down_bias is None else [experts.down_bias]
    if count == 0 or len(x) == 0:
        return _nothing(x, [weights, *trained, *bias])
    own = indices - experts.first if experts.first else indices
    routes = Routes(own, count)
    differentiates = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (x, weights, *trained)
    )
    with torch.autocast(x.device.type, enabled=False):
        if differentiates and not torch.compiler.is_compiling():
            result: torch.Tensor = _Lean.apply(experts, routes, group, x, weights, *trained)  # type: ignore[no-untyped-call]
        else:
            with torch.set_grad_enabled(differentiates):
                mlps = Mlps(experts, routes, group, apply if is_recorded() else None)
                result, _ = mlps.forward(x, weights)
        if not bias:
            return result
        is_chosen = own[..., None] == torch.arange(count, device=own.device)
        shares = weights[..., None].where(is_chosen, 0).sum(1)
        return torch.addmm(result.float(), shares, bias[0].float()).to(x.dtype)


def sent_type(dtype: torch.dtype, group: Group) -> torch.dtype:
    """Of partial sums, and so of the tokens, whose gradient is one."""
    name = name_of(dtype)
    return DTYPES[default_sent_type(name, name)] if group.size > 1 else dtype


def chosen_ranks(indices: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """`[ranks, tokens]`: whether the rank has one of the token's experts."""
    owners = indices // split(experts, ranks)[0]
    every = torch.arange(ranks, dtype=owners.dtype, device=owners.device)
    return (owners == every[:, None, None]).any(2)


def run(
    x: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    group: Group,
    sizes: Sequence[int],
    *,
    whole: bool,
) -> torch.Tensor:
    """For this rank's tokens. Unless the experts are `whole`, every rank has a slice of each."""
    indices, weights = nearest_experts(indices, weights, experts.total)
    if group.size == 1:
        return partial_results(x, indices, weights, experts, group)
    top_k = indices.shape[1]
    # In one message, whose rows are wide enough for the low-latency kernel. If the group fails it
    # is NaN, and the indices must stay in range.
    filler = weights.new_zeros((len(x), padded(4 * top_k) // 2 - 2 * top_k))
    routing = dispatch(torch.cat([weights, indices.float(), filler], 1), None, group, sizes)
    weights = routing[:, :top_k].contiguous()
    indices = routing.detach()[:, top_k : 2 * top_k].int().clamp(0, experts.total - 1)
    chosen = chosen_ranks(indices, experts.total, group.size) if whole else None
    tokens = dispatch(x.to(sent_type(x.dtype, group)), chosen, group, sizes)
    partial = partial_results(tokens, indices, weights, experts, group)
    return combine(partial, chosen, group, sizes).to(x.dtype)
