"""Parameters that every rank holds: their modules see plain tensors, and their gradients agree."""

import collections
import functools
import math
import sys
import traceback
import weakref
import zlib
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.hooks import unserializable_hook

from .. import functional
from ..errors import DistGemmError
from ..runtime.group import Group, check_group
from .graph import Kind, uses
from .parameters import Loader, OnGroup, local, place

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_FEW = 1 << 14  # elements, such as a batch of tokens, that are quicker to copy than to add
_HOOK = -1  # its key among a tensor's hooks, which torch numbers from 0

# Modules that have children, by their `id`. An error finds a plain parameter's name in them.
_models = weakref.WeakValueDictionary[int, nn.Module]()


def sum_gradients(module: nn.Module, group: Group) -> None:
    """Says that the replicated parameters in `module` may see only a part of the data on a rank.

    The autograd graph usually shows that by itself, but a compiled one does not. A parameter that
    needs no sum gets none. Like `parallelize`, this makes the parameters DTensors.
    """
    check_group(group)
    replicate(module, group, mesh_for(module, group))
    declare(module)


def mesh_for(model: nn.Module, group: Group, default: DeviceMesh | None = None) -> DeviceMesh:
    """The mesh that the model's DTensors have, since torch's operations take only one."""
    is_under_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    found = None if is_under_fsdp else next((mesh for mesh in meshes if mesh.ndim == 1), None)
    if found is not None and not fits(group, found):
        problem = f"{type(model).__name__} is sharded over {found}, not over the ranks of {group}"
        group.runtime.reject(ValueError(problem))
    return found or default or group.mesh


def fits(group: Group, mesh: DeviceMesh) -> bool:
    own = group.size, group.rank, group.device.type
    return own == (mesh.size(), mesh.get_local_rank(), mesh.device_type)


def replicate(model: nn.Module, group: Group, mesh: DeviceMesh) -> None:
    """Makes DTensors of the plain parameters, because torch cannot clip a mixture of the two."""
    for prefix, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            continue  # a DTensor cannot hold such an embedding's gradient
        for name, parameter in list(module._parameters.items()):
            if parameter is not None and not isinstance(parameter, DTensor):
                compute_locally(module, group)
                module._replicas[name] = _Gradient(group, f"{prefix}.{name}".lstrip("."))
                place(module, name, mesh, Replicate())


def declare(model: nn.Module, *, recurse: bool = True) -> None:
    for module in model.modules() if recurse else [model]:
        for gradient in vars(module).get("_replicas", {}).values():
            if not gradient.is_declared:  # an earlier backward pass may have seen all the data
                gradient.is_declared, gradient.needs_sum = True, None


def compute_locally(module: Any, group: Group) -> None:
    if not isinstance(module, _LocalParameters):
        vars(module)["_replicas"] = {}
        module.__class__ = _subclass(module.__class__)
        Loader.attach(module, group)


class _LocalParameters(nn.Module):
    """In a forward pass, a parameter that is read as an attribute is this rank's plain tensor.

    That holds for any module's forward, since a parent may read its child's weight. Everything
    else, from optimisers to `tie_weights`, sees the DTensor.
    """

    _replicas: dict[str, "_Gradient"]

    def __getattr__(self, name: str) -> Any:
        value: Any = self._parameters.get(name)
        if value is None:
            return super().__getattr__(name)
        # FSDP's own hooks read the shards that it keeps on two dimensions.
        is_ours = type(value) is DTensor and len(value._spec.placements) == 1
        if is_ours and (torch.compiler.is_compiling() or _is_in_forward()):
            return local(value)
        return value

    # These are the ways in which torch replaces a parameter, and so drops its hooks.
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._hook_parameters()

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self._hook_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hook_parameters()

    def __reduce_ex__(self, protocol: object) -> Any:
        return _allocate, (type(self).__bases__[-1],), vars(self)

    def _hook_parameters(self) -> None:
        if torch.compiler.is_compiling():
            return
        for name, gradient in self._replicas.items():
            parameter: Any = self._parameters.get(name)
            if isinstance(parameter, DTensor) and gradient.group.size > 1:
                # Unlike `register_hook`, this takes a frozen parameter, and can be repeated.
                hooks = parameter._backward_hooks or collections.OrderedDict()
                hooks[_HOOK] = unserializable_hook(functools.partial(gradient, id(parameter)))  # type: ignore[no-untyped-call]
                parameter._backward_hooks = hooks


@functools.cache
def _subclass(cls: type) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (_LocalParameters, cls), names)


def _allocate(cls: type) -> Any:
    return object.__new__(_subclass(cls))


def _is_in_forward() -> bool:
    """Asks the stack, which spares every other module a wrapper that would keep a flag."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name in ("forward", "_call_impl"):
            return True
        frame = frame.f_back
    return torch._C._current_graph_task_id() != -1  # a checkpointed function runs again


class _Gradient(OnGroup):
    """Sums a parameter's gradient over the ranks if its first backward pass shows the need."""

    def __init__(self, group: Group, name: str) -> None:
        self.group, self.name = group, name
        self.is_declared = False
        self.needs_sum: bool | None = None

    def __call__(self, key: int, grad: DTensor | None) -> DTensor | None:
        if grad is None:
            return None
        if self.needs_sum is None:
            use = uses().get(key)
            self.needs_sum = self._decide(use.kinds if use else set(), grad)
        if self.needs_sum is False:
            return None
        total = functional.all_reduce(local(grad), self.group)
        return DTensor.from_local(total, grad.device_mesh, grad.placements)

    def _decide(self, kinds: set[Kind], grad: DTensor) -> bool | None:
        if len(kinds) > 1:
            raise DistGemmError(
                f"{self.name} is applied both to data that every rank holds and to each rank's own "
                "shard, so no sum gives its gradient; shard it, or the layers that it feeds"
            )
        if Kind.PART in kinds or (kinds and not self.is_declared):
            return Kind.PART in kinds
        differ = _differ(grad._local_tensor, self.group)
        if differ and not self.is_declared:
            raise _unsummed(self.name)
        if differ is False and self.is_declared and not kinds:
            raise DistGemmError(
                f"{self.name} is under sum_gradients, but its gradient is the same on every rank, "
                "and a compiled or checkpointed graph does not show whether it needs a sum; leave "
                "it out of sum_gradients, or run the first backward pass eagerly"
            )
        return differ


def _unsummed(name: str) -> DistGemmError:
    return DistGemmError(
        f"{name} is the same on every rank, but its gradient is not. If it sees only a part of the "
        "data on each rank, call dg.nn.sum_gradients(model, group) after building the model. "
        "Otherwise give the ranks the same inputs and the same seed"
    )


@torch.no_grad()
def _differ(grad: torch.Tensor, group: Group) -> bool | None:
    """Whether the ranks' gradients differ by more than rounding. Zeros and NaNs do not tell."""
    mean = functional.all_reduce(grad, group) / group.size
    own = tuple(float(x.norm(dtype=torch.float64)) for x in (grad, grad - mean))
    norms, distances = zip(*group.runtime.from_every_rank("a first backward", own), strict=True)
    if not 0 < sum(norms) + sum(distances) < math.inf:
        return None
    return bool(max(distances) > 0.02 * max(norms))


def check_plain_parameters(group: Group) -> None:
    """For a hook in a backward pass. Nothing sums a plain parameter's gradient, so it may raise."""
    for leaf, kinds in uses().values():
        is_plain = type(leaf) is nn.Parameter
        is_hooked = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
        if is_plain and Kind.PART in kinds and not is_hooked and _is_replica(leaf, group):
            raise _unsummed(_describe(leaf))


def check_plain_gradient(parameter: torch.Tensor, group: Group) -> None:
    """The same after a backward pass, for one whose graph was compiled."""
    grad = parameter.grad
    if grad is None or grad.is_sparse or grad.device != group.device:
        return
    if _differ(grad, group) and _is_replica(parameter, group):
        raise _unsummed(_describe(parameter))


def _is_replica(parameter: torch.Tensor, group: Group) -> bool:
    """A plain parameter may also be a shard that the program made itself."""
    return len(set(group.runtime.from_every_rank("a first backward", checksum(parameter)))) == 1


def note_model(model: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and id(model) not in _models:
        _models[id(model)] = model


def note_running_models() -> None:
    """For those that were copied, or built before this package was imported."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module._call_impl.__code__:
            note_model(frame.f_locals["self"])


def _describe(parameter: torch.Tensor) -> str:
    """Its longest name in any module, since no one has said which of them is the model."""
    modules = list(_models.values())
    names = (name for m in modules for name, p in m.named_parameters() if p is parameter)
    return max(names, key=len, default=f"a parameter of shape {tuple(parameter.shape)}")


def checksum(tensor: torch.Tensor) -> int:
    """Of the wrapping sums of the rows and columns, so that little has to leave the device."""
    total = zlib.crc32(repr((tensor.shape, tensor.dtype)).encode())
    if tensor.is_meta or tensor.numel() == 0:
        return total
    bits = tensor.detach().flatten().contiguous()
    if tensor.numel() <= _FEW:
        return zlib.crc32(bits.cpu().view(torch.uint8).numpy().tobytes(), total)
    bits = bits.view(_BITS[min(4, tensor.element_size())]).view(math.prod(tensor.shape[:1]), -1)
    sums = torch.cat([bits.sum(dim, dtype=bits.dtype) for dim in (0, 1)])
    return zlib.crc32(sums.cpu().numpy().tobytes(), total)
