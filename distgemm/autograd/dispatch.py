"""Takes a spec to the runtime: directly, through autograd, or through its custom op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..ops.operands import widths_of
from ..ops.table import LOCAL, OPERATIONS
from ..runtime.group import Group, group_with_id
from ..runtime.runtime import check, run_locally
from ..spec.activations import ACTIVATIONS
from ..spec.dtypes import is_fp8
from ..spec.epilogue import activate
from ..spec.leaves import widened
from ..spec.spec import Spec
from .custom_ops import NO_TRANSFORMS, OPS, spec_of

Tensors = Sequence[torch.Tensor]
Gradients = Sequence[torch.Tensor | None]

# By operation: from the context, which tensors need one, and the results' gradients, to theirs.
BACKWARD: dict[str, Callable[[Any, Sequence[bool], Gradients], Gradients]] = {}

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_REAL = {torch.Tensor, torch.nn.Parameter}
_DIFFERENTIABLE = ("a", "b", "x", "bias", "c", "rms_norm")


class _OutNeedsGradient(ValueError, RuntimeError):
    """A bad argument like any other, but torch's own operations raise a RuntimeError for it."""


def apply(spec: Spec, tensors: Tensors, group: Group | None) -> Tensors:
    """A local `gemm` may have a group too: all its ranks then hold the same `a`."""
    differentiates = False
    if _is_grad_enabled():
        for tensor in tensors:
            differentiates |= tensor.requires_grad
    if _is_compiling():
        return _apply_functionally(spec, tensors, group, differentiates, _by_custom_op)
    if _is_transforming() or forward_ad._current_level >= 0:
        refuse_transforms(spec.operation, tensors)
    if _count_dispatch_modes():
        _check_early(spec, tensors, group, differentiates)
        return _apply_functionally(spec, tensors, group, differentiates, _by_custom_op)
    if not differentiates:
        if not (spec.invariant and spec.activation):
            return _run(spec, tensors, group)
        _check_early(spec, tensors, group, differentiates)
        return _apply_functionally(spec, tensors, group, differentiates, _run)
    if spec.roles not in ("a,b", "a,b,bias") or tensors[0].itemsize == 1:
        _check_early(spec, tensors, group, differentiates)
    return _apply_functionally(spec, tensors, group, differentiates, _by_autograd)


def _run(spec: Spec, tensors: Tensors, group: Group | None) -> Tensors:
    if group is None or spec.operation in LOCAL:
        return run_locally(OPERATIONS[spec.operation], spec, tensors)
    return group.runtime.run(OPERATIONS[spec.operation], spec, tensors)


def _by_custom_op(spec: Spec, tensors: Tensors, group: Group | None) -> Tensors:
    results: Tensors = OPS[spec.operation]([*tensors], group and id(group), *spec[1:])
    return results


def _by_autograd(spec: Spec, tensors: Tensors, group: Group | None) -> Tensors:
    return _Differentiable.apply(spec, group, *tensors)  # type: ignore[no-any-return,no-untyped-call]


def refuse_transforms(operation: str, tensors: Tensors) -> None:
    duals = map(forward_ad.unpack_dual, tensors)
    if _is_transforming() or any(dual.tangent is not None for dual in duals):
        raise NotImplementedError(f"{operation} {NO_TRANSFORMS}")


def _check_early(spec: Spec, tensors: Tensors, group: Group | None, differentiates: bool) -> None:
    """Raises on every rank for what the way to the runtime would refuse on this one alone."""
    runtime = None if group is None or spec.operation in LOCAL else group.runtime
    kind, writes = OPERATIONS[spec.operation], ",out" in spec.roles or ",amax" in spec.roles
    # Tensors that are being traced have no addresses, and were checked when they were real.
    if (writes or _count_dispatch_modes()) and all(type(t) in _REAL for t in tensors):
        if runtime is None:
            check(kind, spec, tensors, (None, 0, 1, None, False, None))
        else:
            with runtime.turn():
                runtime.check(kind, spec, tensors)
    try:
        if differentiates:
            _check_differentiable(spec, tensors)
    except ValueError as error:
        if runtime is None:
            raise
        runtime.reject(error)


def _check_differentiable(spec: Spec, tensors: Tensors) -> None:
    if ",out" in spec.roles:
        raise _OutNeedsGradient(
            f"{spec.operation}: out= does not support automatic differentiation, "
            "but one of the arguments requires grad"
        )
    for name, tensor in zip(spec.roles.split(","), tensors, strict=True):
        role = name.split("[")[0]
        if tensor.requires_grad and (role not in _DIFFERENTIABLE or is_fp8(tensor.dtype)):
            raise ValueError(
                f"{spec.operation}: {role} requires grad, but there is no gradient for FP8 "
                "operands, their scales and amax; detach it, or call under torch.no_grad()"
            )


def _apply_functionally(
    spec: Spec,
    tensors: Tensors,
    group: Group | None,
    differentiates: bool,
    run: Callable[[Spec, Tensors, Group | None], Tensors],
) -> Tensors:
    """What has a gradient or is traced may not write to its arguments, so it returns instead."""
    if differentiates and _is_compiling():
        _check_differentiable(spec, tensors)
    if spec.sizes is None and spec.operation in ("all_gather_gemm", "all_gather"):
        assert group is not None
        spec = _with_sizes(spec, tensors, group, differentiates)
    if ",out" not in spec.roles and ",amax" not in spec.roles:
        if spec.activation is None or not (differentiates or spec.invariant):
            return run(spec, tensors, group)
        if not ACTIVATIONS[spec.activation].gated:
            return _activating_afterwards(spec, tensors, group, run)
        if spec.return_preactivations or not differentiates:
            return run(spec, tensors, group)
        results = run(spec._replace(return_preactivations=True), tensors, group)
        return [results[0], *results[3:]]
    named = [*zip(spec.roles.split(","), tensors, strict=True)]
    outs = [tensor for name, tensor in named if name.startswith("out")]
    amaxes = [tensor for name, tensor in named if name == "amax"]
    named = [(name, tensor) for name, tensor in named if not name.startswith(("out", "amax"))]
    spec = spec._replace(
        roles=",".join([name for name, _ in named]),
        out_dtype=outs[0].dtype if outs else spec.out_dtype,
        return_amax=len(amaxes) > 0,  # torch 2.11 cannot trace bool(list)
    )
    results = [*_apply_functionally(spec, [t for _, t in named], group, differentiates, run)]
    for amax in amaxes:
        amax.copy_(results.pop().detach())
    for index, out in enumerate(outs):
        if out.shape != (shape := results[index].shape):
            raise ValueError(
                f"out has shape {tuple(out.shape)}, but must have shape {tuple(shape)}"
            )
        results[index] = out.copy_(results[index])
    return results


def _with_sizes(spec: Spec, tensors: Tensors, group: Group, differentiates: bool) -> Spec:
    """A compiler must know the result's shape, and the backward pass every rank's part."""
    if not _is_compiling():
        return spec._replace(differentiated=differentiates)
    extent = widths_of(spec, tensors)[0] if spec.gather == "b" else tensors[0].shape[spec.dim]
    return spec._replace(sizes=[extent] * group.size)


def _activating_afterwards(
    spec: Spec,
    tensors: Tensors,
    group: Group | None,
    run: Callable[[Spec, Tensors, Group | None], Tensors],
) -> Tensors:
    """An activation's gradient needs its input, which a fused epilogue would not have stored.

    An invariant call gives the same bits with and without gradients, so it always comes here.
    """
    results = run(spec._replace(activation=None, return_amax=False), tensors, group)
    count = len(widths_of(spec, tensors))
    activated = [
        activate(spec.activation, widened(result) if result.is_cpu else result).to(result.dtype)
        for result in results[:count]
    ]
    return [*activated, *results[count:], *([_amax_of(activated)] if spec.return_amax else [])]


def _amax_of(results: Tensors) -> torch.Tensor:
    amax = results[0].new_zeros((), dtype=torch.float32)
    for result in results:
        if result.numel():
            amax = torch.maximum(amax, result.detach().abs().amax())
    return amax


def _remember(
    ctx: Any, spec: Spec, group: Group | None, tensors: Tensors, results: Tensors
) -> None:
    """Saves a tensor in its slot if a gradient needs it, and then the results that one needs."""
    if spec.sizes is None and group is not None and spec.operation.startswith("all_gather"):
        spec = spec._replace(sizes=group.runtime.last_sizes)
    ctx.set_materialize_grads(False)
    ctx.spec, ctx.group, ctx.a_shape = spec, group, tensors[0].shape
    ctx.results = [(result.shape, result.dtype) for result in results]
    saved: list[torch.Tensor | None] = [None] * len(tensors)
    for slot, name in enumerate(spec.roles.split(",")):
        if name in ("b", "offs", "rms_norm") or name.startswith("b["):
            saved[slot] = tensors[slot]
            if name[0] == "b" and tensors[slot].requires_grad:
                saved[0] = tensors[0]
    if spec.activation is not None:
        if not spec.return_preactivations:
            raise ValueError(f"the gradient of {spec.activation} needs its pre-activations")
        saved += results[1:3]
    elif spec.eps is not None:
        saved.append(results[0])
    if spec.return_gathered and is_fp8(tensors[0].dtype):  # even if the result has a gradient
        ctx.mark_non_differentiable(*results[-2 - spec.return_amax :])
    ctx.save_for_backward(*saved)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, group: Group | None, *tensors: torch.Tensor) -> Tensors:
        results = _run(spec, tensors, group)
        _remember(ctx, spec, group, tensors, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        return None, None, *BACKWARD[ctx.spec.operation](ctx, ctx.needs_input_grad[2:], grads)


def _remember_op(name: str, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    tensors, group, *fields = inputs
    _remember(ctx, spec_of(name, fields), group and group_with_id(group), tensors, output)


def _differentiate_op(ctx: Any, grads: Gradients) -> tuple[object, ...]:
    needs, *others = ctx.needs_input_grad
    return [*BACKWARD[ctx.spec.operation](ctx, needs, grads)], *[None] * len(others)


for _name, _op in OPS.items():
    _op.register_autograd(_differentiate_op, setup_context=functools.partial(_remember_op, _name))
