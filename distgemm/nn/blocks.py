"""Forward passes for the parts of a transformers model that are more than one Linear."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import functional
from ..runtime.group import refuse_invariance
from ..spec.activations import GATED
from ..spec.epilogue import activate
from ..spec.leaves import EXPERTS_VARY
from .forward import (
    Layout,
    Siblings,
    can_share_input,
    is_hooked,
    keywords_for,
    layout_of,
    marked,
    multiply,
)
from .graph import Kind

_PROJECTIONS = "q_proj", "k_proj", "v_proj"
_OTHER_INPUTS = {"key", "key_value_states", "encoder_hidden_states", "cross_attention_states"}


def share_projections(model: nn.Module) -> None:
    """q, k and v become one GEMM in transformers' self-attention, and so one sum in its backward.

    Other code is left alone, because it might change the input in place between their calls.
    """
    for attention in model.modules():
        layouts = [layout_of(attention._modules.get(name) or attention) for name in _PROJECTIONS]
        forward = type(attention).forward
        if (
            all(layout and layout.is_column and _is_plain(layout) for layout in layouts)
            and forward.__module__.startswith("transformers.models.")
            and "forward" not in vars(attention)
            and _OTHER_INPUTS.isdisjoint(inspect.signature(forward).parameters)
            and len({attention.get_submodule(name).in_features for name in _PROJECTIONS}) == 1
        ):
            attention.forward = MethodType(_attention, attention)


def _is_plain(layout: Layout) -> bool:
    return layout.sequence_dim is None and not (layout.whole_features or layout.returns_dtensor)


def _attention(attention: Any, *arguments: Any, **keywords: Any) -> Any:
    layers: list[Any] = [*map(attention._modules.get, _PROJECTIONS)]
    if torch.compiler.is_compiling() or not all(map(can_share_input, layers)):
        return type(attention).forward(attention, *arguments, **keywords)
    q, k, v = layers[0]._layout, layers[1]._layout, layers[2]._layout
    q.siblings = k.siblings = v.siblings = Siblings(layers)
    try:
        return type(attention).forward(attention, *arguments, **keywords)
    finally:
        q.siblings = k.siblings = v.siblings = None


def fuse_gated_mlps(model: nn.Module) -> None:
    """Gate and up become one GEMM with the activation, in each MLP that computes just that."""
    for mlp in model.modules():
        if set(mlp._modules) != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            continue
        layouts = [layout_of(mlp.get_submodule(name)) for name in ("gate_proj", "up_proj")]
        is_simple = all(layout and layout.is_column and layout.is_simple for layout in layouts)
        if is_simple and "forward" not in vars(mlp) and (activation := _activation_of(mlp)):
            vars(mlp).update(_activation=activation, forward=MethodType(_gated_mlp, mlp))


def _activation_of(mlp: Any) -> str | None:
    """Runs the MLP's own code on numbers, since some also clamp, scale or drop."""
    if is_hooked(mlp.act_fn) or list(mlp.act_fn.parameters()) or mlp._parameters:
        return None
    x = torch.linspace(-300, 300, 6000, device="cpu")[None, None]
    twin = object.__new__(type(mlp))
    layers = {"gate_proj": torch.clone, "up_proj": torch.neg, "down_proj": torch.fliplr}
    vars(twin).update(vars(mlp), training=True, **layers)
    try:
        with torch.random.fork_rng(devices=[]):
            result = twin.forward(x)
    except Exception:  # it needs more than this, so it is another kind of MLP
        return None
    matches = (name for name in GATED if torch.equal(result, activate(name, x) * -x))
    return next(matches, None) if isinstance(result, torch.Tensor) else None


def _gated_mlp(mlp: Any, *arguments: Any, **keywords: Any) -> Any:
    gate, up, down, activation = map(
        mlp._modules.get, ("gate_proj", "up_proj", "down_proj", "act_fn")
    )
    is_plain = can_share_input(gate) and can_share_input(up) and not is_hooked(activation)
    if not is_plain or keywords or len(arguments) != 1:
        return type(mlp).forward(mlp, *arguments, **keywords)
    keywords = keywords_for(down, gate, arguments[0])
    return down(multiply([gate, up], arguments[0], None, activation=mlp._activation, **keywords))


def install_style(model: nn.Module, style: str, layout: Layout) -> None:
    module = model.get_submodule(layout.name)
    if STYLES[style] is _latent_projection:
        attention = model.get_submodule(layout.name.rpartition(".")[0])
        vars(module)["_key_features"] = attention.qk_rope_head_dim
    # Not as `_layout`, which would say that the module is a column or row layer.
    vars(module).update(_ranks=layout, forward=MethodType(STYLES[style], module))


def _shared(x: Any, layout: Layout) -> Any:
    """For a tensor that every rank holds, and goes on to apply to its own shard."""
    if not (isinstance(x, torch.Tensor) and x.requires_grad):
        return x
    return marked(functional.sum_gradient(x, layout.group), layout, Kind.PART, Kind.WHOLE, x)


def _experts(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Each rank runs its slice of every expert, and the results are summed."""
    layout = module._ranks
    refuse_invariance(layout.group, EXPERTS_VARY)
    keywords = {key: _shared(value, layout) for key, value in keywords.items()}
    part = type(module).forward(module, *(_shared(x, layout) for x in arguments), **keywords)
    return marked(functional.all_reduce(part, layout.group), layout, Kind.WHOLE, Kind.PART, part)


def _latent_projection(module: Any, x: torch.Tensor) -> Any:
    """In latent attention, the last features of this projection are a key that all heads share."""
    result = type(module).forward(module, x)
    if not result.requires_grad:
        return result
    latent, key = result.tensor_split([result.shape[-1] - module._key_features], -1)
    joined = torch.cat([latent, _shared(key, module._ranks)], -1)
    # The latent features go on as a whole, and the key as a part, and both gradients are right.
    return marked(joined, module._ranks, Kind.PART, Kind.WHOLE, result)


STYLES: dict[str, Any] = {"moe_tp_experts": _experts, "mla_kv_a_proj": _latent_projection}
