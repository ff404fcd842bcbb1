"""Turns a module's parameters into DTensors, and reads this rank's part of one."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from ..runtime.group import Group
from ..spec.dtypes import is_fp8

# On a parameter that a DTensor has replaced, for the modules and optimisers that still hold it.
SUCCESSOR = "_distgemm_successor"


class OnGroup:
    """State that a module keeps about its group. A copy of the module works with the same ranks."""

    group: Group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.group)] = self.group
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a sharded model belongs to its ranks and cannot be pickled; save "
            "dg.nn.full_state_dict(model), or model.state_dict() with torch.distributed.checkpoint"
        )


def packed(dim: int) -> Placement:
    """For two weights side by side, such as gate and up: a rank has its part of each."""
    placement: Placement = _StridedShard(dim, split_factor=2)
    return placement


def is_packed(placement: Placement) -> bool:
    return isinstance(placement, _StridedShard)


def own_spans(tensor: DTensor, dim: int) -> list[range]:
    """The indices along `dim` that this rank holds, in the order in which it holds them."""
    spans, mesh = [range(tensor.shape[dim])], tensor.device_mesh
    cuts = list(enumerate(tensor.placements))
    if any(isinstance(placement, _StridedShard) for _, placement in cuts):
        cuts.reverse()  # FSDP's way to say that it divides what the last dimension has left
    for axis, placement in cuts:
        if not isinstance(placement, Shard | _StridedShard) or placement.dim % tensor.dim() != dim:
            continue
        has_parts = is_packed(placement) and axis == mesh.ndim - 1
        parts, total = int(placement.split_factor) if has_parts else 1, sum(map(len, spans))  # type: ignore[union-attr]
        wanted = [
            _chunk(_chunk(range(total), part, parts), mesh.get_local_rank(axis), mesh.size(axis))
            for part in range(parts)
        ]
        spans = [piece for positions in wanted for piece in _select(spans, positions)]
    return [span for span in spans if span] or [range(0)]


def _chunk(span: range, index: int, count: int) -> range:
    size = -(-len(span) // count)
    return span[index * size : (index + 1) * size]


def _select(spans: list[range], positions: range) -> Iterator[range]:
    start = 0
    for span in spans:
        yield span[max(positions.start - start, 0) : max(positions.stop - start, 0)]
        start += len(span)


def pieces_of(tensor: DTensor) -> dict[torch.Size, torch.Tensor]:
    """The blocks that this rank holds, by their offsets in the whole. A packed weight has two."""
    pieces: dict[tuple[int, ...], Any] = {(): tensor._local_tensor}
    for dim in range(tensor.dim()):
        spans = own_spans(tensor, dim)
        pieces = {
            (*offsets, span.start): part
            for offsets, piece in pieces.items()
            for span, part in zip(spans, piece.split(list(map(len, spans)), dim), strict=True)
        }
    return {torch.Size(offsets): piece for offsets, piece in pieces.items()}


def own_part(whole: torch.Tensor, like: DTensor) -> torch.Tensor:
    """What this rank would hold of `whole` if it were divided as `like` is."""
    for dim in range(whole.dim()):
        parts = [whole.narrow(dim, span.start, len(span)) for span in own_spans(like, dim)]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def wrap(part: torch.Tensor, like: DTensor) -> DTensor:
    """Unlike `DTensor.from_local`, this leaves `part` on its device."""
    whole = torch.empty(like.shape, dtype=part.dtype, device="meta")
    spec = shell(whole, like.device_mesh, like.placements)._spec
    return DTensor(part.detach(), spec, requires_grad=False)


def shell(whole: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """A DTensor without data, which only says how a tensor like `whole` is divided."""
    meta = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    return DTensor.from_local(meta, mesh, placements, shape=meta.shape, stride=meta.stride())


def distribute(whole: torch.Tensor, like: DTensor) -> DTensor:
    """Copies a shard, so that the whole can be freed, but not a replica."""
    part = own_part(whole.detach(), like)
    if part.shape != whole.shape:
        part = part.clone(memory_format=torch.contiguous_format)
    return wrap(_compact(part), like)


def _compact(part: torch.Tensor) -> torch.Tensor:
    """torch can neither pickle nor copy a DTensor whose local tensor has a storage offset."""
    if part.is_contiguous() and not part.storage_offset():
        return part
    return part.clone(memory_format=torch.contiguous_format)


def place(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement) -> None:
    """Replaces a parameter that is the same on every rank by a DTensor. Ties are kept."""
    old: Any = module._parameters.get(name)
    if old is None or isinstance(old, DTensor):
        return
    new: Any = vars(old).get(SUCCESSOR)
    if new is None or (new.device_mesh, new.placements) != (mesh, (placement,)):
        new = nn.Parameter(distribute(old, shell(old, mesh, [placement])), old.requires_grad)
        vars(new).update({key: value for key, value in vars(old).items() if key != SUCCESSOR})
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        setattr(old, SUCCESSOR, new)
    setattr(module, name, new)


class _Local(torch.autograd.Function):
    """`to_local`, whose gradient torch 2.11 cuts off from the graph of a second derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.spec = tensor._spec
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> DTensor:
        spec = ctx.spec
        grad = _compact(grad.to_dense())
        if not grad.requires_grad:
            return DTensor(grad, spec, requires_grad=False)
        return DTensor.from_local(
            grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
        )


LOCAL_NODE: type = _Local._backward_cls


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, differentiably. Anything else is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    if torch.compiler.is_compiling():
        # This makes the gradient contiguous, which DTensor would do by gathering uneven shards.
        own = tensor.to_local()
        return own.flatten().view(own.shape)
    if torch.is_grad_enabled() and tensor.requires_grad:
        return _Local.apply(tensor)  # type: ignore[no-untyped-call]
    return tensor._local_tensor


@torch.no_grad()
def gather_state(state: dict[str, Any], *, keep: bool = True) -> dict[str, Any]:
    """Copies the whole tensors to the CPU, on the ranks that `keep` them. All ranks must call."""
    wholes = copy.copy(state)
    for key, value in state.items():
        if isinstance(value, DTensor):
            value = whole_of(value)
        if isinstance(value, torch.Tensor) and keep:
            wholes[key] = value.detach().to("cpu", copy=True)
    return wholes if keep else {}


def whole_of(tensor: DTensor) -> torch.Tensor:
    if is_fp8(tensor.dtype):  # which gloo cannot send
        return whole_of(wrap(tensor._local_tensor.view(torch.uint8), tensor)).view(tensor.dtype)
    if isinstance(tensor.placements[-1], _StridedShard):
        # torch cannot gather a packed weight in 2.11, nor under FSDP, so each rank adds its part.
        whole = tensor._local_tensor.new_zeros(tensor.shape)
        for offsets, piece in pieces_of(tensor).items():
            whole[tuple(slice(o, o + n) for o, n in zip(offsets, piece.shape, strict=True))] = piece
        terms = [p if p.is_replicate() else Partial() for p in tensor.placements]
        tensor = DTensor.from_local(whole, tensor.device_mesh, terms)
    return tensor.full_tensor()


def is_another_ranks(tensor: DTensor) -> bool:
    """Whether this is a shard that another rank saved, whose mesh remembers that rank's place."""
    mesh = tensor.device_mesh
    if all(placement.is_replicate() for placement in tensor.placements):
        return False
    return bool(mesh.mesh[tuple(mesh.get_coordinate() or ())] != torch.distributed.get_rank())


class Loader(OnGroup):
    """A hook that lets `load_state_dict` take whole tensors, and refuses another rank's shards."""

    def __init__(self, group: Group) -> None:
        self.group = group

    @classmethod
    def attach(cls, module: nn.Module, group: Group) -> None:
        hooks = module._load_state_dict_pre_hooks.values()
        if not any(isinstance(getattr(hook, "hook", None), cls) for hook in hooks):
            module.register_load_state_dict_pre_hook(cls(group))  # type: ignore[no-untyped-call]

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module._parameters.items():
            given = state.get(prefix + name)
            if not (isinstance(parameter, DTensor) and isinstance(given, torch.Tensor)):
                continue
            if given.shape != parameter.shape:
                continue  # torch reports it
            if is_fp8(given.dtype) and not is_fp8(parameter.dtype):
                raise ValueError(
                    f"{prefix + name} is in FP8, and would lose its scales in this wide layer; "
                    "call dg.nn.quantize_weights first, or use dg.nn.load_safetensors"
                )
            state[prefix + name] = self.fitted(prefix + name, given, parameter)

    def fitted(self, key: str, given: torch.Tensor, like: DTensor) -> DTensor:
        """A whole tensor or a DTensor, divided as `like` is."""
        if isinstance(given, DTensor):
            self._check_owner(key, given)
            layout = given.device_mesh.mesh.tolist(), given.placements
            if layout == (like.device_mesh.mesh.tolist(), like.placements):
                return wrap(given._local_tensor, like)
            is_whole = all(placement.is_replicate() for placement in given.placements)
            given = given._local_tensor if is_whole else whole_of(given)
        return distribute(given, like)

    def _check_owner(self, key: str, given: DTensor) -> None:
        wrong = self.group.runtime.from_every_rank("load_state_dict", is_another_ranks(given))
        if any(wrong):
            raise ValueError(
                f"rank {wrong.index(True)} was given another rank's shard of {key}: a file from "
                "torch.save(model.state_dict()) holds one rank's part of the model; save "
                "dg.nn.full_state_dict(model), or use torch.distributed.checkpoint"
            )
