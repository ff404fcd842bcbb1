"""Makes a sharded model's gradients, and their norm, those of the whole model."""

from collections.abc import Iterable

import torch
from torch import nn

from ..autograd.replicas import stack_ranks
from ..ops.distributed import check_group
from ..runtime.group import Group
from .sharded import ShardedModule


class _Summing:
    """Hooks a module's own parameters, and any that torch later puts in their place."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __deepcopy__(self, memo: object) -> "_Summing":
        return self

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        # This sees one backward pass's gradient, before it joins the accumulated one.
        return None if grad is None else stack_ranks(grad, self._group).sum(0)

    def attach(self, module: nn.Module, _: object = None) -> None:
        if torch.compiler.is_compiling():
            return
        for parameter in module._parameters.values():
            if parameter is not None and parameter.requires_grad:
                hooks = (parameter._backward_hooks or {}).values()
                if not any(isinstance(h, _Summing) and h._group is self._group for h in hooks):
                    parameter.register_hook(self)  # type: ignore[no-untyped-call]


def sum_gradients(module: nn.Module, group: Group) -> None:
    """From now on, sums over the ranks the gradient of each replicated parameter in `module`.

    This is for modules that see only a part of the data on each rank, such as a norm between
    sequence-parallel layers. It leaves parallel layers alone, and a second call changes nothing.
    """
    check_group(group)
    if isinstance(module, ShardedModule):
        return
    if module._parameters:
        summing = _Summing(group)
        summing.attach(module)
        module.register_forward_pre_hook(summing.attach)
        module.register_load_state_dict_post_hook(summing.attach)  # type: ignore[no-untyped-call]
    for child in module.children():
        sum_gradients(child, group)


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, *, group: Group
) -> torch.Tensor:
    """Clips as torch does, by the whole model's 2-norm, and returns that. All ranks must call."""
    check_group(group)
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    groups = {
        id(parameter): layer.group
        for layer in ShardedModule.alive
        for name, parameter in layer.named_parameters()
        if name in layer.shardings
    }
    if any(groups.get(id(parameter), group) is not group for parameter in listed):
        raise ValueError("some of the parameters are sharded over another group than this one")

    def squared_norm(*, of_shards: bool) -> torch.Tensor:
        grads = [p.grad for p in listed if p.grad is not None and (id(p) in groups) == of_shards]
        if not grads:
            return torch.zeros((), dtype=torch.float32, device=group.device)
        norms = torch._foreach_norm(grads, 2, dtype=torch.float32)
        return torch.stack([norm.to(group.device) for norm in norms]).square().sum()

    own = torch.stack([squared_norm(of_shards=True), squared_norm(of_shards=False)])
    sharded, replicated = stack_ranks(own, group).unbind(1)
    norm = (sharded.sum() + replicated[0]).sqrt()
    nn.utils.clip_grads_with_norm_(listed, max_norm, norm)
    return norm
