"""Finds a transformer block's four GEMMs in a Hugging Face `config.json`."""

import json
from pathlib import Path
from typing import Any

from ... import files
from .layers import GATHERS, LARGEST_SIZE, REDUCTIONS, Layer

# What each family of models calls a size.
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv")
_HEAD_SIZE = ("head_dim", "d_kv")
_INTERMEDIATE = (
    "moe_intermediate_size",
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "ffn_hidden_size",
    "decoder_ffn_dim",
    "d_ff",
    "hidden_dim",
)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_ACTIVATION = ("hidden_act", "hidden_activation", "activation_function", "feed_forward_proj")

# These leave the intermediate size out when it is four times the hidden size.
_FOURFOLD = ("gpt2", "gptj", "gpt_bigcode", "codegen", "bloom", "falcon", "mpt")


def read_layers(path: Path) -> list[Layer]:
    """`path` is the file or its folder. The layers' M is 1."""
    path = path / "config.json" if path.is_dir() else path
    with files.blaming("the model", path):
        if not path.exists():
            raise ValueError("there is no such file; give a config.json that you have downloaded")
        config = files.read_object(path)
        for key in ("text_config", "llm_config"):  # of a model that also sees or hears
            if isinstance(config.get(key), dict):
                return _layers_of(config[key])
        return _layers_of(config)


def _size(config: dict[str, Any], keys: tuple[str, ...], default: int | None = None) -> int:
    for key in keys:
        if (value := config.get(key)) is None:
            continue
        if type(value) not in (int, float) or not 1 <= value <= LARGEST_SIZE or value % 1:
            raise ValueError(f'"{key}" must be a positive whole number, not {json.dumps(value)}')
        return int(value)
    if default is None:
        raise ValueError(f"it has none of the keys {', '.join(keys)}")
    return default


def _is_gated(config: dict[str, Any]) -> bool:
    """No key says so. A few families gate with GELU, the rest with SiLU or a name that tells."""
    activation = next((config[key] for key in _ACTIVATION if config.get(key)), None)
    if str(config.get("model_type")).startswith(("gemma", "modernbert")):
        return True
    if activation is None and "rms_norm_eps" in config:
        return True  # Llama's descendants default to SiLU
    return any(word in str(activation).lower() for word in ("silu", "swish", "glu", "gated"))


def _key_heads(config: dict[str, Any], heads: int) -> int:
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        return 1
    return _size(config, _KEY_HEADS, heads)


def _layers_of(config: dict[str, Any]) -> list[Layer]:
    if config.get("kv_lora_rank"):
        raise ValueError("latent attention has other projections; list them with --shapes")
    hidden, heads = _size(config, _HIDDEN), _size(config, _HEADS)
    head = _size(config, _HEAD_SIZE, None if hidden % heads else hidden // heads)
    fourfold = config.get("model_type") in _FOURFOLD
    inner = _size(config, _INTERMEDIATE, 4 * hidden if fourfold else None)
    part = "expert" if any(config.get(key) for key in _EXPERTS) else "MLP"
    first, panels = ("gate and up", 2) if _is_gated(config) else ("up", 1)
    projected = (heads + 2 * _key_heads(config, heads)) * head
    return [
        Layer("attention QKV", 1, projected, hidden, GATHERS),
        Layer("attention output", 1, hidden, heads * head, REDUCTIONS),
        Layer(f"{part} {first}", 1, panels * inner, hidden, GATHERS),
        Layer(f"{part} down", 1, hidden, inner, REDUCTIONS),
    ]
