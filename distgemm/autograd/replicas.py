"""The plain collectives under autograd, and the moves between a replica and its shards.

A tensor that every rank holds counts once in the loss. Each move's gradient is another of these
moves, so derivatives of any order come out right.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.group import Group
from ..spec.dtypes import is_supported
from ..spec.leaves import add_pairwise
from ..spec.spec import Spec
from .dispatch import BACKWARD, Gradients, apply


def all_reduce(x: torch.Tensor, group: Group, invariant: bool | None = None) -> torch.Tensor:
    invariant = group.invariant if invariant is None else invariant
    if x.dim() == 0:
        return all_reduce(x[None], group, invariant)[0]
    if not is_supported(x.dtype):  # the kernels add in fp32, which would lose digits
        every = apply(Spec("all_gather", "x", sizes=(1,) * group.size), [x[None]], group)[0]
        return add_pairwise(every.unbind()) if invariant else every.sum(0, dtype=x.dtype)
    return apply(Spec("all_reduce", "x", invariant=invariant), [x], group)[0]


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replica: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return replica.view_as(replica)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return all_reduce(grad, ctx.group), None


def sum_gradient(x: torch.Tensor, group: Group) -> torch.Tensor:
    """The same `x`, for ranks that each apply it to their own part of the data."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return _SumGradient.apply(x, group)  # type: ignore[no-any-return,no-untyped-call]


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, whole: torch.Tensor, group: Group, dim: int, sizes: Sequence[int]
    ) -> torch.Tensor:
        ctx.group, ctx.dim, ctx.sizes = group, dim, sizes
        return whole.narrow(dim, sum(sizes[: group.rank]), sizes[group.rank])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        spec = Spec("all_gather", "x", dim=ctx.dim, sizes=tuple(ctx.sizes))
        return apply(spec, [grad], ctx.group)[0], None, None, None


def shard(
    x: torch.Tensor, group: Group, dim: int = 0, sizes: Sequence[int] | None = None
) -> torch.Tensor:
    """This rank's part of an `x` that every rank holds. Every rank gets the whole gradient."""
    return _Shard.apply(x, group, dim, sizes or group.split(x.shape[dim]))  # type: ignore[no-any-return,no-untyped-call]


def _of_all_gather(ctx: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
    spec, (grad,) = ctx.spec, grads
    if grad is None:
        return [None]
    if not spec.sums_gradient:
        return [shard(grad, ctx.group, spec.dim, spec.sizes)]
    return [reduce_scatter(grad, ctx.group, spec.dim, spec.sizes)]


def reduce_scatter(
    x: torch.Tensor, group: Group, dim: int, sizes: Sequence[int] | None
) -> torch.Tensor:
    if not is_supported(x.dtype):
        return shard(all_reduce(x, group), group, dim, sizes).clone()
    spec = Spec("reduce_scatter", "x", dim=dim, sizes=sizes, invariant=group.invariant)
    return apply(spec, [x], group)[0]


def _of_reduce_scatter(ctx: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
    spec, (grad,) = ctx.spec, grads
    if grad is None:
        return [None]
    sizes = spec.sizes or tuple(ctx.group.split(ctx.a_shape[spec.dim]))
    gather = Spec("all_gather", "x", dim=spec.dim, sizes=sizes, sums_gradient=True)
    return apply(gather, [grad], ctx.group)


BACKWARD.update(all_gather=_of_all_gather, reduce_scatter=_of_reduce_scatter)
