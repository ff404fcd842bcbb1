"""Shards an existing model in place, by a plan that maps module names to styles."""

import collections
import dataclasses
import fnmatch
import logging
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ..errors import MismatchError
from ..runtime.group import Group, check_group, refuse_invariance
from ..spec.leaves import EXPERTS_VARY
from . import blocks, expert_modules, huggingface, randomness, sequence
from .forward import Layout, embedding, install, layout_of, linear
from .fp8 import Model
from .heads import with_too_few_heads
from .parameters import is_packed, own_part, packed, place, shell
from .rehearsal import rehearse, rehearse_sequence
from .replicas import checksum, compute_locally, declare, mesh_for, replicate
from .styles import can_shard_embedding, group_of, shard_shapes, take_over
from .training import SameInputs

_log = logging.getLogger("distgemm")


class _Style(NamedTuple):
    is_column: bool
    whole_features: bool = False
    is_packed: bool = False


# The names are those of Hugging Face's plans.
_SHARDING = {
    "colwise": _Style(True),
    "unit_colwise": _Style(True),
    "rowwise": _Style(False),
    "unit_rowwise": _Style(False),
    "packed_colwise": _Style(True, is_packed=True),
    "packed_rowwise": _Style(False, is_packed=True),
    "colwise_gather_output": _Style(True, whole_features=True),
    "colwise_rep": _Style(True, whole_features=True),
    "embedding_colwise": _Style(True, whole_features=True),
    "rowwise_split_input": _Style(False, whole_features=True),
    "rowwise_rep": _Style(False, whole_features=True),
    "embedding_rowwise": _Style(False, whole_features=True),
}
_SUMMED = "replicated_with_grad_allreduce"
_STYLES = (*_SHARDING, *blocks.STYLES, expert_modules.STYLE, _SUMMED, "local_params", "replicate")


class _Step(NamedTuple):
    """What becomes of one module. Without a layout, it computes on its shards as it is."""

    module: nn.Module
    placements: dict[str, Placement]
    layout: Layout | None


def parallelize(
    model: Model,
    group: Group | DeviceMesh,
    plan: Mapping[str, str] | None = None,
    *,
    sequence_parallel: bool = False,
) -> Model:
    """Shards the modules that `plan` names, and replicates the rest. All ranks must call.

    A key is a module's name, in which `*` stands for any one part. Without a plan, a Hugging Face
    model's own applies. What is already sharded keeps its parameters, and distgemm takes over its
    GEMMs. With `sequence_parallel`, each rank holds only its tokens between the blocks of a
    Hugging Face model. If this raises, the model is unchanged.
    """
    mesh = group if isinstance(group, DeviceMesh) else None
    group = group_of(group) if isinstance(group, DeviceMesh) else group
    check_group(group)
    if not isinstance(model, nn.Module):
        group.runtime.reject(TypeError(f"model must be an nn.Module, not {type(model).__name__}"))
    mesh = mesh_for(model, group, mesh)
    was_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    try:
        is_stock = plan is None
        if plan is None:
            plan = {} if was_sharded else huggingface.stock_plan(model)
        styles = _match(model, plan, is_stock)
        if is_stock and not was_sharded:
            styles = expert_modules.kept_whole(model, styles)
        steps = _without_conflicts(model, dict(_steps(model, styles, is_stock, group, mesh)))
        groups = _share_heads(model, steps, group)
        _check_outcome(model, steps, was_sharded)
        _, pretrained = huggingface.outermost(model)
        if sequence_parallel:
            rehearse_sequence(pretrained)
        if pretrained is not None and group.size > 1:
            shapes = shard_shapes(model, mesh) | _local_shapes(steps, mesh)
            rehearse(pretrained, shapes, groups, _packing(model, steps), was_sharded)
    except (TypeError, ValueError) as error:
        group.runtime.reject(error)
    _check_ranks_agree(model, (sorted(styles.items()), sequence_parallel), group)

    for name, module in model.named_modules():
        take_over(module, group, name)
    for attention, count in groups.items():
        attention.num_key_value_groups = count  # type: ignore[assignment]
    while steps:
        _apply(steps.pop(next(iter(steps))), group, mesh)
    summed = [model.get_submodule(name) for name, style in styles.items() if style == _SUMMED]
    summed += huggingface.unhook_replicas(model)
    for name, style in styles.items():
        if style in blocks.STYLES:
            blocks.install_style(model, style, Layout(group, mesh, is_column=False, name=name))
    replicate(model, group, mesh)
    for module in summed:
        declare(module)
    blocks.fuse_gated_mlps(model)
    blocks.share_projections(model)
    if pretrained is not None:
        randomness.install(pretrained, group)
    if sequence_parallel:
        sequence.install(pretrained, group)
    huggingface.announce(model, group)
    _guard_tokens(model, group)
    _report(model, group)
    return model


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _match(model: nn.Module, plan: Mapping[str, str], is_stock: bool) -> dict[str, str]:
    """The style of each module or parameter that the plan names, under its first name."""
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise TypeError(f"plan must map patterns of module names to styles, not be {plan!r:.200}")
    targets: list[tuple[str, Any]] = list(model.named_modules(remove_duplicate=False))[1:]
    targets += model.named_parameters(remove_duplicate=False)
    first_names = {id(module): name for name, module in model.named_modules()}
    prefix = huggingface.wrapper_prefix(model)
    chosen: dict[str, str] = {}
    for pattern, style in plan.items():
        matched = [
            first_names.get(id(target), name)
            for name, target in targets
            if _matches(name, pattern) or (prefix and _matches(name, prefix + pattern))
        ]
        if not matched and not is_stock:  # a stock plan covers every form of its model
            raise ValueError(f"{pattern!r} matches no module of {type(model).__name__}")
        if matched and style not in _STYLES:
            raise ValueError(f"{pattern!r} has unknown style {style!r}; use {', '.join(_STYLES)}")
        for name in matched:
            if chosen.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name} both {chosen[name]} and {style}")
    return chosen


def _steps(
    model: nn.Module, styles: dict[str, str], is_stock: bool, group: Group, mesh: DeviceMesh
) -> Iterator[tuple[str, _Step]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, word in styles.items():
        if word == expert_modules.STYLE and not (name in modules and layout_of(modules[name])):
            refuse_invariance(group, EXPERTS_VARY)
            placements = expert_modules.placements(name, modules.get(name))
            layout = Layout(group, mesh, is_column=False, whole_features=True, name=name)
            yield name, _Step(modules[name], placements, layout)
        if (style := _SHARDING.get(word)) is None:
            continue
        if style.is_packed:
            refuse_invariance(group, f"the ranks set the order of the features packed in {name}")
        if name not in modules:
            owner, _, attribute = name.rpartition(".")
            parameter = model.get_parameter(name)
            if not style.whole_features and not isinstance(parameter, DTensor):
                placement = _placement(name, parameter, style, group)
                yield name, _Step(modules[owner], {attribute: placement}, None)
            continue
        for part, module in huggingface.with_adapters(name, modules[name], *style[:2]):
            is_embedding = isinstance(module, nn.Embedding)
            if layout_of(module) or isinstance(module._parameters.get("weight"), DTensor):
                continue
            if problem := _obstacle(module, style, group):
                if style.whole_features and (is_stock or is_embedding):
                    continue  # it gives the same result when left whole
                raise TypeError(f"{word} needs an nn.Linear, but {part} {problem}")
            kept = style._replace(is_column=style.is_column != is_embedding)
            placements = {
                key: _placement(f"{part}.{key}", parameter, kept, group)
                for key, parameter in module._parameters.items()
                if parameter is not None
                and (key == "weight" or (key == "bias" and not is_embedding))
            }
            whole = style.whole_features or (is_embedding and not style.is_column)
            layout = Layout(group, mesh, style.is_column, whole_features=whole, name=part)
            yield part, _Step(module, placements, layout)


def _obstacle(module: nn.Module, style: _Style, group: Group) -> str | None:
    if isinstance(module, nn.Embedding):
        if style.is_packed or not can_shard_embedding(module, group):
            return "is an embedding that cannot be divided in that way"
    elif type(module).forward is not nn.Linear.forward:
        return f"is {type(module).__name__}"
    if "weight" not in module._parameters:
        if style.is_packed or isinstance(module, nn.Embedding):
            return "is pruned or parametrised"
    elif type(module.weight) is not nn.Parameter:
        return "has a weight that is not a plain parameter"
    return "has a forward of its own" if "forward" in vars(module) else None


def _placement(name: str, parameter: torch.Tensor, style: _Style, group: Group) -> Placement:
    if parameter.dim() == 1 and not style.is_column:
        return Replicate()
    dim = max(parameter.dim() - (2 if style.is_column else 1), 0)
    if not style.is_packed:
        return Shard(dim)
    if parameter.shape[dim] % 2:
        raise ValueError(f"{name} cannot pack two weights in {parameter.shape[dim]} features")
    return packed(dim)


def _without_conflicts(model: nn.Module, steps: dict[str, _Step]) -> dict[str, _Step]:
    """A tied weight is sharded only if all its modules divide it in the same way."""
    owners = collections.defaultdict(list)
    for module in model.modules():
        for key, parameter in module._parameters.items():
            owners[id(parameter)].append((module, key))
    while True:
        wanted = {(s.module, key): how for s in steps.values() for key, how in s.placements.items()}
        conflicts = [
            name
            for name, step in steps.items()
            for key, placement in step.placements.items()
            if any(wanted.get(o) != placement for o in owners[id(step.module._parameters[key])])
        ]
        if not conflicts:
            return steps
        optional = [n for n in conflicts if (layout := steps[n].layout) and layout.whole_features]
        if not optional:
            raise ValueError(
                f"{conflicts[0]} shares a weight with a module that the plan divides differently"
            )
        steps = {name: step for name, step in steps.items() if name not in optional}


def _share_heads(model: nn.Module, steps: dict[str, _Step], group: Group) -> dict[nn.Module, int]:
    """Where key heads are fewer than ranks, a rank uses its own from a replicated weight.

    Returns how many query heads then share it, for each attention module.
    """
    layouts = {
        name: step.layout
        for name, step in steps.items()
        if step.layout and not step.layout.whole_features and isinstance(step.module, nn.Linear)
    }
    is_column, groups = {name: layout.is_column for name, layout in layouts.items()}, {}
    for name, attention, heads, size in with_too_few_heads(model, is_column, group.size):
        own_rows = group.rank * heads // group.size * size, size
        steps[name] = steps[name]._replace(
            placements=dict.fromkeys(steps[name].placements, Replicate()),
            layout=dataclasses.replace(layouts[name], own_rows=own_rows),
        )
        groups[attention] = heads * attention.num_key_value_groups // group.size
    return groups


def _check_outcome(model: nn.Module, steps: dict[str, _Step], was_sharded: bool) -> None:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        sharded = (p for p in model.parameters() if isinstance(p, DTensor))
        if not any(parameter.device_mesh.ndim > 1 for parameter in sharded):
            raise ValueError("call parallelize before fully_shard")
    if not steps and not was_sharded:
        raise ValueError(f"the plan shards none of the parameters of {type(model).__name__}")


def _local_shapes(steps: dict[str, _Step], mesh: DeviceMesh) -> dict[Any, torch.Size]:
    """By module and name, for the parameters whose sharding the surrounding code will notice."""
    shapes = {}
    for module, placements, layout in steps.values():
        for key, placement in placements.items() if not (layout and layout.whole_features) else ():
            whole = torch.empty(getattr(module, key).shape, device="meta")
            part = own_part(whole, shell(whole, mesh, [placement]))
            if layout and layout.own_rows:
                part = part.narrow(0, *layout.own_rows)
            shapes[module, key] = part.shape
    return shapes


def _packing(model: nn.Module, steps: dict[str, _Step]) -> set[nn.Module]:
    """The modules that have a packed weight, or are about to."""
    placed = [(step.module, how) for step in steps.values() for how in step.placements.values()]
    for module in model.modules():
        own: Iterator[Any] = module.parameters(recurse=False)
        placed += [(module, p.placements[-1]) for p in own if isinstance(p, DTensor)]
    return {module for module, placement in placed if is_packed(placement)}


def _check_ranks_agree(model: nn.Module, plan: object, group: Group) -> None:
    def compare(number: int, what: str, remedy: str) -> None:
        numbers = group.runtime.from_every_rank("parallelize", number)
        if others := [rank for rank, other in enumerate(numbers) if other != numbers[0]]:
            raise MismatchError(f"{what} differs between rank 0 and rank {others[0]}; {remedy}")

    parameters = {n: p for n, p in model.named_parameters() if not isinstance(p, DTensor)}
    outline = zlib.crc32(repr((plan, list(parameters))).encode())
    compare(outline, "the model or the plan", "every rank must pass the same")
    for name, parameter in parameters.items():
        compare(checksum(parameter), name, "load the same weights, or use the same seed")


def _apply(step: _Step, group: Group, mesh: DeviceMesh) -> None:
    module, placements, layout = step
    if layout is None:
        compute_locally(module, group)
    elif expert_modules.obstacle(module) is None:
        expert_modules.take_over(module, layout)
    else:
        install(module, layout, embedding if isinstance(module, nn.Embedding) else linear)
    for key, placement in placements.items():
        place(module, key, mesh, placement)
    huggingface.prepare_for_adapters(module)


def _guard_tokens(model: nn.Module, group: Group) -> None:
    layouts = [layout for module in model.modules() if (layout := layout_of(module))]
    first = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    if first is None or group.size == 1:
        return
    if layout_of(first) or all(layout.sequence_dim is None for layout in layouts):
        hooks = first._forward_pre_hooks.values()
        if not any(isinstance(hook, SameInputs) for hook in hooks):
            first.register_forward_pre_hook(SameInputs(group))


def _report(model: nn.Module, group: Group) -> None:
    def is_sharded(parameter: torch.Tensor) -> bool:
        placements = parameter.placements if isinstance(parameter, DTensor) else ()
        return not all(placement.is_replicate() for placement in placements)

    total = sum(parameter.numel() for parameter in model.parameters())
    sharded = sum(parameter.numel() for parameter in model.parameters() if is_sharded(parameter))
    if group.rank == 0 and group.size > 1:
        # A warning, because logging shows nothing milder unless the program sets it up.
        _log.warning(
            "distgemm: %.1f%% of the %s parameters of %s are sharded over %d ranks",
            math.floor(1000 * sharded / max(total, 1)) / 10,
            f"{total:,}",
            type(model).__name__,
            group.size,
        )
