"""Reads a Hugging Face model's GEMMs from its layers, which transformers builds without weights."""

import collections
import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ... import files
from .layers import Gemm, Model

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
_CHOSEN = ("num_experts_per_tok", "top_k")  # of the configuration, or of the router
_KINDS = {"attention": "att(n|ention)", "MLP": "mlp|ff|feed_?forward"}
_REMEDY = "list its GEMMs with --shapes"


def read_model(name: str) -> Model:
    """`name` is a `config.json`, its folder, or a model on the hub."""
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    with files.blaming("the model", path):
        try:
            if not path.exists() and path.suffix != ".json":
                path = Path(huggingface_hub.hf_hub_download(name, "config.json"))
        except Exception as error:
            raise ValueError(f"there is no such file, and the hub answers: {error}") from None
        document = files.read_object(path)
        config, built = _build(document)
        _check_keys(document, config)
        return _describe(config, built)


def _build(document: dict[str, Any]) -> tuple[Any, nn.Module]:
    """The language model alone, if the model also sees or hears. No code of the model's is run."""
    candidates = [document, *map(document.get, ("text_config", "llm_config"))]
    kinds = {str(each.get("model_type")): each for each in candidates if isinstance(each, dict)}
    kind = next(filter(transformers.CONFIG_MAPPING.__contains__, kinds), None)
    if kind is None and "model_type" not in document:
        raise ValueError(f'it lacks the "model_type" of a Hugging Face config.json; {_REMEDY}')
    if kind is None:
        raise ValueError(
            f'its "model_type" is {json.dumps(document["model_type"])}, which transformers '
            f"{transformers.__version__} cannot build; {_REMEDY}"
        )
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[kind])
    counts = {field.name for field in fields if "float" not in str(field.type)}
    for key, value in kinds[kind].items():
        if key in counts and isinstance(value, float) and value.is_integer():
            kinds[kind][key] = int(value)  # as some editors and exporters write 8192.0
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
            # transformers reads only UTF-8, and only from a file.
            Path(folder, "config.json").write_bytes(files.json_bytes(kinds[kind]))
            whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config = whole.get_text_config()
            alone = type(config) in transformers.MODEL_MAPPING
            built = transformers.AutoModel.from_config(  # type: ignore[no-untyped-call]
                config if alone else whole, attn_implementation="eager", trust_remote_code=False
            )
            return config, built if alone else built.get_decoder()
    except Exception as error:  # each model's own code raises what it likes
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise ValueError(f"transformers cannot build it: {cause}") from None


def _check_keys(document: dict[str, Any], config: Any) -> None:
    """transformers ignores a key that it does not know, and takes its default size in silence."""
    if document.get("model_type") != config.model_type:
        return  # a nested configuration lists only what differs from the defaults
    known = {field.name for field in dataclasses.fields(config)}
    for key in document.keys() - known:
        if (meant := re.sub(r"\W+", "_", key.strip().lower())) in known:
            raise ValueError(f'"{key}" is not a known key; did you mean "{meant}"?')
    hidden = config.attribute_map.get("hidden_size", "hidden_size")
    if hidden in known and not {hidden, "hidden_size", "n_embed"} & document.keys():
        raise ValueError(f'it lacks "{hidden}", so it is not a config.json of {config.model_type}')


def _describe(config: Any, built: nn.Module) -> Model:
    configs = list(config.per_layer_config) if config.is_heterogeneous else [config]
    hidden, heads = (getattr(configs[0], key, 0) for key in ("hidden_size", "num_attention_heads"))
    blocks = list(_blocks(built)) if hidden and heads and isinstance(heads, int) else []
    sublayers = [each for block in blocks for each in _sublayers(block, hidden)]
    if not sublayers:
        raise ValueError(f"it is not a stack of transformer blocks; {_REMEDY}")
    head_counts = [getattr(each, key, None) for each in configs for key in _HEAD_COUNTS]
    routers = (configs[0], *built.modules())
    chosen = [getattr(each, key, None) for each in routers for key in _CHOSEN]
    calls: collections.Counter[tuple[str, int, int, bool]] = collections.Counter()
    for part, n, k, experts in sublayers:
        gating = "gate and up" if n == 2 * k else "up"
        first, last = (gating, "down") if part in ("MLP", "expert") else ("input", "output")
        if part == "attention":
            first = "QKV"
            if head_counts[1] is None:  # Falcon, for one, tells it only by this layer's width
                head_counts.append((n - k) * heads // (2 * k))
        times = next(filter(None, chosen), 1) if experts else 1
        calls.update({(f"{part} {first}", n, hidden, True): times})
        calls.update({(f"{part} {last}", hidden, k, False): times})
    split = sum((n + k) * hidden * (experts or 1) for _, n, k, experts in sublayers)
    whole = sum(parameter.numel() for parameter in built.parameters()) - split
    if not getattr(config, "tie_word_embeddings", True):
        whole += getattr(config, "vocab_size", 0) * hidden  # the head, which was not built
    gemms = [Gemm(*gemm, count) for gemm, count in calls.items()]
    groups = math.gcd(*filter(None, head_counts))
    return Model(config.model_type, len(blocks), groups, split, whole, gemms)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Most have transformers' own base class. The others stand in a list, and have sublayers."""
    for child in module.children():
        nested = any(len(_linears(each)) > 1 for each in child.children())
        listed = isinstance(module, nn.ModuleList) and nested
        is_block = listed or isinstance(child, GradientCheckpointingLayer)
        yield from [child] if is_block else _blocks(child)


def _linears(module: nn.Module) -> list[tuple[int, int]]:
    """The N and K of each. GPT-2's `Conv1D` is a linear layer that is stored transposed."""
    return [
        (each.nf, each.nx) if isinstance(each, Conv1D) else (each.out_features, each.in_features)
        for each in module.modules()
        if isinstance(each, nn.Linear | Conv1D)
    ]


def _experts(module: nn.Module) -> list[torch.Size]:
    """The shapes of its own weights that hold a matrix for each expert."""
    shapes = (parameter.shape for parameter in module.parameters(recurse=False))
    return [shape for shape in shapes if len(shape) == 3 and 1 not in shape]


def _sublayers(block: nn.Module, hidden: int) -> Iterator[tuple[str, int, int, int]]:
    """For each: its name, its first GEMM's N, its last GEMM's K, and its number of experts."""
    loose, experts = [], 0
    for name, child in block.named_children():
        linears = _linears(child)
        if stacks := _experts(child):
            # Families differ in which way round they store these, but one side is `hidden`.
            widths = sorted(rows * columns // hidden for _, rows, columns in stacks)
            experts = stacks[0][0]
            if any(hidden not in shape[1:] for shape in stacks) or len(widths) < 2:
                raise _unreadable(child, [tuple(shape) for shape in stacks])
            yield "expert", sum(widths[1:]), widths[0], experts
        elif isinstance(child, nn.ModuleList) and name == "experts":
            experts = len(child)
            yield "expert", *_pair(child[0], _linears(child[0]), hidden), experts
        elif any(isinstance(each, nn.ModuleList) or _experts(each) for each in child.modules()):
            yield from _sublayers(child, hidden)
        elif len(linears) > 1:
            words = f"{name} {type(child).__name__}".lower()
            kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, words))
            yield next(kinds, name), *_pair(child, linears, hidden), 0
        else:
            loose += linears
    # Routers score the experts, and stay whole on every rank.
    if loose := [(n, k) for n, k in loose if not (experts and n in (1, experts))]:
        yield "MLP", *_pair(block, loose, hidden), 0


def _pair(module: nn.Module, linears: list[tuple[int, int]], hidden: int) -> tuple[int, int]:
    """Layers that read the hidden state are one GEMM, and one other layer must write it."""
    # Where several could be the last they are all square, so it makes no difference which is.
    *firsts, (n, k) = sorted(linears, key=lambda shape: (shape[1] != hidden, shape[0] == hidden))
    if n != hidden or {depth for _, depth in firsts} != {hidden}:
        raise _unreadable(module, linears)
    return sum(width for width, _ in firsts), k


def _unreadable(module: nn.Module, shapes: object) -> ValueError:
    return ValueError(
        f"the weights of its {type(module).__name__}, {shapes}, are not one step up from the "
        f"hidden size and one step back (latent attention, for one, is not); {_REMEDY}"
    )
