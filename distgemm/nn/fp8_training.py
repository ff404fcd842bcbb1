"""Makes a sharded model's linear layers train in FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import functional
from ..runtime.group import Group, refuse_invariance
from ..spec.dtypes import DTYPES, is_supported
from ..spec.spec import check_choice, check_sizes
from .fp8 import Model, linear_layers, result_dtype_for, weights_of
from .fp8_linear import RECIPES, Layer, Tensors, fp8_linear
from .fp8_weight import Fp8Weight


def train_in_fp8(model: Model, scaling: str = "tensor") -> Model:
    """Runs all three GEMMs of each column and row layer in `model` in FP8, from now on.

    `scaling` is `"tensor"` or `"block"`. The parameters stay as they are. All ranks must convert
    the same layers. If this raises, the model is unchanged.
    """
    check_choice("scaling", scaling, tuple(RECIPES))
    layers = {
        name: layer for name, layer in linear_layers(model).items() if hasattr(layer, "in_features")
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has only experts, which cannot train in FP8")
    for name, layer in layers.items():
        for weight in weights_of(layer):
            if isinstance(weight, Fp8Weight):
                raise ValueError(f"{name} has lost its wide weight to quantize_weights")
            _check_dtype(name, weight)
    for layer in layers.values():
        layer._layout.fp8_scaling = scaling
    return model


def gemms_of(modules: Sequence[Any]) -> Any:
    """What multiplies for layers that share an input."""
    layout = modules[0]._layout
    for module in modules[1:]:
        if module._layout.fp8_scaling != layout.fp8_scaling:
            raise ValueError("layers that share an input must be given to train_in_fp8 together")
    if layout.fp8_scaling is None:
        return functional
    refuse_invariance(layout.group, "FP8 scales depend on the other rows and on the shards")
    return Fp8Gemms(layout.group, layout.fp8_scaling, all(map(_keeps_casts, modules)))


def _keeps_casts(module: Any) -> bool:
    """Not of a weight that is computed for each call, nor of one that FSDP frees after it."""
    if getattr(module, "_is_fsdp_managed_module", False):
        return False
    is_list = isinstance(module.out_features, list | tuple)
    return is_list or isinstance(module._parameters.get("weight"), nn.Parameter)


class Fp8Gemms:
    """Stands in for the GEMMs of `functional`, as the layers call them."""

    def __init__(self, group: Group, scaling: str, keeps_weights: bool) -> None:
        self.group, self.scaling, self.keeps_weights = group, scaling, keeps_weights

    def gemm(self, a: Any, b: Any, **keywords: Any) -> Any:
        return self._apply("gemm", a, b, **keywords)

    def replicated_gemm(self, a: Any, b: Any, group: Group, **keywords: Any) -> Any:
        return self._apply("replicated_gemm", a, b, **keywords)

    def gemm_all_reduce(self, a: Any, b: Any, group: Group, **keywords: Any) -> Any:
        return self._apply("gemm_all_reduce", a, b, **keywords)

    def all_gather_gemm(self, a: Any, b: Any, group: Group, dim: int, **keywords: Any) -> Any:
        if keywords.get("sizes") is None:
            keywords["sizes"] = [a.shape[dim]] * group.size
        return self._apply("all_gather_gemm", a, b, dim, **keywords)

    def gemm_reduce_scatter(self, a: Any, b: Any, group: Group, dim: int, **keywords: Any) -> Any:
        if keywords.get("sizes") is None:
            keywords["sizes"] = group.split(a.shape[dim])
        return self._apply("gemm_reduce_scatter", a, b, dim, **keywords)

    def _apply(
        self,
        operation: str,
        x: torch.Tensor,
        b: Any,
        dim: int = 0,
        *,
        sizes: Sequence[int] | None = None,
        bias: Any = None,
        activation: str | None = None,
    ) -> Any:
        is_list, group = isinstance(b, list), self.group
        weights = [one.t() for one in b] if is_list else [b.t()]
        biases = [] if bias is None else bias if is_list else [bias]
        biases = [
            weights[index].new_zeros(weights[index].shape[0]) if one is None else one
            for index, one in enumerate(biases)
        ]
        try:
            _check(x, weights)
            if not torch.compiler.is_compiling():
                sizes = check_sizes(sizes, group.size)
        except (TypeError, ValueError) as error:
            if operation in ("gemm", "replicated_gemm") or torch.compiler.is_compiling():
                raise
            group.runtime.reject(error)
        records = torch.is_grad_enabled()
        layer = Layer(
            operation if group.size > 1 else "gemm",
            id(group),
            dim % x.dim(),
            None if sizes is None else list(sizes),
            len(weights),
            activation,
            result_dtype_for(x),
            self.scaling,
            self.keeps_weights,
            records and x.requires_grad,
            sum([1 << i for i, weight in enumerate(weights) if records and weight.requires_grad]),
            records and any([one.requires_grad for one in biases]),  # noqa: C419
        )
        results = fp8_linear([x, *weights, *biases], *layer)
        return results[: len(weights)] if is_list and activation is None else results[0]


def _check(x: Any, weights: Tensors) -> None:
    """What the casts rely on. The GEMMs check the rest."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
    for name, tensor in [("the input", x), *[("the weight", weight) for weight in weights]]:
        _check_dtype(name, tensor)
        if tensor.device != x.device:
            raise ValueError(f"the input is on {x.device}, but {name} is on {tensor.device}")
        if tensor.dim() == 0 or tensor.shape[-1] != x.shape[-1]:
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, but this rank's part of the layer takes "
                f"{weights[0].shape[1]} features"
            )


def _check_dtype(name: str, tensor: torch.Tensor) -> None:
    if not is_supported(tensor.dtype):
        raise TypeError(f"{name} has dtype {tensor.dtype}; use one of {', '.join(DTYPES)}")
