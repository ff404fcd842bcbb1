"""Takes a public call to its custom op, if it needs one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..ops.distributed import check_group
from ..ops.operands import Operands, Tensors, Weights, check_choice, check_dim, check_sizes
from ..runtime.group import Group
from ..schedules import SCHEDULES
from ..spec.dtypes import DTYPES, is_fp8, result_dtype
from ..spec.epilogue import ELEMENTWISE
from ..spec.sparse import SparseWeight
from . import custom_ops
from . import gradients as gradients  # registers them
from .call import Call, count_gathered, widths_of
from .handles import handle_of
from .turns import from_every_rank, reject

_is_compiling = torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_LISTS = (list, tuple)
_SCHEDULE_NAMES = {
    "all_gather_gemm": ("auto", *SCHEDULES["gather"]),
    "gemm_reduce_scatter": ("auto", *SCHEDULES["scatter"]),
    "gemm_all_reduce": ("auto", *SCHEDULES["all-reduce"]),
}


class _OutNeedsGradient(ValueError, RuntimeError):
    """A bad argument like any other, but torch's own operations raise a RuntimeError for it."""


def is_needed(a: Any, b: Any, keywords: Mapping[str, Any]) -> bool:
    """Every call pays for this, so the commonest come first."""
    if _is_compiling() or (_is_autocasting() and keywords.get("out") is None):
        return True
    if not _is_grad_enabled():
        return False
    if type(a) in _TENSORS and type(b) in _TENSORS:
        if a.requires_grad or b.requires_grad:
            return True
        return _requires_grad(keywords.values()) if keywords else False
    return _requires_grad((a, b, *keywords.values()))


def _requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if getattr(value, "requires_grad", False):
            return True
        if isinstance(value, _LISTS) and _requires_grad(value):
            return True
    return False


def run(
    name: str,
    a: torch.Tensor,
    b: Any,
    group: Group | None,
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Any:
    """`keywords` are those that all operations share, and `options` other fields of a `Call`."""
    if name != "gemm":
        check_group(group)
    out, amax = keywords.get("out"), keywords.get("amax")
    if out is None:  # as in torch, a call with `out` is not autocast
        a, b = _autocast(a, _sparse_dtype(b)), _autocast(b)
    needs_gradient = _is_grad_enabled() and _requires_grad((a, b, *keywords.values()))
    if not _is_compiling():
        peers = None if name == "gemm" else group
        try:
            _check(name, a, b, peers, keywords, options)
            if needs_gradient:
                _check_differentiable(name, a, b, keywords)
        except (TypeError, ValueError) as error:
            reject(peers, error)
    elif needs_gradient:
        _check_differentiable(name, a, b, keywords)

    call = _describe(a, b, group, **keywords, **options)
    if name == "all_gather_gemm" and call.sizes is None:
        assert group is not None
        call = call._replace(sizes=_gathered_sizes(call, group, needs_gradient))
    results = _differentiably(name, call) if needs_gradient else custom_ops.apply(name, call)

    if amax is not None:
        amax.copy_(results.pop().detach())
    gathered: Any = results.pop() if call.return_gathered else None
    if count_gathered(call) == 2:  # FP8 has no gradient, even if the result has one
        gathered = results.pop().detach(), gathered.detach()
    if out is not None:
        results = [_fill(*pair) for pair in zip(_entries(out), results, strict=True)]
    if call.activation == "swiglu":
        result: Any = tuple(results) if call.return_preactivations else results[0]
    else:
        result = results if isinstance(b, _LISTS) else results[0]
    return (gathered, result) if call.return_gathered else result


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, _LISTS) else [value]


def _sparse_dtype(b: Any) -> torch.dtype | None:
    first = b[0] if isinstance(b, _LISTS) and b else b
    return first.dtype if isinstance(first, SparseWeight) else None


def _autocast(operand: Any, dtype: torch.dtype | None = None) -> Any:
    """To `dtype`, or else to autocast's own. FP8 and sparse operands stay as they are."""
    if isinstance(operand, _LISTS):
        return [_autocast(entry, dtype) for entry in operand]
    if isinstance(operand, torch.Tensor) and operand.dtype in DTYPES.values():
        kind = operand.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return operand.to(dtype or torch.get_autocast_dtype(kind))
    return operand


def _check(
    name: str,
    a: torch.Tensor,
    b: Weights,
    group: Group | None,
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
) -> None:
    """Finds what torch's dispatcher would refuse on this rank alone. The op checks the rest."""
    Operands(
        a,
        b,
        group.device if group else None,
        batched=group is None,
        return_preactivations=options.get("return_preactivations", False),
        **keywords,
    )
    if group is None:
        return
    if name == "all_gather_gemm":
        check_choice("gather", options["gather"], ("a", "b"))
    elif isinstance(b, _LISTS):
        raise TypeError(f"b must be one tensor in {name}, not a list")
    check_choice("schedule", options["schedule"], _SCHEDULE_NAMES[name])
    check_dim(options.get("dim", 0), a.dim(), "a" if "gather" in options else "the result")
    check_sizes(options.get("sizes"), group.size)
    if not isinstance(dtype := options.get("reduce_dtype"), torch.dtype | None):
        usual = result_dtype(a.dtype)
        raise TypeError(f"reduce_dtype must be {usual} or torch.float32, not {dtype!r}")


def _check_differentiable(
    name: str, a: torch.Tensor, b: Weights, keywords: Mapping[str, Any]
) -> None:
    if keywords.get("out") is not None:
        raise _OutNeedsGradient(
            f"{name}: out= does not support automatic differentiation, "
            "but one of the arguments requires grad"
        )
    operands = [("a", a), ("b", b)] if is_fp8(a.dtype) else []
    for argument, value in [*operands, *keywords.items()]:
        if argument not in ("bias", "c") and _requires_grad([value]):
            raise ValueError(
                f"{name}: {argument} requires grad, but FP8 operands, their scales and amax have "
                "no gradient; detach it, or call under torch.no_grad()"
            )


def _describe(
    a: torch.Tensor,
    b: Weights,
    group: Group | None,
    *,
    bias: Any = None,
    b_scale: Tensors | None = None,
    amax: torch.Tensor | None = None,
    out: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
    sizes: Sequence[int] | None = None,
    **others: Any,
) -> Call:
    bs, biases = _entries(b), []
    if any(entry is not None for entry in _entries(bias)):
        # Autograd does not look into a list that has a None in it.
        biases = [
            a.new_zeros(matrix.shape[-1], dtype=result_dtype(a.dtype)) if entry is None else entry
            for matrix, entry in zip(bs, _entries(bias), strict=True)
        ]
    if b_scale is not None:
        others["b_scales"] = _entries(b_scale)
    if _sparse_dtype(b) is not None:
        others["sparse_shapes"] = [extent for weight in bs for extent in weight.shape]
        bs = [weight.blocks.detach() for weight in bs]
    return Call(
        a,
        bs,
        biases,
        out_dtype=out_dtype if out is None else _entries(out)[0].dtype,
        group=None if group is None else handle_of(group),
        sizes=None if sizes is None else list(sizes),
        return_amax=amax is not None,
        **others,
    )


def _gathered_sizes(call: Call, group: Group, needs_gradient: bool) -> list[int] | None:
    """A compiler must know the result's shape, and the backward pass every rank's part."""
    extent = widths_of(call)[0] if call.gather == "b" else call.a.shape[call.dim]
    if _is_compiling():
        return [extent] * group.size
    if not needs_gradient:
        return None
    return list(from_every_rank(group, "all_gather_gemm with gradients", "all_gather_gemm", extent))


def _differentiably(name: str, call: Call) -> list[torch.Tensor]:
    """An activation's gradient needs its input, which a fused epilogue would not have stored."""
    if call.activation == "swiglu":
        results = custom_ops.apply(name, call._replace(return_preactivations=True))
        return results if call.return_preactivations else [results[0], *results[3:]]
    if call.activation is None:
        return custom_ops.apply(name, call)
    results = custom_ops.apply(name, call._replace(activation=None, return_amax=False))
    count = len(call.bs)
    activated = [ELEMENTWISE[call.activation](result) for result in results[:count]]
    return activated + results[count:] + ([_amax_of(activated)] if call.return_amax else [])


def _amax_of(results: Sequence[torch.Tensor]) -> torch.Tensor:
    amax = results[0].new_zeros((), dtype=torch.float32)
    for result in results:
        if result.numel():
            amax = torch.maximum(amax, result.detach().abs().amax())
    return amax


def _fill(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have {tuple(result.shape)}")
    return out.copy_(result)
