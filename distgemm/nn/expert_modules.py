"""The expert modules of transformers. Each rank keeps whole experts, under their usual names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Placement, Shard

from .. import functional
from ..ops.expert_mlps import Experts
from ..spec.activations import GATED
from ..spec.encoding import SCALE_BLOCK
from ..spec.epilogue import activate
from .experts import own_matrices
from .forward import Layout, install, is_hooked, marked
from .graph import Kind
from .lazy import whole
from .parameters import local

STYLE, _SLICED = "experts", "moe_tp_experts"

# What transformers' `use_experts_implementation` says about a module.
_FLAGS = "has_gate", "has_bias", "is_transposed"


def _matrices(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def obstacle(module: Any) -> str | None:
    """Why it cannot be sharded by experts, as the end of a sentence."""
    if not all(flag in vars(module) for flag in _FLAGS):
        return f"is {type(module).__name__}"
    if "forward" in vars(module):
        return "has a forward of its own"
    names = {*_matrices(module), *(f"{name}_bias" for name in _matrices(module) if module.has_bias)}
    parameters = dict(module.named_parameters())
    if parameters.keys() != names or getattr(module, "has_post_expert_norm", False):
        return "has more than the usual weights and biases"
    is_plain = (type(p) is nn.Parameter and p.itemsize > 1 for p in parameters.values())
    return None if all(is_plain) else "has a weight that is not a plain parameter"


def kept_whole(model: nn.Module, stock: Mapping[str, str]) -> dict[str, str]:
    """The styles of a model's own plan, with this one for each expert module that can take it.

    Some releases' plans slice the experts. That gives way where the module sums its own result.
    """
    styles = dict(stock)
    for name, module in model.named_modules():
        if obstacle(module) or name.endswith(".base_layer"):  # an adapter adds to all experts
            continue
        weights = {f"{name}.{key}" for key in module._parameters} & stock.keys()
        if stock.get(name) == _SLICED or not (weights or name in stock):
            styles = {key: style for key, style in styles.items() if key not in weights}
            styles[name] = STYLE
    return styles


def placements(name: str, module: nn.Module | None) -> dict[str, Placement]:
    if module is None or (problem := obstacle(module)):
        why = "is a parameter" if module is None else problem
        raise TypeError(f"{STYLE} needs an expert module of transformers, but {name} {why}")
    return {key: Shard(0) for key, _ in module.named_parameters()}


def _activation_of(module: Any) -> str | None:
    """Runs the module's own gate on numbers, since some also clamp, shift or interleave."""
    if not module.has_gate or any(map(is_hooked, module.children())):
        return None
    x = torch.linspace(-300, 300, 6000, device="cpu")[None]
    try:
        result = module._apply_gate(torch.cat([x, -x], 1))
    except Exception:  # it needs its real width, so it is another kind of gate
        return None
    return next((name for name in GATED if torch.equal(result, activate(name, x) * -x)), None)


def take_over(module: Any, layout: Layout) -> None:
    vars(module).update(_activation=_activation_of(module), _matrices=_matrices(module))
    vars(module)["_experts"] = len(module.down_proj)
    install(module, layout, _forward)


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Every rank has all tokens and their routing, so only the results travel."""
    x, indices, weights = map(whole, _in_order(*arguments, **keywords))
    layout, total = module._layout, module._experts
    group = layout.group
    (inward, down), encoding = own_matrices(module)
    activation = module._activation
    if encoding and activation:
        scale, last = encoding["scales"]
        if encoding["input_scaling"] == "1x128" and down.shape[-1] % SCALE_BLOCK:
            activation = None  # one block holds features of both gate and up, so they stay joined
        else:
            halves = scale.tensor_split(2, -1) if scale.shape[-1] > 1 else (scale, scale)
            encoding["scales"] = [*halves, last]
    experts = Experts(
        [inward],
        down,
        activation or (module._apply_gate if module.has_gate else module.act_fn),
        total,
        sum(group.split(total)[: group.rank]),
        **encoding,
    )
    if module.has_bias:
        first, last = (local(module._parameters[f"{name}_bias"]) for name in module._matrices)
        experts = experts._replace(inward_biases=[first], down_bias=last)
    rows = (tensor.flatten(0, -2) for tensor in (x, indices, weights))
    result = functional.replicated_experts(*rows, experts, group).view(x.shape)  # type: ignore[call-arg]
    return marked(result, layout, Kind.WHOLE, Kind.WHOLE, x, weights)


def _in_order(
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor | None = None,
    top_k_weights: torch.Tensor | None = None,
    router_indices: torch.Tensor | None = None,
    routing_weights: torch.Tensor | None = None,
) -> tuple[Any, Any, Any]:
    """Models have two names for each part of the routing."""
    indices = router_indices if top_k_index is None else top_k_index
    return hidden_states, indices, routing_weights if top_k_weights is None else top_k_weights
