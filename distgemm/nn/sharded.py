"""A module whose parameters are this rank's shards, and its `state_dict` of DTensors."""

import copy
import weakref
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from ..ops.distributed import check_group
from ..runtime.group import Group


class Sharding(NamedTuple):
    """A parameter is `group.shard(whole, dim)` of a tensor of this shape."""

    group: Group
    shape: tuple[int, ...]
    dim: int


class ShardedModule(nn.Module):
    """`shardings` names the sharded parameters. Any other is the same on every rank."""

    # Parameters are plain, and torch replaces them at will, so only their module knows them.
    alive: ClassVar[weakref.WeakSet["ShardedModule"]] = weakref.WeakSet()

    def __init__(self, group: Group) -> None:
        check_group(group)
        super().__init__()
        self.group = group
        self.shardings: dict[str, Sharding] = {}
        self.register_state_dict_post_hook(_wrap_shards)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_take_shards)  # type: ignore[no-untyped-call]
        ShardedModule.alive.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.group)] = self.group  # a copy works with the same ranks
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        ShardedModule.alive.add(twin)
        return twin


def shardings_of(model: nn.Module) -> dict[str, Sharding]:
    """The model's sharded parameters, by their keys in its `state_dict`."""
    return {
        f"{prefix}.{name}".removeprefix("."): sharding
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ShardedModule)
        for name, sharding in module.shardings.items()
    }


def _wrap_shards(module: ShardedModule, state: dict[str, Any], prefix: str, _: object) -> None:
    """torch.distributed.checkpoint would take plain tensors for replicas, and save rank 0's."""
    for name, (group, shape, dim) in module.shardings.items():
        shard = state[prefix + name]
        if not isinstance(shard, nn.Parameter):  # `keep_vars` asks for the parameters themselves
            from torch.distributed.tensor import DTensor, Shard

            whole = torch.empty(shape, device="meta")
            state[prefix + name] = DTensor.from_local(
                shard, group.mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride()
            )


def _take_shards(
    module: ShardedModule,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    _strict: bool,
    _missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    for name, sharding in module.shardings.items():
        key = prefix + name
        if not isinstance(given := state.get(key), torch.Tensor):
            continue
        if given.shape != sharding.shape:
            errors.append(
                f"size mismatch for {key}: the checkpoint has {tuple(given.shape)}, but the "
                f"whole parameter, over all ranks, has {sharding.shape}."
            )
            state[key] = module.get_parameter(name)
        elif metadata.get("assign_to_params_buffers"):  # a view would keep the whole alive
            state[key] = _own_part(given, sharding).clone(memory_format=torch.contiguous_format)
        else:
            state[key] = _own_part(given, sharding)


def _own_part(given: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Shard

    group, _, dim = sharding
    if isinstance(given, DTensor):
        if given.placements == (Shard(dim),) and given.device_mesh == group.mesh:
            return given.to_local().detach()
        given = given.full_tensor()
    return group.shard(given.detach(), dim)
