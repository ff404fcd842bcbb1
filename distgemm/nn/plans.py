"""Shards an existing model in place, by a plan that maps module names to styles."""

import collections
import fnmatch
import math
import warnings
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..autograd.turns import from_every_rank, reject
from ..errors import MismatchError
from ..ops.distributed import check_group
from ..runtime.group import Group
from .gradients import sum_gradients
from .linear import ColumnParallelLinear, ParallelLinear, RowParallelLinear

Model = TypeVar("Model", bound=nn.Module)

# The names are those of Hugging Face's plans.
_LAYERS: dict[str, tuple[type[ParallelLinear], dict[str, Any]]] = {
    "colwise": (ColumnParallelLinear, {}),
    "rowwise": (RowParallelLinear, {}),
    "colwise_gather_output": (ColumnParallelLinear, {"gather_output": True}),
    "rowwise_split_input": (RowParallelLinear, {"split_input": True}),
}
_SUMMED = "replicated_with_grad_allreduce"
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def parallelize(model: Model, group: Group, plan: Mapping[str, str] | None = None) -> Model:
    """Replaces the Linears that `plan` names by parallel layers. All ranks must call.

    A key is a module's name, in which `*` stands for any one part. Without a plan, a Hugging Face
    model's own `base_model_tp_plan` applies. If this raises, the model is unchanged.
    """
    check_group(group)
    try:
        styles = _match(model, _own_plan(model) if plan is None else plan)
        styles = _without_tied(model, styles)
        _check_heads(model, styles, group.size)
    except (TypeError, ValueError) as error:
        reject(group, error)
    _check_ranks_agree(model, styles, group)

    # A module under two names must remain one. The keys are weak so that whole weights are freed.
    layers: weakref.WeakKeyDictionary[nn.Module, ParallelLinear] = weakref.WeakKeyDictionary()
    for name, style in styles.items():
        module = model.get_submodule(name)
        if style == _SUMMED:
            sum_gradients(module, group)
        elif isinstance(module, nn.Linear):
            if module not in layers:
                kind, options = _LAYERS[style]
                layers[module] = kind.from_linear(module, group=group, **options)
            model.set_submodule(name, layers[module])
    return model


def _own_plan(model: nn.Module) -> dict[str, str]:
    plan = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
    if not plan:
        raise ValueError(f"{type(model).__name__} has no base_model_tp_plan, so pass a plan")
    base = getattr(model, "base_model", model)
    prefix = next(f"{name}." for name, module in model.named_modules() if module is base)
    return {
        (prefix + pattern).removeprefix("."): style
        for pattern, style in plan.items()
        if style != "embedding_rowwise"  # an embedding gives the same result when left whole
    }


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _match(model: nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    """The style of each module that the plan names, under every name that the module has."""
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise TypeError(f"plan must map patterns of module names to styles, not be {plan!r:.200}")
    modules = list(model.named_modules(remove_duplicate=False))[1:]
    chosen: dict[nn.Module, str] = {}
    for pattern, style in plan.items():
        if style not in (known := (*_LAYERS, _SUMMED)):
            raise ValueError(f"{pattern!r} has unknown style {style!r}; use {', '.join(known)}")
        matched = [(name, module) for name, module in modules if _matches(name, pattern)]
        if not matched:
            raise ValueError(f"{pattern!r} matches no module of {type(model).__name__}")
        for name, module in matched:
            if chosen.setdefault(module, style) != style:
                raise ValueError(f"the plan makes {name} both {chosen[module]} and {style}")
            if style != _SUMMED and type(module).forward is not nn.Linear.forward:
                raise TypeError(
                    f"{style} needs an nn.Linear, but {name} is {type(module).__name__}"
                )
    return {name: chosen[module] for name, module in modules if module in chosen}


def _without_tied(model: nn.Module, styles: dict[str, str]) -> dict[str, str]:
    owners = collections.Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    kept = {}
    for name, style in styles.items():
        parameters = model.get_submodule(name).parameters()
        if style == _SUMMED or all(owners[id(parameter)] == 1 for parameter in parameters):
            kept[name] = style
        elif style in ("colwise", "rowwise"):  # the other styles look the same from outside
            warnings.warn(f"{name} has a tied weight, so it stays whole", stacklevel=3)
    return kept


def _head_size(attention: nn.Module, output: nn.Linear | None) -> int | None:
    """Known from the attributes that attention modules customarily have."""
    for name in _HEAD_SIZES + _HEAD_COUNTS:
        if isinstance(value := getattr(attention, name, None), int) and value > 0:
            if name in _HEAD_SIZES:
                return value
            return output.in_features // value if output else None
    return None


def _check_heads(model: nn.Module, styles: dict[str, str], ranks: int) -> None:
    def linears(wanted: str) -> dict[str, Any]:
        return {n: model.get_submodule(n) for n, style in styles.items() if style == wanted}

    outputs = {name.rpartition(".")[0]: linear for name, linear in linears("rowwise").items()}
    heads = {}
    for name, linear in linears("colwise").items():
        parent = name.rpartition(".")[0]
        size = _head_size(model.get_submodule(parent), outputs.get(parent))
        if size and linear.out_features % size == 0:
            heads[name] = linear.out_features // size
    if cut := [name for name, count in heads.items() if count % ranks]:
        common, name = math.gcd(*heads.values()), min(cut, key=heads.__getitem__)
        working = ", ".join(str(count) for count in range(1, common + 1) if common % count == 0)
        raise ValueError(
            f"{ranks} ranks would cut an attention head of {name}, which has {heads[name]}; "
            f"the rank counts that work are {working}"
        )


def _checksum(tensor: torch.Tensor) -> int:
    """Of the wrapping sums of the rows and columns, so that little has to leave the device."""
    checksum = zlib.crc32(repr((tensor.shape, tensor.dtype)).encode())
    if tensor.is_meta or tensor.numel() == 0:
        return checksum
    bits = tensor.detach().flatten().contiguous()
    bits = bits.view(_BITS[min(4, tensor.element_size())]).view(math.prod(tensor.shape[:1]), -1)
    for dim in (0, 1):
        checksum = zlib.crc32(bits.sum(dim, dtype=bits.dtype).cpu().numpy().tobytes(), checksum)
    return checksum


def _check_ranks_agree(model: nn.Module, styles: dict[str, str], group: Group) -> None:
    def compare(checksum: int, what: str, remedy: str) -> None:
        checksums = from_every_rank(group, "parallelize", "setting up", checksum)
        if others := [rank for rank, other in enumerate(checksums) if other != checksums[0]]:
            raise MismatchError(f"{what} differs between rank 0 and rank {others[0]}; {remedy}")

    parameters = dict(model.named_parameters())
    outline = zlib.crc32(repr((styles, list(parameters))).encode())
    compare(outline, "the model or the plan", "every rank must pass the same")
    for name, parameter in parameters.items():
        compare(_checksum(parameter), name, "load the same weights, or use the same seed")
