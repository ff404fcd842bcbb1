"""Tensor-parallel layers, and what training and saving them takes. See docs/layers.md."""

from .checkpoints import full_state_dict, load_safetensors
from .experts import MixtureOfExperts
from .gradients import clip_grad_norm_, sum_gradients
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import GatedMLP
from .plans import parallelize
from .quantizing import quantize_weights

__all__ = [
    "ColumnParallelLinear",
    "GatedMLP",
    "MixtureOfExperts",
    "RowParallelLinear",
    "clip_grad_norm_",
    "full_state_dict",
    "load_safetensors",
    "parallelize",
    "quantize_weights",
    "sum_gradients",
]
