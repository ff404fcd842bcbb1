"""Takes a public call to its custom op, if it needs one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..dtypes import DTYPES
from ..epilogue import ELEMENTWISE
from ..group import Group
from ..ops.distributed import check_group
from ..ops.operands import Operands, Tensors, check_choice, check_dim, check_sizes
from ..schedules import SCHEDULES
from . import custom_ops
from . import gradients as gradients  # registers them
from .call import Call
from .handles import handle_of
from .turns import from_every_rank, reject

_is_compiling = torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_LISTS = (list, tuple)
_OPS = {
    "gemm": custom_ops.gemm,
    "all_gather_gemm": custom_ops.all_gather_gemm,
    "gemm_reduce_scatter": custom_ops.gemm_reduce_scatter,
    "gemm_all_reduce": custom_ops.gemm_all_reduce,
}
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
    out = keywords.get("out")
    if out is None:  # as in torch, a call with `out` is not autocast
        a, b = _autocast(a), _autocast(b)
    needs_gradient = _is_grad_enabled() and _requires_grad((a, b, *keywords.values()))
    if not _is_compiling():
        peers = None if name == "gemm" else group
        try:
            _check(name, a, b, peers, keywords, options)
            _check_out(name, out, needs_gradient)
        except (TypeError, ValueError) as error:
            reject(peers, error)
    else:
        _check_out(name, out, needs_gradient)

    call = _describe(a, b, group, **keywords, **options)
    if name == "all_gather_gemm" and call.sizes is None:
        assert group is not None
        call = call._replace(sizes=_gathered_sizes(call, group, needs_gradient))
    results = _differentiably(name, call) if needs_gradient else _OPS[name](*call)

    gathered = results.pop() if call.return_gathered else None
    if out is not None:
        results = [_fill(*pair) for pair in zip(_entries(out), results, strict=True)]
    if call.activation == "swiglu":
        result = tuple(results) if call.return_preactivations else results[0]
    else:
        result = results if isinstance(b, _LISTS) else results[0]
    return (gathered, result) if call.return_gathered else result


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, _LISTS) else [value]


def _autocast(operand: Any) -> Any:
    if isinstance(operand, _LISTS):
        return [_autocast(entry) for entry in operand]
    if isinstance(operand, torch.Tensor) and operand.dtype in DTYPES.values():
        kind = operand.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return operand.to(torch.get_autocast_dtype(kind))
    return operand


def _check(
    name: str,
    a: torch.Tensor,
    b: Tensors,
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
        raise TypeError(f"reduce_dtype must be {a.dtype} or torch.float32, not {dtype!r}")


def _check_out(name: str, out: object, needs_gradient: bool) -> None:
    if out is not None and needs_gradient:
        raise _OutNeedsGradient(
            f"{name}: out= does not support automatic differentiation, "
            "but one of the arguments requires grad"
        )


def _describe(
    a: torch.Tensor,
    b: Tensors,
    group: Group | None,
    *,
    bias: Any = None,
    out: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
    sizes: Sequence[int] | None = None,
    **others: Any,
) -> Call:
    bs, biases = _entries(b), []
    if any(entry is not None for entry in _entries(bias)):
        # Autograd does not look into a list that has a None in it.
        biases = [
            a.new_zeros(matrix.shape[-1]) if entry is None else entry
            for matrix, entry in zip(bs, _entries(bias), strict=True)
        ]
    return Call(
        a,
        bs,
        biases,
        out_dtype=out_dtype if out is None else _entries(out)[0].dtype,
        group=None if group is None else handle_of(group),
        sizes=None if sizes is None else list(sizes),
        **others,
    )


def _gathered_sizes(call: Call, group: Group, needs_gradient: bool) -> list[int] | None:
    """A compiler must know the result's shape, and the backward pass every rank's part."""
    extent = call.bs[0].shape[-1] if call.gather == "b" else call.a.shape[call.dim]
    if _is_compiling():
        return [extent] * group.size
    if not needs_gradient:
        return None
    return list(from_every_rank(group, "all_gather_gemm with gradients", "all_gather_gemm", extent))


def _differentiably(name: str, call: Call) -> list[torch.Tensor]:
    """An activation's gradient needs its input, which a fused epilogue would not have stored."""
    if call.activation == "swiglu":
        results: list[torch.Tensor] = _OPS[name](*call._replace(return_preactivations=True))
        return results if call.return_preactivations else [results[0], *results[3:]]
    results, count = _OPS[name](*call._replace(activation=None)), len(call.bs)
    return [ELEMENTWISE[call.activation](result) for result in results[:count]] + results[count:]


def _fill(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have {tuple(result.shape)}")
    return out.copy_(result)
