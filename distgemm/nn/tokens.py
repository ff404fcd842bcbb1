"""Checks how the ranks have divided the tokens of a sequence-parallel input."""

import torch

from ..autograd.turns import reject
from ..runtime.group import Group


def check_sequence_dim(x: torch.Tensor, group: Group, dim: int) -> None:
    if not isinstance(x, torch.Tensor):
        reject(group, TypeError(f"the input must be a tensor, not {type(x).__name__}"))
    if not -x.dim() <= dim < x.dim() - 1 or dim == -1:
        problem = f"sequence_dim is {dim}, which is not a leading dimension of {tuple(x.shape)}"
        reject(group, ValueError(problem))
