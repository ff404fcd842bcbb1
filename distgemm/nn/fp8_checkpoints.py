"""What `load_safetensors` does about FP8 weights. Scales go by the keys of their weights."""

from typing import Any

import torch
from torch import nn

from ..spec.encoding import SCALE_BLOCK, blocks_in
from . import huggingface
from .fp8 import convert, is_plain_shard, keys_of, parallel_layers, weights_of
from .fp8_weight import SCALE_SUFFIX, Fp8Weight, could_be, misfit

Tensors = dict[str, torch.Tensor]

# A small weight's scales may fit several. The first that fits all layers is taken.
_SCALINGS = "row", "128x128", "tensor"


def weights_in(model: nn.Module) -> dict[str, Fp8Weight]:
    modules = model.named_modules(remove_duplicate=False)
    return {key: module for key, module in modules if isinstance(module, Fp8Weight)}


def without_scales(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    for key, weight in weights_in(model).items():
        state[key] = weight.like  # one object, like a tied parameter
        del state[key + SCALE_SUFFIX]
    return state


def split(stored: Tensors) -> tuple[Tensors, Tensors]:
    """The checkpoint without its scales, and those."""
    scales = {key: stored[key + SCALE_SUFFIX] for key in stored if key + SCALE_SUFFIX in stored}
    taken = {key + SCALE_SUFFIX for key in scales}
    return {key: tensor for key, tensor in stored.items() if key not in taken}, scales


def misfits(stored: Tensors, scales: Tensors) -> list[str]:
    found = (misfit(key, tensor, scales.get(key)) for key, tensor in stored.items())
    return [problem for problem in found if problem]


def converted(model: nn.Module, stored: Tensors, scales: Tensors) -> tuple[Tensors, Tensors]:
    """With the keys that `from_pretrained` would rename or merge. Blocks merge as elements do."""
    state = without_scales(model)
    if problems := misfits(stored, scales):
        raise ValueError(f"the checkpoint cannot be loaded: {problems[0]}")
    if len(formats := {stored[key].dtype for key in scales}) > 1:
        return stored, scales  # merging would round one to the other
    of_blocks = {
        key: torch.empty(
            (*tensor.shape[:-2], *map(blocks_in, tensor.shape[-2:])),
            dtype=torch.float32,
            device="meta",
        )
        for key, tensor in state.items()
        if isinstance(tensor, torch.Tensor) and tensor.dim() >= 2
    }
    found = huggingface.converted(model, scales, of_blocks) if scales else {}
    if found is None:
        return stored, scales
    shapes = {stored[key].shape[-2:] for key in scales}
    for key in found.keys() & of_blocks.keys():
        matrix = state[key].shape[-2:]
        is_merged = key not in stored and matrix not in shapes
        if found[key].is_meta or (is_merged and any(n % SCALE_BLOCK for n in matrix)):
            raise ValueError(
                f"{key} has another name or form in the checkpoint, and its FP8 parts there are "
                f"not made of whole {SCALE_BLOCK}x{SCALE_BLOCK} blocks"
            )
    dtypes = dict.fromkeys(weights_in(model), torch.float32)
    dtypes |= {key: dtype for dtype in formats for key in found if key in state}
    targets = {
        key: torch.empty_like(state[key], dtype=dtype, device="meta")
        for key, dtype in dtypes.items()
    }
    return huggingface.converted(model, stored, targets) or stored, found


def prepare_layers(model: nn.Module, scales: Tensors, device: torch.device) -> None:
    """Gives empty FP8 weights to the wide parallel layers that have scales for all of theirs."""
    choices = {}
    for name, layer in parallel_layers(model).items():
        keys = [f"{name}.{key}".lstrip(".") for key in keys_of(layer)]
        if layer._layout.group.invariant or not all(key in scales for key in keys):
            continue
        if all(map(is_plain_shard, weights := weights_of(layer))):
            is_transposed = getattr(layer, "is_transposed", False)
            pairs = [(scales[key], weight) for key, weight in zip(keys, weights, strict=True)]
            choices[layer] = [
                scaling
                for scaling in _SCALINGS
                if all(could_be(scaling, *pair, is_transposed) for pair in pairs)
            ] or ["128x128"]
    common = [scaling for scaling in _SCALINGS if all(scaling in own for own in choices.values())]
    for layer, own in choices.items():
        place = weights_of(layer)[0]._local_tensor.device
        convert(layer, (common or own)[0], device if place.type == "meta" else place)
