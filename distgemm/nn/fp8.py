"""Converts a sharded model's weights to FP8 for inference, and quantizes their inputs."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import nn

from ..gemms.quantization import quantize
from ..runtime.group import Group
from ..spec.dtypes import DTYPES, is_supported
from ..spec.quantized import Quantized
from ..spec.spec import check_choice
from .parameters import local

Model = TypeVar("Model", bound=nn.Module)

# How the input is scaled, for each scaling of the weight.
INPUT_SCALINGS = {"tensor": "row", "row": "row", "128x128": "1x128"}
_NO_CHECKPOINTS = (
    "has FP8 weights, whose scales belong to one rank's shard, so it cannot be saved or loaded; "
    "do that before quantize_weights"
)


class Fp8Weight(nn.Module):
    """Takes the place of a weight's parameter. `b` and `b_scale` are as the operations take."""

    b: torch.Tensor
    b_scale: torch.Tensor

    def __init__(self, weight: torch.Tensor, scaling: str) -> None:
        super().__init__()
        self.scaling = scaling
        values, scale = quantize(weight, scaling)
        self.register_buffer("b", values.mT, persistent=False)
        self.register_buffer("b_scale", scale.mT, persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows the model to another device, but not to another dtype."""
        device = fn(self.b_scale.new_empty(0)).device
        self.b, self.b_scale = self.b.to(device), self.b_scale.to(device)
        return self

    def extra_repr(self) -> str:
        return f"scaling={self.scaling!r}"


def quantized_operands(
    x: Any, weights: Sequence[Any], peers: Group | None, keywords: dict[str, Any]
) -> tuple[Quantized, list[Quantized]]:
    """`a` and `b`. The result's dtype is added to `keywords`, and `peers` share any error."""
    bs = [
        Quantized(weight.b, weight.b_scale) for weight in weights if isinstance(weight, Fp8Weight)
    ]
    if isinstance(x, Quantized):
        return x, bs
    try:
        if len(bs) < len(weights) or len({weight.scaling for weight in weights}) > 1:
            raise ValueError("weights that share an input must be quantized together")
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
    if consumer.scaling != "128x128" or not isinstance(x, torch.Tensor):
        return {}
    is_bf16 = result_dtype_for(x) == torch.bfloat16  # to which an epilogue rounds FP8 products
    return {"out_dtype": torch.float8_e4m3fn, "out_scaling": "1x128"} if is_bf16 else {}


def quantize_weights(model: Model, scaling: str = "row") -> Model:
    """Replaces the weights of the parallel layers and experts in `model` by FP8 ones, in place.

    `scaling` is `"tensor"`, `"row"` or `"128x128"`. The layers then quantize their inputs, and have
    no backward pass and no `state_dict`. If this raises, the model is unchanged.
    """
    check_choice("scaling", scaling, tuple(INPUT_SCALINGS))
    layers = linear_layers(model)
    for name, layer in layers.items():
        _check(name, layer, scaling)
    for layer in layers.values():
        if not isinstance(weights_of(layer)[0], Fp8Weight):
            _convert(layer, scaling)
    return model


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The column and row layers that may run in FP8, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    # A language model's head decides the token, and is often its embedding too.
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if "_layout" in vars(layer) and layer is not head
        if hasattr(layer, "in_features") or hasattr(layer, "_matrices")
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no parallel layers; call parallelize first")
    return layers


def _names(layer: nn.Module) -> Sequence[str]:
    """Of its weights. Experts have several."""
    return getattr(layer, "_matrices", ["weight"])


def weights_of(layer: Any) -> list[Any]:
    if isinstance(getattr(layer, "out_features", None), list | tuple):
        return list(layer.weight)
    return [getattr(layer, name) for name in _names(layer)]


def _check(name: str, layer: nn.Module, scaling: str) -> None:
    for weight in weights_of(layer):
        if isinstance(weight, Fp8Weight):
            if weight.scaling != scaling:
                raise ValueError(f"{name} is already quantized, with scaling={weight.scaling!r}")
        elif weight.is_meta:
            raise ValueError(f"{name} is on the meta device; load its weights first")
        elif not is_supported(weight.dtype):
            raise TypeError(f"{name} has dtype {weight.dtype}; use one of {', '.join(DTYPES)}")


@torch.no_grad()
def _convert(layer: Any, scaling: str) -> None:
    parts = [local(weight) for weight in weights_of(layer)]
    if rows := layer._layout.own_rows:
        parts = [part.narrow(0, *rows) for part in parts]
    is_transposed = getattr(layer, "is_transposed", False)
    weights: list[Any] = [Fp8Weight(part.mT if is_transposed else part, scaling) for part in parts]
    if isinstance(getattr(layer, "out_features", None), list | tuple):
        weights = [nn.ModuleList(weights)]
    for name, weight in zip(_names(layer), weights, strict=True):
        delattr(layer, name)
        setattr(layer, name, weight)
    layer._layout.fp8_scaling = None
    layer.requires_grad_(False)  # or the bias would make the next layer's input require grad
    layer.register_state_dict_pre_hook(_refuse_saving)
    layer.register_load_state_dict_pre_hook(_refuse_loading)


def _refuse_saving(layer: nn.Module, prefix: str, _keep_vars: bool) -> None:
    raise RuntimeError(f"{prefix[:-1] or type(layer).__name__} {_NO_CHECKPOINTS}")


def _refuse_loading(
    layer: nn.Module,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing: list[str],
    *_: object,
) -> None:
    """The model's other parameters can still be loaded, with `strict=False`."""
    keys = tuple(prefix + name for name in _names(layer))
    if any(key.startswith(keys) and not key.endswith("_bias") for key in state):
        raise RuntimeError(f"{prefix[:-1] or type(layer).__name__} {_NO_CHECKPOINTS}")
    missing += keys
