"""Converts a sharded model's weights to FP8 for inference, and quantizes their inputs."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..gemms.quantization import quantize
from ..runtime.group import Group
from ..spec.dtypes import DTYPES, is_supported
from ..spec.quantized import Quantized
from ..spec.spec import check_choice
from .fp8_weight import Fp8Weight

Model = TypeVar("Model", bound=nn.Module)

# How the input is scaled, for each scaling of the weight.
INPUT_SCALINGS = {"tensor": "row", "row": "row", "128x128": "1x128"}


def quantized_operands(
    x: Any, weights: Sequence[Any], peers: Group | None, keywords: dict[str, Any]
) -> tuple[Quantized, list[Quantized]]:
    """`a` and `b`. The result's dtype is added to `keywords`, and `peers` share any error."""
    bs = [
        Quantized(weight.b, weight.b_scale) for weight in weights if isinstance(weight, Fp8Weight)
    ]
    try:
        if len(bs) < len(weights) or len({weight.scaling for weight in weights}) > 1:
            raise ValueError("weights that share an input must be quantized together")
        if isinstance(x, Quantized):
            return x, bs
        a = quantize(x, INPUT_SCALINGS[weights[0].scaling])
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "a layer with FP8 weights has no backward pass, but its input requires grad; "
                "run it under torch.no_grad() or torch.inference_mode()"
            )
    except (TypeError, ValueError) as error:
        if peers is None or torch.compiler.is_compiling():
            raise
        peers.runtime.reject(error)
    keywords.setdefault("out_dtype", result_dtype_for(x))
    return a, bs


def result_dtype_for(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def block_results(consumer: object, producer: object, x: object) -> dict[str, Any]:
    """The keywords for an FP8 result, where it has the bits that the consumer would give it."""
    if not (isinstance(consumer, Fp8Weight) and isinstance(producer, Fp8Weight)):
        return {}
    if consumer.scaling != "128x128" or not isinstance(x, torch.Tensor | Quantized):
        return {}
    # An epilogue rounds FP8 products to bf16.
    is_bf16 = isinstance(x, Quantized) or result_dtype_for(x) == torch.bfloat16
    return {"out_dtype": torch.float8_e4m3fn, "out_scaling": "1x128"} if is_bf16 else {}


def quantize_weights(model: Model, scaling: str = "row") -> Model:
    """Replaces the weights of the parallel layers and experts in `model` by FP8 ones, in place.

    `scaling` is `"tensor"`, `"row"` or `"128x128"`. The layers then quantize their inputs, and have
    no backward pass. All ranks must call. If this raises, the model is unchanged.
    """
    check_choice("scaling", scaling, tuple(INPUT_SCALINGS))
    layers = linear_layers(model)
    for name, layer in layers.items():
        _check(name, layer, scaling)
    for layer in layers.values():
        if not isinstance(weights_of(layer)[0], Fp8Weight):
            convert(layer, scaling)
    return model


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The column and row layers that may run in FP8, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not (layers := parallel_layers(model)):
        raise ValueError(f"{type(model).__name__} has no parallel layers; call parallelize first")
    return {name or type(layer).__name__: layer for name, layer in layers.items()}


def parallel_layers(model: nn.Module) -> dict[str, Any]:
    # A language model's head decides the token, and is often its embedding too.
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    head = next(filter(None, getters), lambda: None)()
    wide = set(head.modules()) if isinstance(head, nn.Module) else set()
    return {
        name: layer
        for name, layer in model.named_modules()
        if "_layout" in vars(layer) and layer not in wide
        if {"lora_A", "lora_B"}.isdisjoint(name.split("."))  # PEFT needs their plain weights
        if hasattr(layer, "in_features") or hasattr(layer, "_matrices")
    }


def _has_list(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "out_features", None), list | tuple)


def keys_of(layer: Any) -> Sequence[str]:
    """Of its weights, in its `state_dict`. Experts have several, and so has a list of features."""
    if _has_list(layer):
        return [f"weight.{index}" for index in range(len(layer.out_features))]
    return getattr(layer, "_matrices", ["weight"])


def weights_of(layer: Any) -> list[Any]:
    return [functools.reduce(getattr, key.split("."), layer) for key in keys_of(layer)]


def is_plain_shard(weight: object) -> bool:
    return (
        isinstance(weight, DTensor)
        and isinstance(weight, nn.Parameter)
        and weight.device_mesh.ndim == 1
    )


def _check(name: str, layer: nn.Module, scaling: str) -> None:
    for weight in weights_of(layer):
        if isinstance(weight, Fp8Weight):
            if weight.scaling != scaling:
                raise ValueError(f"{name} is already quantized, with scaling={weight.scaling!r}")
        elif not is_plain_shard(weight):
            raise TypeError(f"{name} cannot be quantized: it is parametrised or under FSDP")
        elif weight.is_meta:
            raise ValueError(f"{name} is on the meta device; load its weights first")
        elif not is_supported(weight.dtype):
            raise TypeError(f"{name} has dtype {weight.dtype}; use one of {', '.join(DTYPES)}")


def convert(layer: Any, scaling: str, device: torch.device | None = None) -> None:
    """Given a `device`, the FP8 weights are left empty there, for a checkpoint to fill."""
    layout, is_transposed = layer._layout, getattr(layer, "is_transposed", False)
    weights = []
    for wide in weights_of(layer):
        place = device or wide._local_tensor.device
        weights.append(Fp8Weight(wide, scaling, layout, place, is_transposed=is_transposed))
        if device is None:
            weights[-1].load(wide._local_tensor, None)
    if _has_list(layer):
        del layer.weight
        layer.weight = nn.ModuleList()
    for key, weight in zip(keys_of(layer), weights, strict=True):
        owner, _, name = key.rpartition(".")
        weight.replace(layer.get_submodule(owner), name)
    layout.fp8_scaling = None
    layer.requires_grad_(False)  # or the bias would make the next layer's input require grad
