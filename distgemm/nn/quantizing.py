"""Converts a sharded model's weights to FP8, for inference."""

from typing import Any

from torch import nn

from ..ops.operands import check_choice
from ..spec.dtypes import DTYPES, is_supported
from .fp8 import INPUT_SCALINGS, Fp8Weight
from .linear import ParallelLinear
from .plans import Model

_NO_CHECKPOINTS = (
    "has FP8 weights, whose scales belong to one rank's shard, so it cannot be saved or loaded; "
    "do that before quantize_weights"
)


def quantize_weights(model: Model, scaling: str = "row") -> Model:
    """Replaces the weights of the column and row layers in `model` by FP8 ones, in place.

    `scaling` is `"tensor"`, `"row"` or `"128x128"`. The layers then quantize their inputs, and have
    no backward pass and no `state_dict`. If this raises, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_choice("scaling", scaling, list(INPUT_SCALINGS))
    layers = {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if isinstance(layer, ParallelLinear)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no parallel layers; call parallelize first")
    for name, layer in layers.items():
        _check(name, layer, scaling)
    for layer in layers.values():
        if not layer.is_quantized:
            _convert(layer, scaling)
    return model


def _check(name: str, layer: ParallelLinear, scaling: str) -> None:
    for weight in layer.weights():
        if layer.is_quantized:
            if weight.scaling != scaling:
                raise ValueError(f"{name} is already quantized, with scaling={weight.scaling!r}")
        elif weight.is_meta:
            raise ValueError(f"{name} is on the meta device; load its weights first")
        elif not is_supported(weight.dtype):
            raise TypeError(f"{name} has dtype {weight.dtype}; use one of {', '.join(DTYPES)}")


def _convert(layer: ParallelLinear, scaling: str) -> None:
    weights = [Fp8Weight(weight, scaling) for weight in layer.weights()]
    del layer.weight
    layer.weight = nn.ModuleList(weights) if layer.is_list else weights[0]
    layer.is_quantized = True
    layer.requires_grad_(False)  # or the bias would make the next layer's input require grad
    layer.register_state_dict_pre_hook(_refuse_saving)  # type: ignore[no-untyped-call]
    layer.register_load_state_dict_pre_hook(_refuse_loading)  # type: ignore[no-untyped-call]
    layer.shardings = {
        name: sharding for name, sharding in layer.shardings.items() if name.startswith("bias")
    }


def _refuse_saving(layer: ParallelLinear, prefix: str, _keep_vars: bool) -> None:
    raise RuntimeError(f"{prefix[:-1] or type(layer).__name__} {_NO_CHECKPOINTS}")


def _refuse_loading(
    layer: ParallelLinear,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing: list[str],
    *_: object,
) -> None:
    """The model's other parameters can still be loaded, with `strict=False`."""
    if any(key.startswith(f"{prefix}weight") for key in state):
        raise RuntimeError(f"{prefix[:-1] or type(layer).__name__} {_NO_CHECKPOINTS}")
    missing.append(f"{prefix}weight")
