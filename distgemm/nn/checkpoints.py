"""Moves a sharded model to and from whole, unsharded checkpoints."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..autograd.replicas import gather
from .sharded import Sharding, shardings_of

_ENTRIES = "model.safetensors", "model.safetensors.index.json"


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy, on every rank's CPU, of the unsharded model's `state_dict`. All ranks must call."""
    shardings, state = shardings_of(model), model.state_dict(keep_vars=True)
    for key, value in state.items():
        if sharding := shardings.get(key):
            group, shape, dim = sharding
            state[key] = gather(value.to(group.device), group, dim, shape[dim]).cpu()
        elif isinstance(value, torch.Tensor):
            state[key] = value.detach().to("cpu", copy=True)
    return state


@torch.no_grad()
def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Loads the unsharded model's weights from a file or a folder, reading only this rank's part.

    Tensors keep the model's dtypes. Those on the meta device get memory on the group's device.
    If the checkpoint does not fit, this raises and the model is unchanged.
    """
    shardings, state = shardings_of(model), model.state_dict(keep_vars=True)
    with open_checkpoint(Path(path)) as stored:
        if problems := _misfits(model, state, shardings, stored):
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ValueError(f"{path} does not fit the model: {'; '.join(problems[:5])}{more}")
        groups = [sharding.group for sharding in shardings.values()]
        _materialise(model, groups[0].device if groups else torch.get_default_device())
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in stored:
                read_own_part(tensor, stored[key], shardings.get(key))
    model.load_state_dict({}, strict=False)  # runs the hooks of modules that follow a load


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[dict[str, Any]]:
    """The tensors of a safetensors file or folder, by key. Only indexing one reads it."""
    from safetensors import safe_open

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in _files(path)]
        yield {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def read_own_part(target: torch.Tensor, stored: Any, sharding: Sharding | None) -> None:
    if target.numel():
        target.copy_(stored[_own_index(sharding)])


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


def _own_index(sharding: Sharding | None) -> Any:
    if sharding is None:
        return ...
    group, shape, dim = sharding
    sizes = group.split(shape[dim])
    start = sum(sizes[: group.rank])
    return (*[slice(None)] * dim, slice(start, start + sizes[group.rank]))


def _misfits(
    model: nn.Module, state: dict[str, Any], shardings: dict[str, Sharding], stored: dict[str, Any]
) -> list[str]:
    covered = {id(state[key]) for key in stored if key in state}  # tied weights are stored once
    buffers = dict(model.named_buffers(remove_duplicate=False))
    problems = [f"{key} is missing" for key, tensor in state.items() if id(tensor) not in covered]
    problems += [
        f"{key} is unexpected" for key in stored if key not in state and key not in buffers
    ]
    for key in filter(stored.__contains__, state):
        needed = shardings[key].shape if key in shardings else tuple(state[key].shape)
        if (shape := tuple(stored[key].get_shape())) != needed:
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
    for module in model.modules():
        unsaved = [module._buffers[name] for name in module._non_persistent_buffers_set]
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                if tensor is None or not tensor.is_meta:
                    continue
                if tensor not in real:
                    real[tensor] = torch.empty_like(tensor, device=device)
                    if isinstance(tensor, nn.Parameter):
                        real[tensor] = nn.Parameter(real[tensor], tensor.requires_grad)
                table[name] = real[tensor]
        if any(buffer is not None and buffer.is_meta for buffer in unsaved):
            # This is how Hugging Face models compute such buffers as their rotary frequencies.
            model._init_weights(module)  # type: ignore[operator]
