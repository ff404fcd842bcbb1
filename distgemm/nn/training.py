"""Lets torch's optimisers and DistributedDataParallel take a sharded model as they take any."""

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils._pytree import tree_leaves

from ..errors import MismatchError
from ..runtime.group import Group
from .forward import GROUPS, Layout, layout_of
from .parameters import SUCCESSOR, OnGroup, distribute, is_another_ranks, local, wrap
from .replicas import check_plain_gradient, checksum

_whole_groups: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    *,
    group: Group | None = None,
) -> torch.Tensor:
    """torch's clipping by the 2-norm, for any mixture of DTensors and plain parameters.

    It adds in fp32, and returns a plain tensor, on `group`'s device if one is given.
    """
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    kinds: dict[object, list[Any]] = collections.defaultdict(list)
    for parameter in listed:
        if (grad := parameter.grad) is not None:
            layout = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
            kinds[layout, grad.device].append(parameter)
    device = group.device if group else next((p.device for p in listed), None)
    squares = torch.zeros((), dtype=torch.float32, device=device)
    for alike in kinds.values():
        grads = [parameter.grad for parameter in alike]
        dtype = torch.promote_types(grads[0].dtype, torch.float32)
        part = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, 2, dtype=dtype)))
        squares += (part.full_tensor() if isinstance(part, DTensor) else part).square().to(device)
    for alike in kinds.values():
        nn.utils.clip_grads_with_norm_(alike, max_norm, squares.sqrt())
    return squares.sqrt()


def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch's `foreach` and `fused` steps take one mesh, so for a step each gets its own group."""
    if torch.compiler.is_compiling():
        return
    after_step(optimizer)  # in case the last step raised
    divided = []
    for group in optimizer.param_groups:
        meshes = collections.defaultdict(list)
        for index, parameter in enumerate(group["params"]):
            if SUCCESSOR in vars(parameter):
                parameter = group["params"][index] = _succeed(parameter, optimizer)
            if is_dtensor := isinstance(parameter, DTensor):
                _check_optimizer(optimizer, parameter)
                _check_state(parameter, optimizer.state.get(parameter, {}))
            meshes[parameter.device_mesh if is_dtensor else None].append(parameter)
        peers = next(filter(None, map(GROUPS.get, filter(None, meshes))), None)
        for parameter in meshes.get(None, ()):
            if peers and peers.size > 1 and not vars(parameter).get("_is_checked"):
                check_plain_gradient(parameter, peers)
                vars(parameter)["_is_checked"] = True
        if len(meshes) > 1 and "foreach" in group:
            divided += [group | {"params": alike} for alike in meshes.values()]
        else:
            divided.append(group)
    if len(divided) > len(optimizer.param_groups):
        _whole_groups[optimizer], optimizer.param_groups = optimizer.param_groups, divided


def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and optimizer in _whole_groups:
        optimizer.param_groups = _whole_groups.pop(optimizer)


def _succeed(old: torch.Tensor, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    """For an optimiser that was made before its parameters became DTensors."""
    new: DTensor = vars(old)[SUCCESSOR]
    if new.grad is None:
        return old
    if old.grad is not None and old.grad.any():
        raise RuntimeError(
            f"a parameter of shape {tuple(old.shape)} is used both sharded and unsharded; call "
            "dg.nn.parallelize(model, group) on the whole model, and make the optimiser afterwards"
        )
    if old in optimizer.state:
        optimizer.state[new] = optimizer.state.pop(old)
    return new


def _check_optimizer(optimizer: torch.optim.Optimizer, parameter: DTensor) -> None:
    if type(optimizer).__name__ != "Adafactor" or parameter.device_mesh not in GROUPS:
        return
    is_sharded = not all(placement.is_replicate() for placement in parameter.placements)
    if is_sharded and parameter.dim() > 1 and parameter.grad is not None:
        raise TypeError(
            f"Adafactor cannot factor a sharded weight, such as that of shape "
            f"{tuple(parameter.shape)}; use another optimiser, such as torch.optim.AdamW"
        )


def _check_state(parameter: DTensor, state: dict[str, Any]) -> None:
    """A loaded state may be whole, or this rank's plain part, or another rank's DTensor."""
    for key, value in state.items():
        if key == "step" or not isinstance(value, torch.Tensor):
            continue
        if not isinstance(value, DTensor):
            if value.dim() and value.shape == parameter._local_tensor.shape:
                state[key] = wrap(value, parameter)
            elif value.dim() and value.shape == parameter.shape:
                state[key] = distribute(value, parameter)
        elif value._spec.mesh is not parameter._spec.mesh and value.shape == parameter.shape:
            if is_another_ranks(value):
                raise ValueError(
                    f"the optimiser's {key} is another rank's shard; save an optimiser with "
                    "torch.distributed.checkpoint, or in one file for each rank"
                )
            if value.placements == parameter.placements:
                state[key] = wrap(value._local_tensor, parameter)


class SameInputs(OnGroup):
    """A forward hook that raises unless every rank was given the same tensors."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __call__(self, module: nn.Module, *inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self.group.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        own = [checksum(x) for x in tree_leaves(inputs) if type(x) is torch.Tensor]
        sums = self.group.runtime.from_every_rank("a forward pass", tuple(own))
        if others := [rank for rank, other in enumerate(sums) if other != sums[0]]:
            raise MismatchError(
                f"the input of {type(module).__name__} differs between rank 0 and rank "
                f"{others[0]}, which share one model. Give them the same batches, and the same "
                "seed for sampling. With accelerate, pass "
                f"parallelism_config=ParallelismConfig(tp_size={self.group.size})"
            )


def first_layout(model: nn.Module) -> Layout | None:
    return next(filter(None, map(layout_of, model.modules())), None)


def refuse_reparametrising(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    """Sees pruning or a parametrisation take a parameter. Their code expects a plain tensor."""
    if not isinstance(parameter, DTensor) or name in module._parameters:
        return
    original: object = module._parameters.get(name.removesuffix("_orig"))
    is_pruned = original is parameter
    if (is_pruned or isinstance(module, ParametrizationList)) and parameter.device_mesh in GROUPS:
        raise TypeError(
            f"a parameter of shape {tuple(parameter.shape)} belongs to a sharded model, and cannot "
            "be pruned or parametrised; do that before dg.nn.parallelize"
        )


def on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """Sees DistributedDataParallel take its model, before it copies rank 0's parameters."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    if (layout := first_layout(model)) is None:
        return
    _leave_out_peers(parent, layout)
    stand_ins = _StandIns(parent, model)
    vars(parent).update(
        _build_params_for_reducer=stand_ins.for_reducer,
        _build_debug_param_to_name_mapping=lambda _: dict(enumerate(stand_ins.names)),
    )


def _leave_out_peers(wrapper: DistributedDataParallel, layout: Layout) -> None:
    """Ranks that share a model hold different shards, which must not be averaged."""
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    if len(set(ranks) & set(layout.mesh.mesh.tolist())) < 2:
        return
    places: list[Any] = [None] * len(ranks)
    dist.all_gather_object(places, layout.group.rank, group=wrapper.process_group)
    alike = [rank for rank, place in zip(ranks, places, strict=True) if place == layout.group.rank]
    wrapper.process_group = dist.new_group(alike, use_local_synchronization=True)
    if layout.sequence_dim is None:
        # Such a program is likely to give each rank a batch of its own.
        wrapper.register_forward_pre_hook(SameInputs(layout.group), with_kwargs=True)


class _StandIns:
    """DDP's reducer takes no DTensors, so it gets plain leaves, and they get the gradients."""

    def __init__(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._leaves: dict[Any, nn.Parameter] = {}
        self._handed: set[Any] = set()
        self.names: list[str] = []
        for key, parameter in model.named_parameters():
            if key not in wrapper.parameters_to_ignore:
                wrapper.parameters_to_ignore.add(key)
                part = local(parameter.detach())
                dist.broadcast(part, group=wrapper.process_group, group_src=0)
                if parameter.requires_grad:
                    self.names.append(key)
                    self._leaves[parameter] = nn.Parameter(part)
                    parameter.register_post_accumulate_grad_hook(self._after_accumulation)  # type: ignore[no-untyped-call]

    def for_reducer(self) -> tuple[list[nn.Parameter], list[bool]]:
        wrapper: Any = self._wrapper()
        wrapper._assign_modules_buffers()
        # The reducer would look for the leaves in the model's graph, and find them all unused.
        self._finds_unused, wrapper.find_unused_parameters = wrapper.find_unused_parameters, False
        return list(self._leaves.values()), [False] * len(self._leaves)

    def _after_accumulation(self, parameter: torch.Tensor) -> None:
        wrapper = self._wrapper()
        if wrapper is None or not wrapper.require_forward_param_sync:  # as under `no_sync`
            return
        if self._finds_unused:
            if not self._handed:
                torch.autograd.Variable._execution_engine.queue_callback(self._hand_over_unused)
            self._handed.add(parameter)
        self._hand_over(parameter)

    def _hand_over(self, parameter: Any) -> None:
        leaf = self._leaves[parameter]
        leaf.grad = None
        leaf.backward(local(parameter.grad))  # type: ignore[no-untyped-call]
        # The reducer writes the mean into this tensor when its last bucket is done.
        mean: Any = leaf.grad
        is_dtensor = isinstance(parameter, DTensor)
        parameter.grad = DTensor(mean, parameter._spec, requires_grad=False) if is_dtensor else mean

    def _hand_over_unused(self) -> None:
        wrapper: Any = self._wrapper()
        has_grad = torch.tensor([p.grad is not None for p in self._leaves], device=wrapper.device)
        for parameter in self._leaves:
            if parameter not in self._handed:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._hand_over(parameter)
        self._handed.clear()
        counts = has_grad.int()
        dist.all_reduce(counts, group=wrapper.process_group)
        for parameter, count in zip(self._leaves, counts.tolist(), strict=True):
            if not count:
                parameter.grad = None
