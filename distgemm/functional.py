"""The public operations. docs/operations.md describes the keywords that they share."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch

from .autograd import expert_mlps, fp8_results, replicas
from .autograd import experts as _experts
from .autograd import gradients as gradients  # registers them
from .autograd.dispatch import apply
from .autograd.replicas import shard as shard
from .autograd.replicas import sum_gradient as sum_gradient
from .errors import MismatchError
from .ops.expert_mlps import Experts
from .ops.experts import check_inputs
from .ops.local import OFFSETS_RULE
from .ops.routing import nearest_experts
from .ops.table import LOCAL
from .runtime.group import Group, check_group, refuse_invariance
from .spec.activations import ACTIVATIONS
from .spec.dtypes import DTYPES, is_fp8
from .spec.leaves import EXPERTS_VARY
from .spec.quantized import Quantized, unpack
from .spec.sparse import SparseWeight
from .spec.spec import (
    NO_WEIGHT,
    Keywords,
    Operand,
    Weight,
    Weights,
    check_sizes,
    describe,
)

_is_autocasting = torch._C._is_any_autocast_enabled
_LISTS = (list, tuple)


def _call(
    operation: str,
    a: Any,
    b: Any,
    group: Group | None,
    keywords: Mapping[str, Any],
    options: dict[str, Any],
    others: Sequence[tuple[str, Any]] = (),
) -> Any:
    """Describes the call, applies it, and puts its results in the form that it returns."""
    if type(group) is not Group and operation not in LOCAL:
        check_group(group)
    if group is not None and group.invariant:
        options["invariant"] = True  # unless the keywords say otherwise
    try:
        if (type(a) is Quantized or type(b) is Quantized) and b is not NO_WEIGHT:
            a, b, keywords = unpack(a, b, keywords)
        if _is_autocasting() and b is not NO_WEIGHT and keywords.get("out") is None:  # as in torch
            first = b[0] if isinstance(b, _LISTS) and b else b
            a = autocast(a, first.dtype if isinstance(first, SparseWeight) else None)
            b = autocast(b)
        fp8 = None
        if keywords and (
            keywords.get("out_scaling") is not None or is_fp8(keywords.get("out_dtype"))
        ):
            fp8, keywords = keywords.get("out_dtype"), fp8_results.wide_keywords(keywords)
        spec, tensors = describe(operation, a, b, keywords, options, others)
        if fp8 is not None:
            fp8_results.refuse_gradients(spec, tensors)
    except (TypeError, ValueError) as error:
        if group is None or operation in LOCAL or torch.compiler.is_compiling():
            raise
        group.runtime.reject(error)
    results = (
        apply(spec, tensors, group)
        if fp8 is None
        else fp8_results.apply_as(fp8, spec, tensors, group)
    )
    if len(results) == 1 and not isinstance(b, _LISTS):
        return results[0]
    if spec.eps is not None:
        return results[1], results[0]
    count = len(results) - spec.return_gathered * (2 if ",a_scale" in spec.roles else 1)
    result: Any = [*results[:count]] if isinstance(b, _LISTS) else results[0]
    if ACTIVATIONS[spec.activation].gated:
        result = tuple(result) if spec.return_preactivations else result[0]
    if not spec.return_gathered:
        return result
    return results[count] if count + 1 == len(results) else Quantized(*results[count:]), result


def autocast(operand: Any, dtype: torch.dtype | None = None) -> Any:
    """To `dtype`, or else to autocast's own. FP8 and sparse operands stay as they are."""
    if isinstance(operand, _LISTS):
        return [autocast(entry, dtype) for entry in operand]
    if isinstance(operand, torch.Tensor) and operand.dtype in DTYPES.values():
        kind = operand.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return operand.to(dtype or torch.get_autocast_dtype(kind))
    return operand


def gemm(
    a: Operand,
    b: Weights,
    *,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """`activation(alpha * a @ b + beta * c + bias)` on one device.

    `a` is `[..., K]` and `b` is `[K, N]`, in any layout: for a Linear, pass `weight.T`. Batches
    and vectors behave as in `torch.matmul`. A list of `b` gives a list of results, except that a
    gated activation takes `b=[gate, up]`: `"swiglu"` gives `silu(a @ gate) * (a @ up)`. With
    `return_preactivations` that returns `(result, a @ gate, a @ up)`.

    Keywords: `bias`, `c`, `alpha`, `beta`, `activation`, `out`, `out_dtype`, `amax`, `invariant`,
    for FP8 operands `a_scale` and `b_scale`, and for FP8 results `out_scaling`. The operands may
    come from `quantize`, and `b` from `sparsify`.
    """
    options = {"return_preactivations": True} if return_preactivations else {}
    first = b[0] if isinstance(b, _LISTS) and b else b
    dims = first.dim() if isinstance(first, torch.Tensor) else 2
    if dims != 2 and isinstance(a, torch.Tensor) and (dims == 1 or (dims > 2 and a.dim() == 1)):
        return _of_vectors(a, b, -1 if dims == 1 else -2, dict(keywords), options)
    return _call("gemm", a, b, None, keywords, options)


def _of_vectors(
    a: torch.Tensor, b: Any, missing: int, keywords: dict[str, Any], options: dict[str, Any]
) -> Any:
    """A vector is a matrix of one column or row, and the results lack that dimension."""

    def each(function: Any, value: Any) -> Any:
        if isinstance(value, _LISTS):
            return type(value)([each(function, entry) for entry in value])
        return function(value) if isinstance(value, torch.Tensor) else value

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unsqueeze(max(missing, -1 - tensor.dim()))

    if keywords.get("out_scaling") is not None:
        raise ValueError("an FP8 result needs matrices; give the vector a second dimension")
    if missing == -1 and keywords.get("bias") is not None:
        raise ValueError("a vector b gives a result with no columns for a bias; pass it as c")
    a, b = (a, each(widened, b)) if missing == -1 else (a[None], b)
    out, names = keywords.get("out"), ("c", "out", "a_scale" if missing == -2 else "b_scale")
    keywords |= {name: each(widened, keywords[name]) for name in names if name in keywords}
    results = _call("gemm", a, b, None, keywords, options)
    return each(lambda result: result.squeeze(missing), results) if out is None else out


def grouped_gemm(
    a: Operand,
    b: Operand | Sequence[Operand],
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
    if not (offs is None or isinstance(offs, torch.Tensor)):
        raise TypeError(OFFSETS_RULE)
    options = {"return_preactivations": bool(return_preactivations)}
    others = () if offs is None else [("offs", offs)]
    return _call("grouped_gemm", a, b, None, keywords, options, others)


def all_gather_gemm(
    a: Operand,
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
    options = {
        "dim": dim,
        "gather": gather,
        "schedule": schedule,
        "sizes": sizes,
        "return_gathered": bool(return_gathered),
        "return_preactivations": bool(return_preactivations),
    }
    return _call("all_gather_gemm", a, b, group, keywords, options)


def gemm_reduce_scatter(
    a: Operand,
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

    The parts are `sizes`, or else `group.split`. `reduce_dtype` is the type in which the partial
    sums travel. `gemm`'s keywords apply once, to this rank's part of the sum.
    """
    options = {"dim": dim, "schedule": schedule, "sizes": sizes, "reduce_dtype": reduce_dtype}
    result: torch.Tensor = _call("gemm_reduce_scatter", a, b, group, keywords, options)
    return result


def gemm_all_reduce(
    a: Operand,
    b: Weight,
    group: Group,
    *,
    schedule: str = "auto",
    reduce_dtype: torch.dtype | None = None,
    rms_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    **keywords: Unpack[Keywords],
) -> Any:
    """The sum over ranks of `a @ b`, with the same bits on every rank.

    `reduce_dtype` is the type in which the partial sums travel. `gemm`'s keywords apply once, to
    the sum. With a weight for `rms_norm` it returns `(normed, summed)`.
    """
    options: dict[str, Any] = {"schedule": schedule, "reduce_dtype": reduce_dtype}
    if rms_norm is None:
        return _call("gemm_all_reduce", a, b, group, keywords, options)
    options["eps"] = eps
    return _call("gemm_all_reduce", a, b, group, keywords, options, [("rms_norm", rms_norm)])


def all_reduce(
    x: torch.Tensor,
    group: Group,
    *,
    c: torch.Tensor | None = None,
    rms_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scaling: str | None = None,
    invariant: bool | None = None,
) -> Any:
    """The sum over ranks of `x`, plus `c`, with the same bits on every rank.

    With a weight for `rms_norm` it returns `(normed, summed)`, of which `out_scaling` makes only
    the first FP8. The sum counts once in the loss.
    """
    check_group(group)
    is_plain = c is rms_norm is out is None and out_dtype is None and out_scaling is None
    if is_plain and isinstance(x, torch.Tensor) and (invariant is None or type(invariant) is bool):
        # A conjugate is only marked as one, and its memory holds the other sign.
        return replicas.all_reduce(x.resolve_conj() if x.is_complex() else x, group, invariant)
    options, others = ({}, []) if rms_norm is None else ({"eps": eps}, [("rms_norm", rms_norm)])
    keywords: dict[str, Any] = {"c": c, "out": out, "invariant": invariant}
    if out_dtype is not None or out_scaling is not None:
        keywords |= {"out_dtype": out_dtype, "out_scaling": out_scaling}
    return _call("all_reduce", x, NO_WEIGHT, group, keywords, options, others)


def replicated_gemm(a: Operand, b: Weights, group: Group, **keywords: Unpack[Keywords]) -> Any:
    """`gemm` where every rank holds the same `a`, whose gradient is the sum of theirs."""
    return _call("gemm", a, b, group, keywords, {})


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
    options = {"dim": dim, "sizes": sizes, "sums_gradient": sums_gradient}
    result: torch.Tensor = _call("all_gather", x, NO_WEIGHT, group, {}, options)
    return result


def reduce_scatter(
    x: torch.Tensor, group: Group, dim: int = 0, *, sizes: Sequence[int] | None = None
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum over ranks of `x`."""
    return replicas.reduce_scatter(x, group, dim, None if sizes is None else tuple(sizes))


def mixture_of_experts(
    x: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts | Sequence[torch.Tensor],
    group: Group,
    *,
    sizes: Sequence[int] | None = None,
    slabs: int | None = None,
    whole: bool = False,
) -> torch.Tensor:
    """For each of this rank's tokens, a weighted sum of gated MLPs.

    `experts` are this rank's `whole` ones, or else its slices of all, for which the gate, up and
    down weights will do.
    """
    if not isinstance(experts, Experts):
        gate, up, down = experts
        experts = Experts([gate, up], down, "swiglu", len(down))
    x, experts = _checked_experts(x, indices, weights, experts, group)
    if torch.compiler.is_compiling():
        sizes = sizes or [x.shape[0]] * group.size
    else:
        try:
            sizes = check_sizes(sizes, group.size)
        except (TypeError, ValueError) as error:
            group.runtime.reject(error)
        sizes = sizes if whole else sizes or split_sizes(x, group, 0)
    return _experts.run((x, indices, weights), experts, group, sizes, slabs, whole=whole)


def replicated_experts(
    x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, experts: Experts, group: Group
) -> torch.Tensor:
    """The same where every rank holds all tokens, so that only the results have to travel."""
    x, experts = _checked_experts(x, indices, weights, experts, group)
    indices, weights = nearest_experts(indices, weights, experts.total)
    tokens = x.to(expert_mlps.sent_type(x.dtype, group))
    tokens, weights = sum_gradient(tokens, group), sum_gradient(weights, group)
    partial = expert_mlps.partial_results(tokens, indices, weights, experts, group)
    return replicas.all_reduce(partial, group).to(x.dtype)


def _checked_experts(
    x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, experts: Experts, group: Group
) -> tuple[torch.Tensor, Experts]:
    refuse_invariance(group, EXPERTS_VARY)
    x, inward, down = autocast([x, experts.inward, experts.down])
    experts = experts._replace(inward=inward, down=down)
    if not torch.compiler.is_compiling():
        try:
            check_inputs(x, indices, weights, experts, group.device)
        except (TypeError, ValueError) as error:
            group.runtime.reject(error)
    return x, experts


def split_sizes(x: torch.Tensor, group: Group, dim: int) -> Sequence[int]:
    """A row layer scatters by `group.split`, so no other shards would come back as they went."""
    sizes = group.runtime.from_every_rank("a layer without sizes", x.shape[dim])
    if list(sizes) != (expected := group.split(sum(sizes))):
        raise MismatchError(
            f"the ranks hold {list(sizes)} tokens, not group.split's {expected}; "
            f"pass sizes={list(sizes)} to each sequence-parallel layer"
        )
    return sizes
