"""Tensor-parallel layers, and what training and saving them takes. See docs/layers.md."""

from . import hooks as _hooks
from .checkpoints import full_state_dict, load_safetensors
from .experts import MixtureOfExperts
from .fp8 import quantize_weights
from .fp8_training import train_in_fp8
from .layers import ColumnParallelLinear, GatedMLP, RowParallelLinear
from .plans import parallelize
from .replicas import sum_gradients
from .styles import ColwiseParallel, RowwiseParallel, group_of
from .training import clip_grad_norm_

__all__ = [
    "ColumnParallelLinear",
    "ColwiseParallel",
    "GatedMLP",
    "MixtureOfExperts",
    "RowParallelLinear",
    "RowwiseParallel",
    "clip_grad_norm_",
    "full_state_dict",
    "group_of",
    "load_safetensors",
    "parallelize",
    "quantize_weights",
    "sum_gradients",
    "train_in_fp8",
]

_hooks.install()
