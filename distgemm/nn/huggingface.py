"""What `parallelize` knows about transformers and PEFT. Neither is imported unless it is in use."""

import copy
import sys
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from .. import functional
from ..runtime.group import Group
from ..spec.dtypes import is_fp8
from . import expert_modules
from .forward import layout_of
from .graph import Kind, mark
from .parameters import OnGroup, gather_state, local
from .randomness import shared_randomness
from .rehearsal import meta_copy
from .trainer import prepare_trainer


def _pretrained(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The transformers models in `model`, outermost first."""
    if (library := sys.modules.get("transformers.modeling_utils")) is not None:
        kind = library.PreTrainedModel
        yield from ((name, part) for name, part in model.named_modules() if isinstance(part, kind))


def outermost(model: nn.Module) -> tuple[str, Any]:
    """The name of the transformers model in `model`, and that model or None."""
    return next(_pretrained(model), ("", None))


def wrapper_prefix(model: nn.Module) -> str:
    """What PEFT has put before the names of the model that it wraps."""
    return "base_model.model." if hasattr(type(model), "get_base_model") else ""


def stock_plan(model: nn.Module) -> dict[str, str]:
    name, pretrained = outermost(model)
    has_plan = any(part.config.base_model_tp_plan for _, part in _pretrained(model))
    # Experts are most of a model, and need no plan.
    if not (has_plan or (pretrained is not None and expert_modules.kept_whole(model, {}))):
        raise ValueError(f"{type(model).__name__} has no base_model_tp_plan, so pass a plan")
    return {f"{name}.{key}".lstrip("."): style for key, style in pretrained.tp_plan.items()}


def with_adapters(
    name: str, module: Any, is_column: bool, whole_features: bool
) -> Iterator[tuple[str, nn.Module]]:
    """The modules that take a style: those of a LoRA layer that see the divided features."""
    if "base_layer" not in module._modules:
        yield name, module
    elif whole_features:  # an adapter can stay whole beside it
        if isinstance(module.base_layer, nn.Linear) and not getattr(module, "lora_variant", None):
            yield f"{name}.base_layer", module.base_layer
    elif type(module).__module__ != "peft.tuners.lora.layer" or module.lora_variant:
        raise TypeError(f"{name} has an adapter other than plain LoRA, which cannot be sharded")
    else:
        yield f"{name}.base_layer", module.base_layer
        side = "lora_B" if is_column else "lora_A"
        yield from ((f"{name}.{side}.{key}", part) for key, part in getattr(module, side).items())


def prepare_for_adapters(module: nn.Module) -> None:
    """Tells PEFT how to shard an adapter that it adds later. It knows no other division."""
    layout, weight = layout_of(module), module._parameters.get("weight")
    if not (layout and isinstance(module, nn.Linear) and isinstance(weight, DTensor)):
        return
    if layout.whole_features and layout.sequence_dim is None:
        style = "colwise_gather_output"  # for which it leaves the adapter whole
    elif layout.is_simple and type(weight.placements[-1]) is Shard:
        style = "colwise" if layout.is_column else "rowwise"
    else:
        style = "distgemm's own: add the adapter before parallelize"
    vars(module).update(_hf_tp_plan=style, _hf_device_mesh=layout.mesh)


def unhook_replicas(model: nn.Module) -> list[nn.Module]:
    """Removes transformers' sums of gradients, and returns the modules that had them.

    They sum the accumulated gradient, and so count each earlier backward pass again.
    """
    found = []
    for module in model.modules():
        if any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
            continue
        for hooks in module._forward_pre_hooks, module._backward_hooks:
            for key, hook in list(hooks.items()):
                if getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
                    del hooks[key]
                    found.append(module)
                    for parameter in module.parameters(recurse=False):
                        (parameter._post_accumulate_grad_hooks or {}).clear()
    return found


def announce(model: nn.Module, group: Group) -> None:
    """Sets what `from_pretrained` sets when it shards, which Trainer and `save_pretrained` read."""
    _, pretrained = outermost(model)
    if pretrained is None:
        return
    from transformers.distributed.configuration_utils import DistributedConfig

    for _, part in _pretrained(model):
        part.resize_token_embeddings = MethodType(_refuse_resizing, part)
    if group.size > 1 and pretrained.can_generate() and "generate" not in vars(pretrained):
        pretrained.generate = _Generate(pretrained, group)
    if group.size > 1:
        prepare_trainer()
        hooks = pretrained.base_model._forward_hooks.values()
        if not any(isinstance(hook, _EveryHead) for hook in hooks):
            pretrained.base_model.register_forward_hook(_EveryHead(group))
    if pretrained._device_mesh is None and pretrained._tp_size is None:
        shared, own = pretrained.config, copy.copy(pretrained.config)  # another model may have it
        for module in pretrained.modules():
            if vars(module).get("config") is shared:
                module.config = own
        own.distributed_config = DistributedConfig(tp_size=group.size)
        pretrained._tp_size = group.size
        pretrained._is_distributed_loading_by_transformers = group.size > 1
        saving = _Saving(group)
        pretrained.gather_sharded_state_dict_for_save = saving.gather
        pretrained.barrier_after_gathered_checkpoint_save = saving.wait


def _refuse_resizing(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> Any:
    """`resize_token_embeddings`, which scripts often call with the size that the model has."""
    embedding = model.get_input_embeddings()
    rows, step = embedding.weight.shape[0], pad_to_multiple_of or 1
    wanted = rows if new_num_tokens is None else new_num_tokens
    if wanted + -wanted % step != rows:
        raise TypeError(
            "the vocabulary of a sharded model cannot be resized; call resize_token_embeddings "
            "on the unsharded model, before dg.nn.parallelize"
        )
    return embedding


class _EveryHead(OnGroup):
    """A forward hook that joins the attention weights which `output_attentions` has recorded."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __call__(self, base: Any, _arguments: object, output: Any) -> None:
        if recorded := getattr(output, "attentions", None):
            heads = base.config.get_text_config().num_attention_heads
            output["attentions"] = tuple(self._joined(weights, heads) for weights in recorded)

    def _joined(self, weights: torch.Tensor | None, heads: int) -> Any:
        if weights is None or weights.shape[1] * self.group.size != heads:
            return weights  # of an attention that the plan left whole
        joined = functional.all_gather(weights, self.group, 1, sizes=self.group.split(heads))
        return mark(joined, Kind.WHOLE, Kind.PART, weights)


class _Saving(OnGroup):
    """Two steps of `save_pretrained`. One rank alone may call it with a whole `state_dict`."""

    def __init__(self, group: Group) -> None:
        self.group, self.is_collective = group, False

    def gather(
        self, _model: object, state: dict[str, Any], *_: object, save_on_this_rank: bool = True
    ) -> dict[str, Any]:
        if any(is_fp8(getattr(value, "dtype", None)) for value in state.values()):
            raise ValueError(
                "from_pretrained would not find the scales of these FP8 weights; write "
                "dg.nn.full_state_dict(model) with safetensors, for dg.nn.load_safetensors"
            )
        self.is_collective = any(isinstance(value, DTensor) for value in state.values())
        return gather_state(state, keep=save_on_this_rank) if self.is_collective else state

    def wait(self, _config: object) -> None:
        if self.is_collective:
            torch.distributed.barrier(self.group.mesh.get_group())


class _Generate(OnGroup):
    """`generate`, in which every rank draws rank 0's random numbers and so the same tokens."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.model, self.group = model, group

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with shared_randomness(self.group):
            return type(self.model).generate(self.model, *arguments, **keywords)  # type: ignore[attr-defined]


def converted(
    model: nn.Module, stored: Mapping[str, Any], targets: Mapping[str, torch.Tensor]
) -> dict[str, Any] | None:
    """This rank's part of a checkpoint whose keys `from_pretrained` would rename or merge.

    The meta tensors of `targets` stand in for the model's own.
    """
    name, pretrained = outermost(model)
    if pretrained is None or name:
        return None
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    twin: Any = meta_copy(model, {}, {}, keeps_shards=True)
    for key, target in targets.items():
        owner, _, name = key.rpartition(".")
        twin.get_submodule(owner)._modules.pop(name, None)
        twin.get_submodule(owner)._parameters[name] = target
    mapping: Any = get_model_conversion_mapping(twin)
    config = LoadStateDictConfig(weight_mapping=mapping, dtype=pretrained.dtype)
    report, _ = convert_and_load_state_dict_in_model(twin, dict(stored), config)
    pretrained._adjust_missing_and_unexpected_keys(report)
    # Nothing is loaded into an empty shard, such as that of a rank without experts.
    state = {
        key: value
        for key, value in twin.state_dict().items()
        if not value.is_meta or not local(value).numel()
    }
    extra = {key: stored.get(key, torch.empty(0)) for key in report.unexpected_keys}
    misfits = {key: torch.empty(shape, device="meta") for key, shape, _ in report.mismatched_keys}
    return state | extra | misfits
