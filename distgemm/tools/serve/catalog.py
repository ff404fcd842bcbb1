"""Finds the models in a checkpoint, from its headers alone."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from ...nn.checkpoints import open_checkpoint
from ...spec.dtypes import DTYPES

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A checkpoint does not say what a tensor is for. These are transformers' names for its tables.
_EMBEDDING = re.compile(
    r"(.*\.)?(wte|wpe|shared|relative_attention_bias|embed_(tokens|positions|in)\w*"
    r"|(\w+_)?(emb|embed|embeddings?))(\.\d+)?"
)


class Model(NamedTuple):
    """`NAME.weight` and its bias. Every process finds the same `number` for it."""

    number: int
    name: str
    in_features: int
    out_features: int
    dtype: torch.dtype
    bias_dtype: torch.dtype | None

    @property
    def input_row_bytes(self) -> int:
        return self.in_features * self.dtype.itemsize

    @property
    def output_row_bytes(self) -> int:
        return self.out_features * self.dtype.itemsize


def find_models(
    path: Path, dtype: str | None, *, embeddings: bool
) -> tuple[list[Model], list[str]]:
    """The models, and the embedding tables left out. `dtype` replaces the stored weights' own."""
    try:
        with open_checkpoint(path) as stored:
            names = sorted(
                key.removesuffix(".weight")
                for key, tensor in stored.items()
                if key.endswith(".weight") and len(tensor.get_shape()) == 2
            )
            tables = [] if embeddings else list(filter(_EMBEDDING.fullmatch, names))
            names = [name for name in names if name not in tables]
            models = [_describe(number, name, stored, dtype) for number, name in enumerate(names)]
    except SafetensorError as error:
        raise ValueError(f"--weights: {path} is not valid safetensors: {str(error)!r}") from None
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"--weights: the index of {path} has no valid weight_map") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"--weights: cannot serve {path}: {error}") from None
    if not models:
        cause = leaving_out(tables) if tables else "it has no 2-D tensor called NAME.weight"
        raise ValueError(f"--weights: there is nothing to serve in {path}: {cause}")
    return models, tables


def leaving_out(tables: list[str]) -> str:
    return f"the embedding tables {tables} are left out; --embeddings serves them as linear layers"


def _describe(number: int, name: str, stored: dict[str, Any], chosen: str | None) -> Model:
    weight, bias = f"{name}.weight", f"{name}.bias"
    out_features, in_features = shape = stored[weight].get_shape()
    if not name:
        raise ValueError(f"{weight!r} gives its model no name")
    if 0 in shape:
        raise ValueError(f"{weight!r} is empty: its shape is {shape}")
    stored_dtype = _dtype_of(weight, stored)
    dtype, bias_dtype = DTYPES[chosen] if chosen else stored_dtype, None
    if bias in stored:
        if (found := stored[bias].get_shape()) != [out_features]:
            raise ValueError(f"{bias!r} has shape {found}, but its weight needs [{out_features}]")
        # The operations add an fp32 bias unrounded.
        bias_dtype = torch.float32 if _dtype_of(bias, stored) == torch.float32 else dtype
    return Model(number, name, in_features, out_features, dtype, bias_dtype)


def _dtype_of(key: str, stored: dict[str, Any]) -> torch.dtype:
    if (name := stored[key].get_dtype()) not in _STORED_TYPES:
        raise ValueError(f"{key!r} is {name}, not one of {', '.join(_STORED_TYPES)}")
    return _STORED_TYPES[name]
