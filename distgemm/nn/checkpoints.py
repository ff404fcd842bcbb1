"""Moves a sharded model to and from whole, unsharded checkpoints."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from . import fp8_checkpoints
from .fp8_weight import widened
from .parameters import gather_state, local, own_part, wrap
from .training import first_layout

_ENTRIES = "model.safetensors", "model.safetensors.index.json"


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy, on every rank's CPU, of the unsharded model's `state_dict`. All ranks must call."""
    return gather_state(model.state_dict())


@torch.no_grad()
def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Loads the unsharded model's weights from a file or a folder, reading only this rank's part.

    Tensors keep the model's dtypes, but a parallel layer that is stored in FP8 stays so. Those on
    the meta device get memory on the group's device. If the checkpoint does not fit, this raises
    and the model is unchanged.
    """
    state = fp8_checkpoints.without_scales(model)
    with open_checkpoint(Path(path)) as slices:
        # A slice of the whole file's mapping reads only the pages that are copied.
        stored, scales = fp8_checkpoints.split({key: part[...] for key, part in slices.items()})
        if _misfits(model, state, stored):
            stored, scales = fp8_checkpoints.converted(model, stored, scales)
        if problems := _misfits(model, state, stored) or fp8_checkpoints.misfits(stored, scales):
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ValueError(f"{path} does not fit the model: {'; '.join(problems[:5])}{more}")
        layout = first_layout(model)
        device = layout.group.device if layout else torch.get_default_device()
        del state  # so that the wide weights of FP8 layers are freed
        fp8_checkpoints.prepare_layers(model, scales, device)
        _materialise(model, device)
        quantized = fp8_checkpoints.weights_in(model)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key not in stored or not (key in quantized or local(tensor).numel()):
                continue
            source, scale = stored[key], scales.get(key)
            if isinstance(tensor, DTensor) and not isinstance(source, DTensor):
                source = own_part(source, tensor)
            if key in quantized:
                quantized[key].load(local(source), scale, key)
            elif scale is None:
                local(tensor).copy_(local(source))
            else:
                local(tensor).copy_(widened(local(source), scale, tensor))
    model.load_state_dict({}, strict=False)  # runs the hooks of modules that follow a load


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[dict[str, Any]]:
    """The tensors of a safetensors file or folder, by key. Only indexing one reads it."""
    from safetensors import safe_open

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in _files(path)]
        yield {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        path = _entry_of(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no safetensors file at {path}")
    if path.suffix != ".json":
        return [path]
    names = set(json.loads(path.read_text())["weight_map"].values())
    return [path.parent / name for name in sorted(names)]


def _entry_of(folder: Path) -> Path:
    """The file or index that `from_pretrained` would read. Any other may be a leftover."""
    config = folder / "config.json"
    if config.is_file() and (name := json.loads(config.read_text()).get("transformers_weights")):
        return folder / str(name)
    for name in _ENTRIES:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(
        f"{folder} has neither {' nor '.join(_ENTRIES)}; pass the path of the file to load"
    )


def _misfits(model: nn.Module, state: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    covered = {id(state[key]) for key in stored if key in state}  # tied weights are stored once
    buffers = dict(model.named_buffers(remove_duplicate=False))
    problems = [f"{key} is missing" for key, tensor in state.items() if id(tensor) not in covered]
    problems += [
        f"{key} is unexpected" for key in stored if key not in state and key not in buffers
    ]
    for key in filter(stored.__contains__, state):
        shape, needed = tuple(stored[key].shape), tuple(state[key].shape)
        if shape != needed:
            problems.append(f"{key} has shape {shape}, not {needed}")
    if not hasattr(model, "_init_weights"):
        problems += [
            f"{key} is a buffer on the meta device that no checkpoint holds"
            for key, buffer in buffers.items()
            if buffer.is_meta and key not in state
        ]
    return problems


def _materialise(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, keeps tied weights tied and what already has memory."""
    real: dict[torch.Tensor, torch.Tensor] = {}
    computing = list(_around_unsaved_buffers(model, model))
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in list(table.items()):
                if tensor is None or not tensor.is_meta:
                    continue
                if tensor not in real:
                    empty = torch.empty_like(local(tensor), device=device)
                    real[tensor] = wrap(empty, tensor) if isinstance(tensor, DTensor) else empty
                    if isinstance(tensor, nn.Parameter):
                        real[tensor] = nn.Parameter(real[tensor], tensor.requires_grad)
                setattr(module, name, real[tensor])
    for parameter in model.parameters() if computing else ():
        vars(parameter)["_is_hf_initialized"] = True  # so that `_init_weights` leaves it alone
    for module, owner in computing:
        # This is how Hugging Face models compute such buffers as their rotary frequencies.
        owner._init_weights(module)


def _around_unsaved_buffers(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """The modules that hold or enclose a meta one, children first, each with its innermost model.

    An outer model does not know an inner one's code, and a parent may fill its children's buffers.
    """
    owner = module if hasattr(type(module), "base_model") else owner
    inner = [pair for child in module.children() for pair in _around_unsaved_buffers(child, owner)]
    unsaved = map(module._buffers.get, module._non_persistent_buffers_set)
    if inner or any(buffer is not None and buffer.is_meta for buffer in unsaved):
        yield from (*inner, (module, owner))
