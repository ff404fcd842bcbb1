"""The backward pass of the four operations.

A list of `b` counts as one wide matrix, so each operand's gradient is a single GEMM. Which
collectives run depends only on which operands need a gradient, never on a rank's own shapes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..spec.dtypes import result_dtype
from ..spec.sparse import expand
from . import custom_ops, recomputation
from .call import Call, count_gathered, widths_of
from .joining import join_rows
from .swiglu import swiglu_backward

Gradient = torch.Tensor | None

_swiglu_backward = custom_ops.define(
    "swiglu_backward",
    "(Tensor grad, Tensor gate, Tensor up) -> Tensor",
    swiglu_backward,
    lambda grad, gate, up: gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1])),
    collective=False,
)

# An op of its own, because a compiler need not keep the bits of positions that look like NaN.
_dense_weight = custom_ops.define(
    "dense_weight",
    "(Tensor blocks, SymInt depth, SymInt width) -> Tensor",
    lambda blocks, depth, width: expand(blocks, depth, width).mT.contiguous(),
    lambda blocks, depth, width: blocks.new_empty((width, depth)),
    collective=False,
)


class _Product(NamedTuple):
    """The `a @ b` of a forward call, and the gradient of it.

    `a` was kept only if `b` needs a gradient, and otherwise has just its shape.
    `call` holds the forward call's options.
    """

    a: torch.Tensor
    b: torch.Tensor
    grad: torch.Tensor
    grad_gathered: Gradient
    needs_a: bool
    needs_b: bool
    call: Call

    def run(self, name: str, a: torch.Tensor, b: torch.Tensor, **options: Any) -> torch.Tensor:
        return custom_ops.apply(name, self.backward_call(a, b, **options))[0]

    def backward_call(self, a: torch.Tensor, b: torch.Tensor, **options: Any) -> Call:
        call = Call(a, [b], [], alpha=self.call.alpha, group=self.call.group)
        return call._replace(**options)

    def multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.run("gemm", a, b, group=None)

    def gradient_of_b(self, grad: torch.Tensor) -> torch.Tensor:
        """Laid out like `b`, or autograd would copy it before it became a weight's `grad`."""
        a = self.a
        if self.b.dim() == 2:
            a, grad = _as_rows(a), _as_rows(grad)
        if _is_column_major(self.b):
            return self.multiply(grad.mT, a).mT.sum_to_size(self.b.shape)
        return self.multiply(a.mT, grad).sum_to_size(self.b.shape)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _is_column_major(matrix: torch.Tensor) -> bool:
    return matrix.stride(-2) == 1


def _of_gemm(product: _Product) -> tuple[Gradient, Gradient]:
    grad, b, grad_a = product.grad, product.b, None
    if product.needs_a and product.call.group is not None:
        grad_a = product.run("gemm_all_reduce", grad, b.mT)
    elif product.needs_a:
        grad_a = product.multiply(grad, b.mT).sum_to_size(product.a.shape)
    return grad_a, product.gradient_of_b(grad) if product.needs_b else None


def _of_all_reduce(product: _Product) -> tuple[Gradient, Gradient]:
    """Every rank holds the same result and so the same gradient of it: nothing need travel."""
    return _of_gemm(product._replace(call=product.call._replace(group=None)))


def _of_scatter(product: _Product) -> tuple[Gradient, Gradient]:
    call, a, b = product.call, product.a, product.b
    grad_a, *gathered = custom_ops.apply(
        "all_gather_gemm",
        product.backward_call(
            product.grad,
            b.mT if product.needs_a else b.mT[:, :0],
            dim=call.dim,
            sizes=custom_ops.scattered_sizes(call, [*a.shape[:-1], b.shape[-1]]),
            return_gathered=product.needs_b,
        ),
    )
    grad_b = product.gradient_of_b(gathered[0]) if product.needs_b else None
    return grad_a if product.needs_a else None, grad_b


def _of_gather(product: _Product) -> tuple[Gradient, Gradient]:
    """Reduces every kind of gather to that of a matrix's rows or columns."""
    call, a, grad, grad_gathered = product.call, product.a, product.grad, product.grad_gathered
    assert call.sizes is not None
    if call.gather == "b":  # the transposed product gathers rows
        transposed = product._replace(
            a=product.b.mT,
            b=_as_rows(a).mT,
            grad=_as_rows(grad).mT,
            grad_gathered=None if grad_gathered is None else grad_gathered.mT,
            needs_a=product.needs_b,
            needs_b=product.needs_a,
        )
        grad_b, grad_a = _of_matrix_gather(transposed, 0, call.sizes)
        return (
            None if grad_a is None else grad_a.mT.reshape(a.shape),
            None if grad_b is None else grad_b.mT,
        )

    gathers_k = call.dim % a.dim() == a.dim() - 1
    outermost = 0 if gathers_k else call.dim

    def fold(tensor: torch.Tensor) -> torch.Tensor:
        return _as_rows(tensor.movedim(outermost, 0))

    shape = a.movedim(outermost, 0).shape
    folded = product._replace(
        a=fold(a),
        grad=fold(grad),
        grad_gathered=None if grad_gathered is None else fold(grad_gathered),
    )
    inner = 1 if gathers_k else math.prod(shape[1:-1])
    grad_a, grad_b = _of_matrix_gather(folded, int(gathers_k), [n * inner for n in call.sizes])
    return None if grad_a is None else grad_a.reshape(shape).movedim(0, outermost), grad_b


def _of_matrix_gather(
    product: _Product, dim: int, sizes: Sequence[int]
) -> tuple[Gradient, Gradient]:
    grad_a = grad_b = None
    if product.needs_a:
        grad, weight, alpha = product.grad, product.b.mT, product.call.alpha
        if alpha != 1:  # the epilogue would scale the gradient of what was gathered too
            grad = grad * alpha
        if product.grad_gathered is not None:
            # What was gathered is a product with the identity. As more depth of the same GEMM,
            # it needs no collective that the ranks which left it unused would miss.
            identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
            grad = torch.cat([grad, product.grad_gathered], 1)
            weight = torch.cat([weight, identity])
        if dim == 0 and product.needs_b and not torch.is_grad_enabled():
            grad_a, whole = custom_ops.scatter_and_regather(
                grad, weight, product.a, product.call.group, sizes
            )
            return grad_a, product._replace(a=whole).gradient_of_b(product.grad)
        grad_a = product.run("gemm_reduce_scatter", grad, weight, dim=dim, sizes=sizes, alpha=1.0)
    if product.needs_b:
        grad_b = product.run(
            "all_gather_gemm",
            product.a.mT,
            product.grad,
            dim=1 - dim,
            sizes=sizes,
            column_major=_is_column_major(product.b),
        )
    return grad_a, grad_b


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    call = Call(*inputs)
    gated = call.activation == "swiglu" and call.return_preactivations
    if call.activation is not None and not gated:
        raise ValueError(f"the gradient of {call.activation} needs its pre-activations")
    ctx.set_materialize_grads(False)
    ctx.options = call._replace(a=None, bs=(), biases=(), c=None, a_scale=None, b_scales=None)  # type: ignore[arg-type]
    ctx.result_count = len(output) - count_gathered(call) - call.return_amax
    ctx.a_shape, ctx.shapes = call.a.shape, [result.shape for result in output]
    needs_b = any(b.requires_grad for b in call.bs)
    ctx.save_for_backward(call.a if needs_b else None, *call.bs, *(output[1:3] if gated else ()))


def _weights(call: Call) -> list[torch.Tensor]:
    """Each `b`, transposed. A sparse one is expanded, since it is not 2:4 along N."""
    if not call.sparse_shapes:
        return [b.mT for b in call.bs]
    return [_dense_weight(b.blocks, *b.shape) for b in custom_ops.sparse_weights(call)]


def _backward(
    formula: Callable[[_Product], tuple[Gradient, Gradient]], ctx: Any, grads: list[Gradient]
) -> tuple[object, ...]:
    call: Call = ctx.options
    needs = Call(*ctx.needs_input_grad)
    a, *saved = ctx.saved_tensors
    bs, preactivations = saved[: len(needs.bs)], saved[len(needs.bs) :]
    grad_gathered = grads[ctx.result_count] if call.return_gathered else None
    dtype = call.out_dtype or result_dtype(bs[0].dtype)

    def joined(start: int, stop: int) -> torch.Tensor:
        """The gradients of those results side by side, with zeros for any that went unused."""
        parts = [
            bs[0].new_zeros(shape, dtype=dtype) if grad is None else grad
            for grad, shape in zip(grads[start:stop], ctx.shapes[start:stop], strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    if preactivations:
        grad = _swiglu_backward(joined(0, 1), *preactivations)
        if grads[1] is not None or grads[2] is not None:
            grad = grad + joined(1, 3)
    else:
        grad = joined(0, len(bs))

    if type(grad) is not torch.Tensor:
        recomputation.forbid_in_traced_graph()
    grad_a = grad_b = None
    if needs.a or any(needs.bs):  # which FP8 operands never do
        b = join_rows(_weights(call._replace(bs=bs))).mT
        a = b.new_empty(()).expand(ctx.a_shape) if a is None else a
        grad_a, grad_b = formula(
            _Product(a, b, grad.to(b.dtype), grad_gathered, bool(needs.a), any(needs.bs), call)
        )

    def for_each_b(whole: Gradient, needed: Sequence[object]) -> list[Gradient]:
        if whole is None:
            return [None] * len(needed)
        if len(bs) == 1:
            return [whole]
        return list(torch.split(whole, list(widths_of(call._replace(bs=bs))), -1))

    grad_bias = _as_rows(grad).sum(0) if any(needs.biases) else None
    grad_c = None
    if needs.c:
        grad_c = grad if call.beta is None else grad * call.beta
    gradients = dict.fromkeys(Call._fields) | {
        "a": grad_a,
        "bs": for_each_b(grad_b, needs.bs),
        "biases": for_each_b(grad_bias, needs.biases),
        "c": grad_c,
        "b_scales": [None] * len(needs.b_scales) if needs.b_scales else None,
    }
    return tuple(gradients.values())[: len(ctx.needs_input_grad)]


for _name, _formula in (
    ("gemm", _of_gemm),
    ("all_gather_gemm", _of_gather),
    ("gemm_reduce_scatter", _of_scatter),
    ("gemm_all_reduce", _of_all_reduce),
):
    for _op in custom_ops.OPS[_name]:
        _op.register_autograd(functools.partial(_backward, _formula), setup_context=_keep)
