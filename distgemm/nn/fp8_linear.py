"""A sharded linear layer's three GEMMs in FP8, as one op for each pass.

A compiler sees neither the casts nor the weights that are kept between calls, so compiled and eager
results have the same bits. Layers that share an input count as one wide layer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import functional
from ..autograd import workarounds
from ..autograd.custom_ops import define
from ..gemms import casts, gating
from ..gemms.casts import Format
from ..runtime.group import Group, group_with_id
from ..spec.quantized import Quantized

Tensors = Sequence[torch.Tensor]


class Recipe(NamedTuple):
    input: Format
    weight: Format
    grad: Format


RECIPES = {
    # One scale must span a gradient's whole range, for which e4m3 is too narrow.
    "tensor": Recipe(Format("tensor"), Format("tensor"), Format("tensor", torch.float8_e5m2)),
    "block": Recipe(Format("1x128"), Format("128x128"), Format("1x128")),
}

# By the forward pass's operation: the one that gives the input's gradient.
_ADJOINTS = {
    "gemm": "gemm",
    "replicated_gemm": "gemm_all_reduce",
    "gemm_all_reduce": "gemm",
    "all_gather_gemm": "gemm_reduce_scatter",
    "gemm_reduce_scatter": "all_gather_gemm",
}


class Layer(NamedTuple):
    """What the ops take after their tensors. Only a gather and a scatter have `sizes`."""

    operation: str
    group_id: int
    dim: int
    sizes: Any
    weights: int  # how many there are
    activation: str | None
    dtype: torch.dtype
    scaling: str
    keeps_weights: bool
    needs_input: bool  # its gradient
    needs_weights: int  # a bit for each
    needs_biases: bool

    @property
    def group(self) -> Group:
        return group_with_id(self.group_id)

    def tokens_after(self, operation: str, tensor: torch.Tensor) -> list[int]:
        """The leading dimensions of the operation's result."""
        leading = list(tensor.shape[:-1])
        if operation == "all_gather_gemm":
            leading[self.dim] = sum(self.sizes)
        elif operation == "gemm_reduce_scatter":
            leading[self.dim] = self.sizes[self.group.rank]
        return leading

    def run(self, operation: str, a: Quantized, b: Any, **keywords: Any) -> Any:
        keywords["out_dtype"] = self.dtype
        if operation in ("gemm", "replicated_gemm"):
            return functional.gemm(a, b, **keywords)
        if operation != "gemm_all_reduce":
            keywords |= {"dim": self.dim, "sizes": self.sizes}
        return getattr(functional, operation)(a, b, self.group, **keywords)

    def largest_among_ranks(self, rows: torch.Tensor) -> torch.Tensor:
        """For tokens that are gathered. A weight's gradient sums over them, and needs one scale."""
        if self.scaling != "tensor":
            return rows.new_empty(0, dtype=torch.float32)
        return functional.all_gather(casts.largest_in([rows]), self.group).amax(0, True)


_FIELDS = (
    "str operation, int group_id, int dim, SymInt[]? sizes, int weights, str? activation, "
    "ScalarType dtype, str scaling, bool keeps_weights, bool needs_input, int needs_weights, "
    "bool needs_biases"
)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _with_tokens(rows: Quantized, leading: Sequence[int], form: Format) -> Quantized:
    values, scale = rows
    if form.scaling != "tensor":
        scale = scale.view(*leading, scale.shape[1])
    return Quantized(values.view(*leading, values.shape[1]), scale)


def _transpose_gathered(gathered: Quantized, form: Format, largest: torch.Tensor) -> Quantized:
    """Under one scale that is exact. Blocks are rounded again, which spares a second gather."""
    rows = Quantized(*map(_as_rows, gathered))
    transposed: Quantized = casts.cast([rows], 0, form, (False, True), largest).transposed
    return transposed


def _forward(tensors: Tensors, *fields: Any) -> list[torch.Tensor]:
    """From the input, weights and biases, to the results and what the backward pass needs."""
    layer = Layer(*fields)
    x, weights, biases = tensors[0], tensors[1 : 1 + layer.weights], tensors[1 + layer.weights :]
    recipe, rows, gathers = (
        RECIPES[layer.scaling],
        _as_rows(x),
        layer.operation == "all_gather_gemm",
    )
    largest = layer.largest_among_ranks(rows) if gathers else None
    sides = True, bool(layer.needs_weights) and not gathers
    cast = casts.cast([rows], 0, recipe.input, sides, largest)
    joint = casts.cast_weights(weights, recipe.weight, transposed=False, keeps=layer.keeps_weights)
    bs = [b.mT for b in casts.split(joint, [*map(len, weights)], 0, recipe.weight.scaling)]
    keywords: dict[str, Any] = {}
    if biases:
        keywords["bias"] = list(biases) if len(bs) > 1 else biases[0]
    if layer.activation is not None:
        keywords |= {"activation": layer.activation, "return_preactivations": _has_backward(layer)}
    a = _with_tokens(cast.straight, x.shape[:-1], recipe.input)
    results = layer.run(layer.operation, a, bs if len(bs) > 1 else bs[0], **keywords)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if not layer.needs_weights:
        return results
    # Only this rank's tokens are kept, and the backward pass gathers them again.
    return results + ([*cast.transposed] if largest is None else [*cast.straight, largest])


def _has_backward(layer: Layer) -> bool:
    return bool(layer.needs_input or layer.needs_weights or layer.needs_biases)


def _fake_forward(tensors: Tensors, *fields: Any) -> list[torch.Tensor]:
    layer, x = Layer(*fields), tensors[0]
    widths = [weight.shape[0] for weight in tensors[1 : 1 + layer.weights]]
    if layer.activation is not None:
        widths = widths[:1] * (3 if _has_backward(layer) else 1)
    leading = layer.tokens_after(layer.operation, x)
    results = [x.new_empty((*leading, width), dtype=layer.dtype) for width in widths]
    if not layer.needs_weights:
        return results
    form, tokens, features = RECIPES[layer.scaling].input, math.prod(x.shape[:-1]), x.shape[-1]
    if layer.operation != "all_gather_gemm":
        return [*results, *casts.empty(x, features, tokens, form)]
    largest = x.new_empty(int(layer.scaling == "tensor"), dtype=torch.float32)
    return [*results, *casts.empty(x, tokens, features, form), largest]


def _regathered(layer: Layer, kept: Tensors, leading: Sequence[int]) -> Quantized:
    """The transpose of every rank's input. `leading` is this rank's tokens."""
    form, dim = RECIPES[layer.scaling].input, layer.dim
    values, scale = _with_tokens(Quantized(*kept[:2]), leading, form)
    # A gather's narrowest word has two bytes.
    words = values if values.shape[-1] % 2 else values.view(torch.int16)
    values = functional.all_gather(words, layer.group, dim, sizes=layer.sizes).view(form.dtype)
    if form.scaling != "tensor":
        scale = functional.all_gather(scale, layer.group, dim, sizes=layer.sizes)
    return _transpose_gathered(Quantized(values, scale), form, kept[2])


def _backward(grads: Tensors, saved: Tensors, *fields: Any) -> list[torch.Tensor]:
    """The gradients that are needed: of the input, of each weight, and of each bias."""
    layer = Layer(*fields)
    weights, kept, recipe = saved[: layer.weights], saved[layer.weights :], RECIPES[layer.scaling]
    adjoint, leading = _ADJOINTS[layer.operation], grads[0].shape[:-1]
    if layer.activation is not None:
        grads = gating.backward(layer.activation, grads[0], kept[0], kept[1]).tensor_split(2, -1)
        kept = kept[2:]
    parts, gathers = [*map(_as_rows, grads)], adjoint == "all_gather_gemm"
    of_biases = [part.sum(0, dtype=torch.float32) for part in parts if layer.needs_biases]
    if not (layer.needs_input or layer.needs_weights):
        return of_biases

    largest = layer.largest_among_ranks(parts[0]) if gathers else None
    sides = layer.needs_input or gathers, bool(layer.needs_weights) and not gathers
    straight, transposed = casts.cast(parts, 1, recipe.grad, sides, largest)
    of_input = []
    if straight is not None:
        b = casts.cast_weights(weights, recipe.weight, transposed=True, keeps=layer.keeps_weights)
        a = _with_tokens(straight, leading, recipe.grad)
        if largest is not None and layer.needs_weights:
            gathered, result = layer.run(adjoint, a, b.mT, return_gathered=True)
            transposed = _transpose_gathered(gathered, recipe.grad, largest)
        else:
            result = layer.run(adjoint, a, b.mT)
        of_input = [result] if layer.needs_input else []
    if not layer.needs_weights:
        return of_input + of_biases

    if layer.operation == "all_gather_gemm":
        inputs = _regathered(layer, kept, layer.tokens_after(adjoint, grads[0]))
    else:
        inputs = Quantized(*kept)
    lefts = casts.split(transposed, [*map(len, weights)], 0, recipe.grad.scaling)
    of_weights = [
        functional.gemm(left, inputs.mT, out_dtype=weights[index].dtype)
        for index, left in enumerate(lefts)
        if layer.needs_weights >> index & 1
    ]
    return of_input + of_weights + of_biases


def _fake_backward(grads: Tensors, saved: Tensors, *fields: Any) -> list[torch.Tensor]:
    layer, results = Layer(*fields), []
    weights = saved[: layer.weights]
    if layer.needs_input:
        leading = layer.tokens_after(_ADJOINTS[layer.operation], grads[0])
        results.append(grads[0].new_empty((*leading, weights[0].shape[1]), dtype=layer.dtype))
    results += [w.new_empty(w.shape) for i, w in enumerate(weights) if layer.needs_weights >> i & 1]
    if layer.needs_biases:
        results += [w.new_empty(w.shape[:1], dtype=torch.float32) for w in weights]
    return results


fp8_linear = define(
    "fp8_linear",
    f"(Tensor[] tensors, {_FIELDS}) -> Tensor[]",
    _forward,
    _fake_forward,
    collective=True,
)
_backward_op = define(
    "fp8_linear_backward",
    f"(Tensor[] grads, Tensor[] saved, {_FIELDS}) -> Tensor[]",
    _backward,
    _fake_backward,
    collective=True,
)


def _count_results(layer: Layer) -> int:
    return layer.weights if layer.activation is None else 1


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.layer = layer = Layer(*inputs[1:])
    count = _count_results(layer)
    ctx.shapes = [result.shape for result in output[:count]]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[count:])
    ctx.save_for_backward(*inputs[0][1 : 1 + layer.weights], *output[count:])


def _differentiate(ctx: Any, grads: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("a layer that trains in FP8 has no second derivative")
    layer, saved, (needs, *others) = ctx.layer, ctx.saved_tensors, ctx.needs_input_grad
    given = [
        saved[0].new_zeros(shape, dtype=layer.dtype) if grad is None else grad
        for grad, shape in zip(grads, ctx.shapes, strict=False)
    ]
    if type(given[0]) is not torch.Tensor:
        workarounds.forbid_recomputation()
    found = iter(_backward_op(given, list(saved), *layer))
    computed = [layer.needs_input, *(layer.needs_weights >> i & 1 for i in range(layer.weights))]
    computed += [layer.needs_biases] * (len(needs) - len(computed))
    return [next(found) if is_there else None for is_there in computed], *[None] * len(others)


fp8_linear.register_autograd(_differentiate, setup_context=_remember)
