"""The public operations. docs/operations.md describes the keywords that they share."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from .autograd import dispatch as _dispatch
from .autograd import experts as _experts
from .autograd import grouped as _grouped_op
from .autograd import replicas as _replicas
from .autograd.handles import handle_of
from .errors import MismatchError
from .ops import gather as _gather
from .ops import grouped as _grouped
from .ops import local as _local
from .ops import reduce as _reduce
from .ops.experts import Inputs
from .ops.operands import Keywords, Tensors, Weight, Weights, check_sizes
from .runtime.group import Group


def gemm(
    a: torch.Tensor,
    b: Weights,
    *,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """`activation(alpha * a @ b + beta * c + bias)` on one device.

    `a` is `[..., K]` and `b` is `[K, N]`, in any layout: for a Linear, pass `weight.T`. A batched
    `b` broadcasts as in `torch.matmul`. A list of `b` gives a list of results, except that
    `activation="swiglu"` turns `b=[gate, up]` into `silu(a @ gate) * (a @ up)`. With
    `return_preactivations` that returns `(result, a @ gate, a @ up)`.

    Keywords: `bias`, `c`, `alpha`, `beta`, `activation`, `out`, `out_dtype`, `amax`, and for FP8
    operands `a_scale` and `b_scale`. `b` may come from `sparsify`.
    """
    if _dispatch.is_needed(a, b, keywords):
        options = {"return_preactivations": return_preactivations}
        return _dispatch.run("gemm", a, b, None, keywords, options)
    return _local.gemm(a, b, return_preactivations=return_preactivations, **keywords)


def grouped_gemm(
    a: torch.Tensor,
    b: Tensors,
    *,
    offs: torch.Tensor | None = None,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """A product for each group, as in `torch._grouped_mm`. `offs` holds each group's end.

    `a [M, K]` and `b [G, K, N]` give `[M, N]`, with groups of rows. `a [M, K]` and `b [K, N]` give
    `[G, M, N]`, with groups of K. `a [G, M, K]` and `b [K, N]` give `[M, N]`, with groups of
    columns. It takes `gemm`'s keywords, except `bias` and `c`.
    """
    if _dispatch.is_needed(a, b, keywords):
        return _grouped_op.run(a, b, offs, return_preactivations, keywords)
    return _grouped.grouped_gemm(
        a, b, offs=offs, return_preactivations=return_preactivations, **keywords
    )


def all_gather_gemm(
    a: torch.Tensor,
    b: Weights,
    group: Group,
    dim: int = 0,
    *,
    gather: str = "a",
    schedule: str = "auto",
    sizes: Sequence[int] | None = None,
    return_gathered: bool = False,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """`cat(every rank's a, dim) @ b`, with `gemm`'s keywords and lists.

    The last `dim` gathers K, and `gather="b"` gathers the columns of `b` instead. Shards may be
    uneven or empty; `sizes`, if given, must be every rank's extent. `return_gathered` returns
    `(gathered, result)`.
    """
    if _dispatch.is_needed(a, b, keywords):
        options = {
            "dim": dim,
            "gather": gather,
            "schedule": schedule,
            "sizes": sizes,
            "return_gathered": return_gathered,
            "return_preactivations": return_preactivations,
        }
        return _dispatch.run("all_gather_gemm", a, b, group, keywords, options)
    return _gather.all_gather_gemm(
        a,
        b,
        group,
        dim,
        gather=gather,
        schedule=schedule,
        sizes=sizes,
        return_gathered=return_gathered,
        return_preactivations=return_preactivations,
        **keywords,
    )


def gemm_reduce_scatter(
    a: torch.Tensor,
    b: Weight,
    group: Group,
    dim: int = 0,
    *,
    schedule: str = "auto",
    sizes: Sequence[int] | None = None,
    reduce_dtype: torch.dtype | None = None,
    **keywords: Unpack[Keywords],
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum over ranks of `a @ b`.

    The parts are `sizes`, or else `group.split`. `reduce_dtype=torch.float32` sends the partial
    sums unrounded. `gemm`'s keywords apply once, to this rank's part of the sum.
    """
    if _dispatch.is_needed(a, b, keywords):
        options = {"dim": dim, "schedule": schedule, "sizes": sizes, "reduce_dtype": reduce_dtype}
        result: torch.Tensor = _dispatch.run("gemm_reduce_scatter", a, b, group, keywords, options)
        return result
    return _reduce.reduce(
        "scatter",
        a,
        b,
        group,
        dim,
        schedule=schedule,
        sizes=sizes,
        reduce_dtype=reduce_dtype,
        **keywords,
    )


def gemm_all_reduce(
    a: torch.Tensor,
    b: Weight,
    group: Group,
    *,
    schedule: str = "auto",
    reduce_dtype: torch.dtype | None = None,
    **keywords: Unpack[Keywords],
) -> torch.Tensor:
    """The sum over ranks of `a @ b`, with the same bits on every rank.

    `reduce_dtype=torch.float32` sends the partial sums unrounded. `gemm`'s keywords apply once,
    to the sum.
    """
    if _dispatch.is_needed(a, b, keywords):
        options = {"schedule": schedule, "reduce_dtype": reduce_dtype}
        result: torch.Tensor = _dispatch.run("gemm_all_reduce", a, b, group, keywords, options)
        return result
    return _reduce.reduce(
        "all-reduce", a, b, group, schedule=schedule, reduce_dtype=reduce_dtype, **keywords
    )


def replicated_gemm(a: torch.Tensor, b: Weights, group: Group, **keywords: Unpack[Keywords]) -> Any:
    """`gemm` where every rank holds the same `a`, whose gradient is the sum of theirs."""
    if _dispatch.is_needed(a, b, keywords):
        return _dispatch.run("gemm", a, b, group, keywords, {})
    return gemm(a, b, **keywords)


def all_gather(
    x: torch.Tensor,
    group: Group,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    sums_gradient: bool = False,
) -> torch.Tensor:
    """`cat(every rank's x, dim)`, for any dtype. `sizes`, if given, is every rank's extent.

    The result counts once in the loss, or with `sums_gradient`, once for each rank.
    """
    sizes = sizes or group.runtime.from_every_rank("all_gather", x.shape[dim])
    whole: torch.Tensor = _replicas._all_gather(x, handle_of(group), dim % x.dim(), list(sizes))
    return sum_gradient(whole, group) if sums_gradient else whole


def all_reduce(x: torch.Tensor, group: Group) -> torch.Tensor:
    """The sum over ranks of `x`, with the same bits on every rank. It counts once in the loss."""
    return _replicas.stack_ranks(x, group).sum(0)


def reduce_scatter(
    x: torch.Tensor, group: Group, dim: int = 0, *, sizes: Sequence[int] | None = None
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum over ranks of `x`."""
    total = sum_gradient(all_reduce(x, group), group)
    return total.split(list(sizes or group.split(x.shape[dim])), dim)[group.rank].clone()


def shard(x: torch.Tensor, group: Group, dim: int = 0) -> torch.Tensor:
    """This rank's part of an `x` that every rank holds. Every rank gets the whole gradient."""
    return _replicas.shard_features(x.movedim(dim, -1), group).movedim(-1, dim)


def sum_gradient(x: torch.Tensor, group: Group) -> torch.Tensor:
    """The same `x`, for ranks that each apply it to their own part of the data."""
    return _replicas.with_summed_gradient(x, group)


def mixture_of_experts(
    x: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    experts: Sequence[torch.Tensor],
    group: Group,
    *,
    sizes: Sequence[int] | None = None,
    slabs: int | None = None,
) -> torch.Tensor:
    """For each of this rank's tokens, a weighted sum of gated MLPs.

    `experts` are this rank's slices of the gate, up and down weights.
    """
    x, *experts = _dispatch._autocast([x, *experts])
    inputs = Inputs(x, indices, weights, *experts)
    if not torch.compiler.is_compiling():
        try:
            inputs.check(group.device)
            sizes = check_sizes(sizes, group.size)
        except (TypeError, ValueError) as error:
            group.runtime.reject(error)
        sizes = sizes or split_sizes(x, group, 0)
    return _experts.run(inputs, group, sizes or [x.shape[0]] * group.size, slabs)


def split_sizes(x: torch.Tensor, group: Group, dim: int) -> Sequence[int]:
    """A row layer scatters by `group.split`, so no other shards would come back as they went."""
    sizes = group.runtime.from_every_rank("a layer without sizes", x.shape[dim])
    if list(sizes) != (expected := group.split(sum(sizes))):
        raise MismatchError(
            f"the ranks hold {list(sizes)} tokens, not group.split's {expected}; "
            f"pass sizes={list(sizes)} to each sequence-parallel layer"
        )
    return sizes
