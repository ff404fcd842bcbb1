"""`dispatch` and `combine` as custom ops. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ops import exchange
from ..ops.routing import is_recorded
from ..runtime.group import Group, group_with_id
from . import workarounds
from .custom_ops import define

_SCHEMA = "(Tensor rows, Tensor? chosen, int group, SymInt[] sizes) -> Tensor"

_dispatch = define(
    "dispatch",
    _SCHEMA,
    lambda rows, chosen, group, sizes: exchange.dispatch(rows, chosen, group_with_id(group), sizes),
    lambda rows, chosen, group, sizes: rows.new_empty((sum(sizes), rows.shape[1])),
    collective=True,
)
_combine = define(
    "combine",
    _SCHEMA,
    lambda rows, chosen, group, sizes: exchange.combine(rows, chosen, group_with_id(group), sizes),
    lambda rows, _, group, sizes: rows.new_empty((sizes[group_with_id(group).rank], rows.shape[1])),
    collective=True,
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, chosen, *ctx.options = inputs
    ctx.save_for_backward(chosen)


def _by(adjoint: Any) -> Any:
    def differentiate(ctx: Any, grad: torch.Tensor) -> tuple[object, ...]:
        if type(grad) is not torch.Tensor:
            workarounds.forbid_recomputation()
        return adjoint(grad, *ctx.saved_tensors, *ctx.options), None, None, None

    return differentiate


_dispatch.register_autograd(_by(_combine), setup_context=_keep)
_combine.register_autograd(_by(_dispatch), setup_context=_keep)


def dispatch(
    x: torch.Tensor, chosen: torch.Tensor | None, group: Group, sizes: Sequence[int]
) -> torch.Tensor:
    if is_recorded():
        return _dispatch(x, chosen, id(group), sizes)  # type: ignore[no-any-return]
    return exchange.dispatch(x, chosen, group, sizes)


def combine(
    partial: torch.Tensor, chosen: torch.Tensor | None, group: Group, sizes: Sequence[int]
) -> torch.Tensor:
    if is_recorded():
        return _combine(partial, chosen, id(group), sizes)  # type: ignore[no-any-return]
    return exchange.combine(partial, chosen, group, sizes)
