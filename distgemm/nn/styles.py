"""Takes over the GEMMs of modules that torch's or transformers' own styles have sharded."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from .. import functional
from ..runtime.group import Group, _groups, init
from .forward import GROUPS, Layout, as_dtensor, embedding, gathered, install, layout_of, linear
from .huggingface import prepare_for_adapters
from .parameters import own_part, shell
from .replicas import fits

_TORCH_HOOKS = "torch.distributed.tensor._api"


class _TakesOver(parallel.ParallelStyle):
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)  # type: ignore[safe-super]
        if not take_over(module, group_of(device_mesh)):
            warnings.warn(
                f"distgemm has no form of {self!r} for {type(module).__name__}, so torch runs it",
                stacklevel=2,
            )
        return module


class ColwiseParallel(_TakesOver, parallel.ColwiseParallel):
    """torch's style, with its arguments. A gather of `input_layouts=Shard(dim)` is overlapped."""


class RowwiseParallel(_TakesOver, parallel.RowwiseParallel):
    """torch's style, with its arguments. The reduction of the result is overlapped."""


def group_of(mesh: DeviceMesh) -> Group:
    """The open group of a mesh's ranks, which is made if there is none. All of them must call."""
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"pass a mesh of one dimension, such as mesh['tp'], not {mesh!r}")
    if mesh not in GROUPS or not _is_open(GROUPS[mesh]):
        group = next((group for group in _groups.values() if _serves(group, mesh)), None)
        GROUPS[mesh] = group = group or init(
            process_group=mesh.get_group(), device=mesh.device_type
        )
        vars(group).setdefault("mesh", mesh)
    return GROUPS[mesh]


def _is_open(group: Group) -> bool:
    try:
        return group.runtime is not None
    except RuntimeError:
        return False


def _serves(group: Group, mesh: DeviceMesh) -> bool:
    if not _is_open(group) or not fits(group, mesh):
        return False
    if "mesh" in vars(group):
        return bool(group.mesh.mesh.tolist() == mesh.mesh.tolist())
    return group.size == dist.get_world_size()


def counted(x: Any, mesh: DeviceMesh, placement: Placement | None) -> Any:
    """Makes a DTensor of this rank's tokens, whose whole length the ranks tell each other."""
    if type(x) is not torch.Tensor or type(placement) is not Shard or _group_in_use(mesh) is None:
        return x
    dim = placement.dim % x.dim()
    return as_dtensor(x, mesh, Shard(dim), sum(functional.split_sizes(x, GROUPS[mesh], dim)))


def gathered_lazily(x: Any, block: nn.Module, compute: Callable[[], torch.Tensor]) -> Any:
    """Leaves the gather of a block's input to its column layers, if all its Linears are ours."""
    if not isinstance(x, DTensor) or (group := _group_in_use(x.device_mesh)) is None:
        return compute()
    placement = x.placements[0]
    linears = [module for module in block.children() if isinstance(module, nn.Linear)]
    has_tokens = type(placement) is Shard and 0 <= placement.dim < x.dim() - 1
    if not (has_tokens and linears and all(map(layout_of, linears))):
        return compute()
    dim = placement.dim  # type: ignore[attr-defined]
    return gathered(x.to_local(), dim, group.split(x.shape[dim]), block, compute)


def _group_in_use(mesh: DeviceMesh) -> Group | None:
    group = None if torch.compiler.is_compiling() else GROUPS.get(mesh)
    return group if group is not None and _is_open(group) else None


def take_over(module: nn.Module, group: Group, name: str = "") -> bool:
    """Replaces a style's hooks or wrapper by our forward, if it has one for the layouts."""
    is_linear = type(module).forward is nn.Linear.forward
    style = _style_of(module) if is_linear or isinstance(module, nn.Embedding) else None
    weight = module._parameters.get("weight")
    if style is None or not isinstance(weight, DTensor):
        return False
    mesh, *layouts, use_local_output = style
    placement: Any = weight.placements[-1]
    if placement.is_replicate() or getattr(module, "_hf_quantized_needs_local_tp", False):
        return False
    is_column = (placement.dim % 2 == 0) == is_linear
    options = _options(is_column, is_linear, *layouts)
    if options is None or not (is_linear or can_shard_embedding(module, group)):
        return False
    if not fits(group, mesh):
        raise ValueError(f"{name} is sharded over {mesh}, which are not the ranks of {group}")
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if _is_torchs(hook)]:
            del hooks[key]
    layout = Layout(
        group, mesh, is_column, returns_dtensor=not use_local_output, name=name, **options
    )
    install(module, layout, linear if is_linear else embedding)
    prepare_for_adapters(module)
    return True


def shard_shapes(model: nn.Module, mesh: DeviceMesh) -> dict[Any, torch.Size]:
    """By module and name, for the sharded parameters whose shards the surrounding code notices."""
    is_under_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    shapes: dict[Any, torch.Size] = {}
    for block in model.modules():
        sides = {child: _features_of(child) for child in block.children()}
        if "dtensor" in sides.values():  # its code sees whole shapes, and DTensor keeps it right
            continue
        for module in (child for child, side in sides.items() if side == "part"):
            layout = layout_of(module)
            for key, parameter in module._parameters.items():
                if not isinstance(parameter, DTensor):
                    continue
                if layout and layout.own_rows:
                    shapes[module, key] = torch.Size([layout.own_rows[1], *parameter.shape[1:]])
                elif not is_under_fsdp:
                    shapes[module, key] = parameter._local_tensor.shape
                elif parameter.device_mesh.ndim > 1:  # FSDP gathers along the other dimensions
                    whole = torch.empty(parameter.shape, device="meta")
                    part = own_part(whole, shell(whole, mesh, parameter.placements[-1:]))
                    shapes[module, key] = part.shape
    return shapes


def _features_of(module: nn.Module) -> Literal["whole", "part", "dtensor"]:
    """How the features that a module's parameters may divide look to the code around it."""
    weight = module._parameters.get("weight")
    if layout := layout_of(module):
        is_column, is_local = layout.is_column, not layout.returns_dtensor
        is_whole = layout.whole_features
    elif isinstance(weight, DTensor) and (style := _style_of(module)):
        _, before, after, is_local = style
        dim = getattr(weight.placements[-1], "dim", 0) % 2
        is_column = (dim == 0) != isinstance(module, nn.Embedding)
        is_whole = (after if is_column else before).is_replicate()
    else:
        return "part"
    if is_whole:
        return "whole"
    return "dtensor" if is_column and not is_local else "part"


def can_shard_embedding(module: Any, group: Group) -> bool:
    has_options = module.max_norm is not None or module.sparse or module.scale_grad_by_freq
    return not has_options and group.split(module.num_embeddings)[-1] > 0


def _is_torchs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == _TORCH_HOOKS


def _style_of(module: nn.Module) -> tuple[DeviceMesh, Placement, Placement, bool] | None:
    """The mesh, both layouts and `use_local_output`. Only the style's closures still know them."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    closures = [inspect.getclosurevars(hook).nonlocals for hook in hooks if _is_torchs(hook)]
    if len(closures) == 2:
        before, after = closures[0].get("input_fn"), closures[1].get("output_fn")
        owner = getattr(getattr(before, "func", None), "__qualname__", "").partition(".")[0]
        if before is None or after is None or owner not in ("ColwiseParallel", "RowwiseParallel"):
            return None
        return closures[0]["device_mesh"], before.args[0][0], after.args[0][0], after.args[1]
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or not forward.__module__.startswith("transformers."):
        return None
    closure = inspect.getclosurevars(forward).nonlocals
    style: Any = closure.get("self")
    match type(style).__name__:
        case "ColwiseParallel" | "RowwiseParallel":
            layouts = style.input_layouts, style.output_layouts
        case "PackedColwiseParallel" if style.use_local_output:
            layouts = Replicate(), Shard(-1)
        case "EmbeddingParallel":
            layouts = Replicate(), Replicate()
        case _:
            return None
    return closure["mesh"], *layouts, style.use_local_output


def _options(
    is_column: bool, is_linear: bool, before: Placement, after: Placement
) -> dict[str, Any] | None:
    """The fields of a `Layout` that stand for torch's layouts, or None if none do."""
    if not is_linear:
        if not before.is_replicate():
            return None
        before = before if is_column else Shard(-1)
    features, tokens = (after, before) if is_column else (before, after)
    if features not in (Shard(-1), Replicate()):
        return None
    options: dict[str, Any] = {"whole_features": features.is_replicate()}
    if tokens.is_replicate():
        return options
    if type(tokens) is Shard and tokens.dim != -1:
        return options | {"sequence_dim": tokens.dim}
    if tokens == Partial() and is_linear and not is_column:
        return options | {"returns_partial": True}
    return None
