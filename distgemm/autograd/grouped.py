"""`grouped_gemm` as a custom op, and its gradients.

In every form they are `grad @ b.mT` and `a.mT @ grad` with the same offsets, because transposing
turns the three kinds of group into one another.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..ops import grouped
from ..ops.operands import Operands, Tensors
from ..spec.dtypes import is_fp8, result_dtype
from ..spec.epilogue import ELEMENTWISE
from .custom_ops import define
from .dispatch import _amax_of, _autocast, _entries, _fill, _OutNeedsGradient, _requires_grad
from .gradients import Gradient, _swiglu_backward
from .joining import join_rows

_SCHEMA = (
    "(Tensor a, Tensor[] bs, Tensor? offs, float alpha, str? activation, ScalarType? out_dtype, "
    "bool return_preactivations, Tensor? a_scale, Tensor[]? b_scales) -> Tensor[]"
)


class _Call(NamedTuple):
    a: torch.Tensor
    bs: Sequence[torch.Tensor]
    offs: torch.Tensor | None
    alpha: float = 1.0
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    return_preactivations: bool = False
    a_scale: torch.Tensor | None = None
    b_scales: Sequence[torch.Tensor] | None = None


def _run(*arguments: Any) -> list[torch.Tensor]:
    call = _Call(*arguments)
    results = grouped.grouped_gemm(
        call.a,
        call.bs[0] if len(call.bs) == 1 else call.bs,
        offs=call.offs,
        alpha=call.alpha,
        activation=call.activation,
        out_dtype=call.out_dtype,
        return_preactivations=call.return_preactivations,
        a_scale=call.a_scale,
        b_scale=call.b_scales,
    )
    return _entries(results)


def _fake(*arguments: Any) -> list[torch.Tensor]:
    call = _Call(*arguments)
    a, bs = call.a, call.bs
    leading: Sequence[int] = a.shape[-2:-1]
    if a.dim() == bs[0].dim():  # a product for each group
        leading = (a.shape[0] if call.offs is None else call.offs.shape[0], *leading)
    if call.activation == "swiglu":
        bs = [bs[0]] * (3 if call.return_preactivations else 1)
    dtype = call.out_dtype or result_dtype(a.dtype)
    return [a.new_empty((*leading, b.shape[-1]), dtype=dtype) for b in bs]


_op = define("grouped_gemm", _SCHEMA, _run, _fake, collective=False)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    call = _Call(*inputs)
    gated = call.activation == "swiglu" and call.return_preactivations
    if call.activation is not None and not gated:
        raise ValueError(f"the gradient of {call.activation} needs its pre-activations")
    ctx.set_materialize_grads(False)
    ctx.alpha, ctx.dtype, ctx.shapes = call.alpha, output[0].dtype, [t.shape for t in output]
    a = call.a if any(b.requires_grad for b in call.bs) else None
    ctx.save_for_backward(a, call.offs, *call.bs, *(output[1:] if gated else ()))


def _backward(ctx: Any, grads: list[Gradient]) -> tuple[object, ...]:
    needs_a, needs_bs, *others = ctx.needs_input_grad
    a, offs, *saved = ctx.saved_tensors
    bs, preactivations = saved[: len(needs_bs)], saved[len(needs_bs) :]

    def of_result(index: int) -> torch.Tensor:
        grad = grads[index]
        return bs[0].new_zeros(ctx.shapes[index], dtype=ctx.dtype) if grad is None else grad

    def multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = _op(*_Call(left, [right], offs, ctx.alpha))[0]
        return product

    if preactivations:
        joined = _swiglu_backward(of_result(0), *preactivations)
        if grads[1] is not None or grads[2] is not None:
            joined = joined + torch.cat([of_result(1), of_result(2)], -1)
    else:
        joined = torch.cat([*map(of_result, range(len(bs)))], -1) if bs[1:] else of_result(0)
    joined = joined.to(bs[0].dtype)

    grad_a = multiply(joined, join_rows([b.mT for b in bs])) if needs_a else None
    grad_bs: list[Gradient] = []
    parts = joined.split([b.shape[-1] for b in bs], -1)
    for b, grad, needed in zip(bs, parts, needs_bs, strict=True):
        if not needed:
            grad_bs.append(None)
        elif b.stride(-2) == 1:  # laid out like `b`, or autograd would copy it
            grad_bs.append(multiply(grad.mT, a).mT)
        else:
            grad_bs.append(multiply(a.mT, grad))
    return grad_a, grad_bs, *[None] * len(others)


_op.register_autograd(_backward, setup_context=_keep)


def run(
    a: torch.Tensor,
    b: Tensors,
    offs: torch.Tensor | None,
    return_preactivations: bool,
    keywords: Mapping[str, Any],
) -> Any:
    """Takes a public call through the op."""
    out, amax, activation = (keywords.get(name) for name in ("out", "amax", "activation"))
    if out is None:  # as in torch, a call with `out` is not autocast
        a, b = _autocast(a), _autocast(b)
    if not torch.compiler.is_compiling():  # the dispatcher's own errors would name no argument
        operands = Operands(
            a, b, None, batched=True, return_preactivations=return_preactivations, **keywords
        )
        grouped.check_grouping(operands, offs)
    elif keywords.get("bias") is not None or keywords.get("c") is not None:
        raise ValueError("grouped_gemm takes no bias or c")
    needs_gradient = torch.is_grad_enabled() and _requires_grad((a, b, *keywords.values()))
    if needs_gradient and out is not None:
        raise _OutNeedsGradient("grouped_gemm: out= does not support automatic differentiation")
    if needs_gradient and is_fp8(a.dtype):
        raise ValueError("grouped_gemm has no gradient for FP8 operands or their scales")

    gated, b_scale = activation == "swiglu", keywords.get("b_scale")
    # An activation's gradient needs its input, which a fused epilogue would not have stored.
    apart = needs_gradient and not gated
    results = _op(
        a,
        _entries(b),
        offs,
        keywords.get("alpha", 1.0),
        None if apart else activation,
        keywords.get("out_dtype") if out is None else _entries(out)[0].dtype,
        return_preactivations or (gated and needs_gradient),
        keywords.get("a_scale"),
        None if b_scale is None else _entries(b_scale),
    )
    if apart:
        results = [ELEMENTWISE[activation](result) for result in results]
    elif gated and not return_preactivations:
        results = results[:1]

    if amax is not None:  # an op with gradients may not write to its arguments
        amax.copy_(_amax_of(results[: 1 if gated else None]))
    if out is not None:
        results = [_fill(*pair) for pair in zip(_entries(out), results, strict=True)]
    if gated:
        return tuple(results) if return_preactivations else results[0]
    return results if isinstance(b, list | tuple) else results[0]
