"""The backward pass of the GEMMs and of `all_reduce`. It can itself be differentiated.

A list of `b` counts as one wide matrix, so each operand's gradient is a single GEMM. Which
collectives run depends only on which operands need a gradient, never on a rank's own shapes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..gemms import gating
from ..runtime.group import Group
from ..spec.leaves import add_columns, add_to_size
from ..spec.sparse import expand
from ..spec.spec import Spec, having, index_in
from . import workarounds
from .custom_ops import define
from .dispatch import BACKWARD, Gradients, apply
from .replicas import sum_gradient

Gradient = torch.Tensor | None

_gated_backward = define(
    "gated_backward",
    "(str activation, Tensor grad, Tensor gate, Tensor up, bool invariant) -> Tensor",
    gating.backward,
    lambda _, grad, gate, *others: gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1])),
    collective=False,
)

# An op of its own, because a compiler need not keep the bits of positions that look like NaN.
_dense_weight = define(
    "dense_weight",
    "(Tensor blocks, SymInt depth, SymInt width) -> Tensor",
    lambda blocks, depth, width: expand(blocks, depth, width).mT.contiguous(),
    lambda blocks, depth, width: blocks.new_empty((width, depth)),
    collective=False,
)


class _Product(NamedTuple):
    """The `a @ b` of a forward call, and the gradient of it.

    `a` was kept only if `b` needs a gradient, and otherwise has just its shape.
    """

    a: torch.Tensor
    b: torch.Tensor
    grad: torch.Tensor
    grad_gathered: Gradient
    needs_a: bool
    needs_b: bool
    spec: Spec
    group: Group
    offs: Sequence[torch.Tensor]

    def run(self, name: str, *tensors: torch.Tensor, **options: Any) -> Sequence[torch.Tensor]:
        options = {"alpha": self.spec.alpha, "invariant": self.spec.invariant, **options}
        return apply(Spec(name, **options), tensors, self.group)

    def multiply(self, a: torch.Tensor, b: torch.Tensor, invariant: bool = False) -> torch.Tensor:
        name, roles = ("grouped_gemm", "a,b,offs") if self.offs else ("gemm", "a,b")
        spec = Spec(name, roles, self.spec.alpha, invariant=invariant)
        return apply(spec, [a, b, *self.offs], None)[0]

    def gradient_of_b(self, grad: torch.Tensor, invariant: bool = False) -> torch.Tensor:
        """Laid out like `b`, or autograd would copy it before it became a weight's `grad`."""
        a = self.a
        if self.b.dim() == 2 and not self.offs:
            a, grad = _as_rows(a), _as_rows(grad)
        if _is_column_major(self.b):
            return self.multiply(grad.mT, a, invariant).mT.sum_to_size(self.b.shape)
        return self.multiply(a.mT, grad, invariant).sum_to_size(self.b.shape)


_Formula = Callable[[_Product], tuple[Gradient, Gradient]]


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _is_column_major(matrix: torch.Tensor) -> bool:
    return matrix.stride(-2) == 1


def _of_local(product: _Product) -> tuple[Gradient, Gradient]:
    """Also with groups, because transposing turns their three kinds into one another."""
    grad, grad_a, invariant = product.grad, None, product.spec.invariant
    b_is_input = bool(product.offs) and product.a.dim() == 3  # its groups are of columns
    if product.needs_a:
        grad_a = product.multiply(grad, product.b.mT, invariant and not b_is_input)
        grad_a = (add_to_size if invariant else torch.Tensor.sum_to_size)(grad_a, product.a.shape)
    if not product.needs_b:
        return grad_a, None
    return grad_a, product.gradient_of_b(grad, invariant and b_is_input)


def _of_gemm(product: _Product) -> tuple[Gradient, Gradient]:
    if product.group is None:
        return _of_local(product)
    grad_a = None
    if product.needs_a:
        (grad_a,) = product.run("gemm_all_reduce", product.grad, product.b.mT)
    own = product._replace(a=sum_gradient(product.a, product.group), needs_a=False)
    return grad_a, _of_local(own)[1]


def _of_all_reduce(product: _Product) -> tuple[Gradient, Gradient]:
    """Every rank holds the same result and so the same gradient of it: nothing need travel."""
    return _of_local(product._replace(grad=sum_gradient(product.grad, product.group)))


def _of_scatter(product: _Product) -> tuple[Gradient, Gradient]:
    spec, a, b = product.spec, product.a, product.b
    extent = [*a.shape[:-1], b.shape[-1]][spec.dim]
    grad_a, *gathered = product.run(
        "all_gather_gemm",
        product.grad,
        b.mT if product.needs_a else b.mT[:, :0],
        dim=spec.dim,
        sizes=spec.sizes or tuple(product.group.split(extent)),
        return_gathered=product.needs_b,
    )
    grad_b = product.gradient_of_b(gathered[0]) if product.needs_b else None
    return grad_a if product.needs_a else None, grad_b


def _of_gather(product: _Product) -> tuple[Gradient, Gradient]:
    """Reduces every kind of gather to that of a matrix's rows or columns."""
    spec, a, grad, grad_gathered = product.spec, product.a, product.grad, product.grad_gathered
    assert spec.sizes is not None
    if spec.gather == "b":  # the transposed product gathers rows
        transposed = product._replace(
            a=product.b.mT,
            b=_as_rows(a).mT,
            grad=_as_rows(grad).mT,
            grad_gathered=None if grad_gathered is None else grad_gathered.mT,
            needs_a=product.needs_b,
            needs_b=product.needs_a,
        )
        grad_b, grad_a = _of_matrix_gather(transposed, 0, tuple(spec.sizes))
        return (
            None if grad_a is None else grad_a.mT.reshape(a.shape),
            None if grad_b is None else grad_b.mT,
        )

    gathers_k = spec.dim % a.dim() == a.dim() - 1
    outermost = 0 if gathers_k else spec.dim

    def fold(tensor: torch.Tensor) -> torch.Tensor:
        return _as_rows(tensor.movedim(outermost, 0))

    shape = a.movedim(outermost, 0).shape
    folded = product._replace(
        a=fold(a),
        grad=fold(grad),
        grad_gathered=None if grad_gathered is None else fold(grad_gathered),
    )
    inner = 1 if gathers_k else math.prod(shape[1:-1])
    sizes = tuple(size * inner for size in spec.sizes)
    grad_a, grad_b = _of_matrix_gather(folded, int(gathers_k), sizes)
    return None if grad_a is None else grad_a.reshape(shape).movedim(0, outermost), grad_b


def _of_matrix_gather(
    product: _Product, dim: int, sizes: tuple[int, ...]
) -> tuple[Gradient, Gradient]:
    spec, grad_a, grad_b = product.spec, None, None
    # Only the input's gradient is invariant, and in a transposed product `b` is the input.
    of_a, of_b = (spec.invariant and spec.gather == operand for operand in "ab")
    if product.needs_a:
        grad, weight, alpha = product.grad, product.b.mT, spec.alpha
        if alpha != 1 and spec.return_gathered:  # the epilogue would scale that gradient too
            grad, alpha = grad * alpha, 1.0
        if product.grad_gathered is not None:
            # What was gathered is a product with the identity. As more depth of the same GEMM,
            # it needs no collective that the ranks which left it unused would miss.
            identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
            grad = torch.cat([grad, product.grad_gathered], 1)
            weight = torch.cat([weight, identity])
        options = {"dim": dim, "sizes": sizes, "alpha": alpha, "invariant": of_a}
        # Shards and partial sums travel as one type, so that they can share a round.
        if (
            dim == 0
            and product.needs_b
            and not torch.is_grad_enabled()
            and grad.dtype != torch.half
            and not of_a
        ):
            tensors = grad, weight, product.a
            grad_a, a = product.run("scatter_and_regather", *tensors, roles="a,b,shard", **options)
            return grad_a, product._replace(a=a).gradient_of_b(product.grad, of_b)
        (grad_a,) = product.run("gemm_reduce_scatter", grad, weight, **options)
    if product.needs_b:
        (grad_b,) = product.run(
            "all_gather_gemm",
            product.a.mT,
            product.grad,
            dim=1 - dim,
            sizes=sizes,
            column_major=_is_column_major(product.b),
            invariant=of_b,
        )
    return grad_a, grad_b


def lie_back_to_back(weights: Sequence[torch.Tensor]) -> bool:
    return all(weight.is_contiguous() for weight in weights) and all(
        first.untyped_storage() is second.untyped_storage()
        and first.storage_offset() + first.numel() == second.storage_offset()
        for first, second in itertools.pairwise(weights)
    )


def _joined(spec: Spec, bs: Sequence[torch.Tensor]) -> torch.Tensor:
    """`cat(bs, -1)`, which is free if they lie back to back and nothing is recording."""
    if shapes := spec.sparse_shapes:  # expanded, since it is not 2:4 along N
        weights: list[torch.Tensor] = [
            _dense_weight(b, *shapes[2 * i : 2 * i + 2]) for i, b in enumerate(bs)
        ]
    elif len(bs) == 1:
        return bs[0]
    else:
        weights = [b.mT for b in bs]
    first = weights[0]
    is_recorded = torch.is_grad_enabled() or type(first) is not torch.Tensor
    if is_recorded or first.dim() > 2 or not lie_back_to_back(weights):
        return (torch.cat(weights, -2) if len(weights) > 1 else first).mT
    rows, columns = sum(len(weight) for weight in weights), first.shape[1]
    return first.as_strided((rows, columns), (columns, 1)).mT


def _through_norm(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, spec: Spec
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of an RMS norm's input and weight."""

    def mean(rows: torch.Tensor) -> torch.Tensor:
        return add_columns(rows) / x.shape[-1] if spec.invariant else rows.mean(-1, keepdim=True)

    wide, grad = x.float(), grad.float()
    scale = torch.rsqrt(mean(wide.square()) + (spec.eps or 0))
    unit, weighted = wide * scale, grad * weight
    of_x = scale * (weighted - unit * mean(weighted * unit))
    return of_x.to(x.dtype), _as_rows(grad * unit).sum(0)


def _before_epilogue(
    ctx: Any, saved: Sequence[torch.Tensor], grads: Gradients, count: int
) -> tuple[torch.Tensor, Gradient]:
    """The gradient of the sums that an activation or a norm was given, and of the norm's weight."""
    spec, device = ctx.spec, next(grad for grad in grads if grad is not None).device

    def joined(start: int, stop: int) -> torch.Tensor:
        """The gradients of those results side by side, with zeros for any that went unused."""
        parts = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype) in zip(grads[start:stop], ctx.results[start:stop], strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    if spec.eps is not None:
        (weight,) = having("rms_norm", spec, saved)
        grad, of_weight = _through_norm(joined(1, 2), saved[-1], weight, spec)
        return grad if grads[0] is None else grad + grads[0], of_weight
    if spec.activation is None:
        return joined(0, count), None
    derive = gating.differentiable_backward if torch.is_grad_enabled() else _gated_backward
    grad = derive(spec.activation, joined(0, 1), saved[-2], saved[-1], spec.invariant)
    return grad if grads[1] is None and grads[2] is None else grad + joined(1, 3), None


def _one_by_one(
    formula: _Formula, product: _Product, bs: Sequence[torch.Tensor]
) -> tuple[Gradient, Gradient]:
    """Side by side, the shards of several `b` would lie in an order that the rank count sets."""
    grads = torch.split(product.grad, [b.shape[-1] for b in bs], -1)
    gathered = [product.grad_gathered, *[None] * len(bs)]
    of_a, of_bs = zip(
        *(
            formula(product._replace(b=b, grad=grad, grad_gathered=of_gathered))
            for b, grad, of_gathered in zip(bs, grads, gathered, strict=False)
        ),
        strict=True,
    )
    grad_a = sum(of_a[1:], of_a[0]) if product.needs_a else None
    return grad_a, torch.cat([grad.mT for grad in of_bs], -2).mT if product.needs_b else None


def _backward(
    formula: _Formula | None,
    ctx: Any,
    needs: Sequence[bool],
    grads: Gradients,
) -> Gradients:
    spec, saved = ctx.spec, ctx.saved_tensors
    if all(grad is None for grad in grads):
        return [None] * len(needs)
    bs, needs_b = having("b", spec, saved), any(having("b", spec, needs))
    grad, grad_norm = _before_epilogue(ctx, saved, grads, max(1, len(bs)))
    if type(grad) is not torch.Tensor:
        workarounds.forbid_recomputation()
    grad_a = grad_b = None
    if formula is None:
        grad_a = sum_gradient(grad, ctx.group)
    elif needs[0] or needs_b:  # which FP8 operands never do
        b = _joined(spec, bs)
        a = b.new_empty(()).expand(ctx.a_shape) if saved[0] is None else saved[0]
        grad_gathered = grads[-1 - spec.return_amax] if spec.return_gathered else None
        operands = a, b, grad.to(b.dtype), grad_gathered, needs[0], needs_b
        product = _Product(*operands, spec, ctx.group, having("offs", spec, saved))
        if spec.invariant and len(bs) > 1:
            grad_a, grad_b = _one_by_one(formula, product, bs)
        else:
            grad_a, grad_b = formula(product)
    wholes = {"a": grad_a, "x": grad_a, "b": grad_b, "rms_norm": grad_norm}
    if any(having("bias", spec, needs)):
        wholes["bias"] = _as_rows(grad).sum(0, dtype=torch.float32)
    if any(having("c", spec, needs)):
        wholes["c"] = grad if spec.beta is None else grad * spec.beta
    widths = spec.sparse_shapes[1::2] if spec.sparse_shapes else [b.shape[-1] for b in bs]

    def gradient(name: str, needed: bool) -> Gradient:
        if not needed or (whole := wholes.get(name.partition("[")[0])) is None:
            return None
        if len(bs) < 2 or "[" not in name:
            return whole
        return whole.narrow(-1, sum(widths[: index_in(name)]), widths[index_in(name)])

    return [*map(gradient, spec.roles.split(","), needs)]


BACKWARD.update(
    (name, functools.partial(_backward, formula))
    for name, formula in {
        "gemm": _of_gemm,
        "grouped_gemm": _of_local,
        "all_gather_gemm": _of_gather,
        "gemm_reduce_scatter": _of_scatter,
        "gemm_all_reduce": _of_all_reduce,
        "all_reduce": None,
    }.items()
)
