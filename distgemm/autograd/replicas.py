"""Moves between a tensor that every rank holds and its shards, where no GEMM is at hand."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.gather import all_gather_gemm
from ..runtime.group import Group
from .custom_ops import define
from .handles import group_of, handle_of

# Every backend carries this type, and copies it bit for bit, so other types travel as it.
_CARRIER = torch.bfloat16


def _fake_all_gather(
    shard: torch.Tensor, group: int, dim: int, sizes: Sequence[int]
) -> torch.Tensor:
    return shard.new_empty((*shard.shape[:dim], sum(sizes), *shard.shape[dim + 1 :]))


def _run_all_gather(
    shard: torch.Tensor, group: int, dim: int, sizes: Sequence[int]
) -> torch.Tensor:
    """A gather GEMM by a matrix that has no columns, which keeps what it gathers."""
    shape = (*shard.shape[:dim], sum(sizes), *shard.shape[dim + 1 :])
    if math.prod(shape) == 0:
        return shard.new_empty(shape)
    outer = math.prod(shape[:dim])
    inner = math.prod(shape[dim + 1 :]) * shard.element_size() // _CARRIER.itemsize
    words = shard.contiguous().as_strided((shard.numel(),), (1,)).view(_CARRIER)
    if dim == 0 and shard.dim() > 1:
        matrix, axis, depth = words.view(shard.shape[0], inner), 0, inner
    else:
        matrix, axis, depth = words.view(outer, shard.shape[dim] * inner), 1, shape[dim] * inner
    gathered, _ = all_gather_gemm(
        matrix,
        words.new_empty((depth, 0)),
        group_of(group),
        axis,
        schedule="sequential",
        return_gathered=True,
    )
    whole: torch.Tensor = gathered.view(shard.dtype).view(shape)
    return whole.detach()  # autograd would not let a view be changed in place


_all_gather = define(
    "all_gather",
    "(Tensor shard, int group, int dim, SymInt[] sizes) -> Tensor",
    _run_all_gather,
    _fake_all_gather,
    collective=True,
)


def _keep_place(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, group, ctx.dim, sizes = inputs
    rank = group_of(group).rank
    ctx.start, ctx.length = sum(sizes[:rank]), sizes[rank]


def _own_part(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return grad.narrow(ctx.dim, ctx.start, ctx.length), None, None, None


_all_gather.register_autograd(_own_part, setup_context=_keep_place)


def gather(shard: torch.Tensor, group: Group, dim: int, extent: int) -> torch.Tensor:
    """The inverse of `group.shard`, for a `dim` that has `extent` in all."""
    whole: torch.Tensor = _all_gather(
        shard, handle_of(group), dim % shard.dim(), group.split(extent)
    )
    return whole


def stack_ranks(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Every rank's tensor, along a new first dimension."""
    return gather(tensor[None], group, 0, group.size)


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group, ctx.extent = group, whole.shape[-1]
        return group.shard(whole, -1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gather(grad, ctx.group, -1, ctx.extent), None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replica: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return replica.view_as(replica)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return stack_ranks(grad, ctx.group).sum(0), None


def shard_features(whole: torch.Tensor, group: Group) -> torch.Tensor:
    """This rank's part of the last dimension. Every rank gets the whole gradient."""
    return _Shard.apply(whole, group)  # type: ignore[no-any-return,no-untyped-call]


def with_summed_gradient(replica: torch.Tensor, group: Group) -> torch.Tensor:
    """The same tensor, for ranks that each apply it to their own part of the data."""
    return _Share.apply(replica, group)  # type: ignore[no-any-return,no-untyped-call]
