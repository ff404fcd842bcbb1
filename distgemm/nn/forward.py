"""The forward passes of sharded linear layers and embeddings, whatever their module's class."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import functional
from ..autograd.dispatch import apply
from ..runtime.group import Group, refuse_invariance
from ..spec.quantized import Quantized
from ..spec.spec import Spec, describe
from .fp8 import block_results, quantized_operands
from .fp8_training import gemms_of
from .fp8_weight import Fp8Weight
from .graph import Kind, mark
from .lazy import Gathered, ToPart, whole
from .parameters import Loader, OnGroup, local
from .replicas import check_plain_parameters, note_running_models

Sizes = Sequence[int] | None

GROUPS: weakref.WeakValueDictionary[DeviceMesh, Group] = weakref.WeakValueDictionary()

_SHARED_HEADS = (
    "ranks that share a key head each add a part of its gradient; train on no more ranks than the "
    "model has key heads"
)

_is_grad_enabled, _is_compiling = torch.is_grad_enabled, torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled


@dataclasses.dataclass(eq=False)
class Layout(OnGroup):
    """How a module's weight, input and result are divided. It is the module's `_layout`.

    A column layer divides the output features, and a row layer the input features. With
    `whole_features` those are whole outside the layer. With `sequence_dim`, a column layer's input
    and a row layer's result are this rank's tokens.
    """

    group: Group
    mesh: DeviceMesh
    is_column: bool
    sequence_dim: int | None = None
    whole_features: bool = False
    returns_dtensor: bool = False
    returns_partial: bool = False  # a row layer that leaves the sum to its caller
    own_rows: tuple[int, int] | None = None  # of a replicated weight, such as one key head's
    name: str = ""
    is_checked: bool = False
    fp8_scaling: str | None = None  # if it trains in FP8

    def __post_init__(self) -> None:
        special = self.whole_features, self.returns_dtensor, self.returns_partial, self.own_rows
        self.is_simple = self.sequence_dim is None and not any(special)
        self.siblings: Siblings | None = None  # only while its block's forward runs


class Siblings:
    """Column layers that are about to be given one input. The first call multiplies for all."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = layers
        self.input: torch.Tensor | None = None
        self.products: dict[nn.Module, torch.Tensor] = {}


def install(module: nn.Module, layout: Layout, forward: Callable[..., Any] | None = None) -> None:
    """`forward` replaces that of the module's class."""
    vars(module)["_layout"] = layout
    GROUPS[layout.mesh] = layout.group
    Loader.attach(module, layout.group)
    if forward is not None:
        module.forward = MethodType(forward, module)


def layout_of(module: nn.Module) -> Layout | None:
    return vars(module).get("_layout")


def linear(module: Any, input: torch.Tensor, sizes: Sizes = None) -> Any:
    """`sizes` is every rank's number of tokens, if they are not divided by `group.split`."""
    layout = module._layout
    if (siblings := layout.siblings) is not None and type(input) is torch.Tensor:
        if siblings.input is None:
            siblings.input, results = input, multiply(siblings.layers, input, None)
            siblings.products = dict(zip(siblings.layers, results, strict=True))
        if siblings.input is input and module in siblings.products:
            return siblings.products.pop(module)
    if layout.is_simple and (results := infer((module,), input)):
        return results[0]
    return _column(module, input, sizes) if layout.is_column else row(module, input, sizes, layout)


def infer(modules: Sequence[Any], x: Any, activation: str | None = None) -> Any:
    """The results of layers that share `x`, or None unless this is plain, eager inference.

    Decoding is bound by the host, so it takes this short way to the runtime.
    """
    if _is_grad_enabled() or _is_compiling() or type(x) is not Tensor or _is_autocasting():
        return None
    tensors, biased = [x], ""
    for module in modules:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias", ...)
        if type(weight) is not DTensor or not (bias is None or type(bias) is DTensor):
            return None
        layout, b = module._layout, weight._local_tensor.t()
        if layout.own_rows or layout.fp8_scaling or type(b) is not Tensor:
            return None
        tensors.append(b)
        biased += "n" if bias is None else "y"
    if "y" in biased:
        biases = (module._parameters["bias"] for module in modules)
        tensors += [bias._local_tensor for bias in biases if bias is not None]
    return apply(
        _spec_of(layout.is_column, biased, activation, layout.group.invariant),
        tensors,
        layout.group,
    )


@functools.cache
def _spec_of(is_column: bool, biased: str, activation: str | None, invariant: bool) -> Spec:
    any_tensor = torch.empty(0, device="meta")
    biases = [any_tensor if letter == "y" else None for letter in biased]
    b, bias = ([any_tensor] * len(biases), biases) if len(biases) > 1 else (any_tensor, biases[0])
    keywords: dict[str, Any] = {"bias": bias if "y" in biased else None, "activation": activation}
    operation = "gemm" if is_column else "gemm_all_reduce"
    return describe(operation, any_tensor, b, keywords, {"invariant": invariant})[0]


def _column(module: Any, x: torch.Tensor, sizes: Sizes) -> Any:
    layout = module._layout
    if isinstance(x, Gathered) and module in x.layers:
        x.products = x.products or dict(zip(x.layers, multiply(x.layers, x, None), strict=True))
        x.layers.remove(module)
        results = [x.products.pop(module)]
    else:
        results = multiply([module], x, sizes)
    is_list = isinstance(module.out_features, list | tuple)
    if layout.whole_features:
        widths = module.out_features if is_list else [module.out_features]
        results = [gather_features(*pair, layout) for pair in zip(results, widths, strict=True)]
    if layout.returns_dtensor:
        last = results[0].dim() - 1
        placement = Replicate() if layout.whole_features else Shard(last)
        return as_dtensor(results[0], layout.mesh, placement, module.out_features)
    return results if is_list else results[0]


def multiply(modules: Sequence[Any], x: torch.Tensor, sizes: Sizes, **keywords: Any) -> Any:
    """This rank's features of column layers that share the input `x`, as a list."""
    layout = modules[0]._layout
    group, dim, is_summed = layout.group, layout.sequence_dim, False
    activation = keywords.get("activation")
    if dim is None and "out_dtype" not in keywords and (results := infer(modules, x, activation)):
        return results[0] if activation else results
    if isinstance(x, Gathered) and x._value is None:
        dim, sizes, x = x.sequence_dim, x.sizes, x.part
    elif isinstance(x := whole(x), DTensor):
        x, dim, is_summed = _unwrap_input(x, group)
    pairs = [pair for module in modules for pair in _operands(module)]
    peers = group if dim is not None or layout.whole_features else None
    a, b = _transposed(x, [weight for weight, _ in pairs], peers, keywords)
    gemms = gemms_of(modules)
    if isinstance(x, Quantized):  # from a norm's epilogue
        x = x.values
    if group.invariant and x.requires_grad and any(each._layout.own_rows for each in modules):
        refuse_invariance(group, _SHARED_HEADS)
    if any(bias is not None for _, bias in pairs):
        keywords["bias"] = [bias for _, bias in pairs]
    if dim is not None:
        _check_sequence_dim(x, group, dim)
        if sizes is None and not _is_compiling():
            sizes = functional.split_sizes(x, group, dim)
        results = gemms.all_gather_gemm(a, b, group, dim, sizes=sizes, **keywords)
    elif is_summed:
        results = gemms.gemm(a, b, **keywords)
    else:
        results = gemms.replicated_gemm(a, b, group, **keywords)
    takes = Kind.WHOLE if dim is None and not is_summed else Kind.PART
    return marked(results, layout, Kind.PART, takes, x)


def _unwrap_input(x: DTensor, group: Group) -> tuple[torch.Tensor, int | None, bool]:
    """The local tensor, the dimension to gather, and whether DTensor sums its gradient."""
    placement = x.placements[0]
    if type(placement) is Shard and placement.dim % x.dim() < x.dim() - 1:
        return x.to_local(), placement.dim, False
    if not placement.is_replicate():
        x = x.redistribute(placements=[Replicate()])
    if group.invariant:  # DTensor would add rounded gradients, in an order of its own
        return x.to_local(), None, False
    # Layers that share this input then share one reduction of its gradient.
    return x.to_local(grad_placements=[Partial()]), None, True


def row(module: Any, x: torch.Tensor, sizes: Sizes, layout: Layout) -> Any:
    group, dim, takes = layout.group, layout.sequence_dim, Kind.PART
    if isinstance(x := whole(x), DTensor):
        given = x = x.redistribute(placements=[Shard(x.dim() - 1)]).to_local()
    elif layout.whole_features:
        given, x, takes = x, functional.shard(x, group, -1), Kind.WHOLE
    else:
        given = x
    [(weight, bias)] = _operands(module)
    keywords: dict[str, Any] = {}
    a, [b] = _transposed(x, [weight], group, keywords)
    gemms = gemms_of([module])
    if isinstance(x, Quantized):  # from the epilogue of the layer before
        given = x = x.values
    if dim is None and not layout.returns_partial:
        result = gemms.gemm_all_reduce(a, b, group, bias=bias, **keywords)
        return _finish(marked(result, layout, Kind.WHOLE, takes, given), layout, x)
    if bias is not None and bias.requires_grad:
        # A rank's share of the gradient is a partial sum, which fp16 may not hold.
        bias = functional.sum_gradient(bias.float() if bias.dtype == torch.half else bias, group)
    if dim is None:
        refuse_invariance(group, "a layer whose output is Partial leaves its sum to DTensor")
        result = gemms.gemm(a, b, bias=None if bias is None else bias / group.size, **keywords)
        return _finish(result, layout, x)
    _check_sequence_dim(x, group, dim)
    result = gemms.gemm_reduce_scatter(a, b, group, dim, sizes=sizes, bias=bias, **keywords)
    return _finish(marked(result, layout, Kind.PART, takes, given), layout, x)


def embedding(module: Any, input: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """A row layer divides the vocabulary, and a column layer the features."""
    layout: Layout = module._layout
    group, tokens = layout.group, local(input)
    # A subclass may scale the result, so its own forward runs, on a stand-in that has the shard.
    part = object.__new__(type(module))
    vars(part).update(vars(module), weight=local(module._parameters["weight"]))
    if layout.is_column:
        result = type(module).forward(part, tokens, *arguments, **keywords)
        if layout.whole_features:
            result = gather_features(result, module.embedding_dim, layout)
        if not layout.returns_dtensor:
            return result
        placement = Replicate() if layout.whole_features else Shard(tokens.dim())
        return as_dtensor(result, layout.mesh, placement, module.embedding_dim)
    if group.size == 1:
        return _finish(type(module).forward(part, tokens, *arguments, **keywords), layout, tokens)

    counts = group.split(module.num_embeddings)
    start, count = sum(counts[: group.rank]), counts[group.rank]
    padding = -1 if module.padding_idx is None else module.padding_idx - start
    vars(part)["padding_idx"] = padding if 0 <= padding < count else None
    # A token outside the vocabulary stays outside every shard, so that torch raises for it.
    is_valid = (tokens >= 0) & (tokens < module.num_embeddings)
    is_foreign = is_valid & ((tokens < start) | (tokens >= start + count))
    own = (tokens - start).masked_fill(is_foreign, 0)
    found = type(module).forward(part, own, *arguments, **keywords)
    found = found.masked_fill(is_foreign[..., None], 0)
    if layout.sequence_dim is None:
        result, kind = functional.all_reduce(found, group), Kind.WHOLE
    else:
        result, kind = functional.reduce_scatter(found, group, layout.sequence_dim), Kind.PART
    return _finish(marked(result, layout, kind, Kind.PART, found), layout, found)


def _operands(module: Any) -> list[tuple[Any, Any]]:
    """The local weight and bias of each Linear that the module stands for."""
    if not isinstance(module.out_features, list | tuple):
        return [(_own(module, "weight"), _own(module, "bias"))]
    biases = [None] * len(module.weight) if module.bias is None else list(module.bias)
    return [(local(one), local(other)) for one, other in zip(module.weight, biases, strict=True)]


def _own(module: Any, name: str) -> Any:
    layout, value = module._layout, getattr(module, name)
    if not isinstance(value, torch.Tensor):
        return value
    if layout.own_rows is not None:
        value = local(value)
        value = functional.sum_gradient(value, layout.group) if value.requires_grad else value
        return value.narrow(0, *layout.own_rows)
    dim = 0 if layout.is_column else 1
    if name in module._parameters or dim == value.dim():
        return local(value)
    # Pruning or a parametrisation has computed it, from replicas or from shards.
    if isinstance(value, DTensor):
        return value.redistribute(placements=[Shard(dim)]).to_local()
    return functional.shard(value, layout.group, dim)


def _transposed(
    x: torch.Tensor, weights: list[Any], peers: Group | None, keywords: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """The operands `a` and `b`. FP8 ones add the result's dtype to `keywords`."""
    if any(isinstance(weight, Fp8Weight) for weight in weights):
        return quantized_operands(x, weights, peers, keywords)
    return x, [weight.t() for weight in weights]


def gather_features(part: torch.Tensor, width: int, layout: Layout) -> torch.Tensor:
    if layout.group.size == 1:
        return part
    joined = functional.all_gather(part, layout.group, -1, sizes=layout.group.split(width))
    return marked(joined, layout, Kind.WHOLE, Kind.PART, part)  # type: ignore[no-any-return]


def _finish(result: torch.Tensor, layout: Layout, x: torch.Tensor) -> torch.Tensor:
    """A row layer's result as its caller wants it. `x` has every token."""
    if not layout.returns_dtensor:
        return result
    if (dim := layout.sequence_dim) is None:
        return as_dtensor(
            result, layout.mesh, Partial() if layout.returns_partial else Replicate(), 0
        )
    return as_dtensor(result, layout.mesh, Shard(dim % result.dim()), x.shape[dim])


def as_dtensor(part: torch.Tensor, mesh: DeviceMesh, placement: Placement, extent: int) -> DTensor:
    if not isinstance(placement, Shard) or extent % mesh.size() == 0:
        return DTensor.from_local(part, mesh, [placement])
    shape = torch.Size([*part.shape[: placement.dim], extent, *part.shape[placement.dim + 1 :]])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part.contiguous(), mesh, [placement], shape=shape, stride=stride)


def marked(result: Any, layout: Layout, kind: Kind, takes: Kind, *inputs: torch.Tensor) -> Any:
    """Marks the result in the graph. The layer's first backward pass then checks that graph."""
    if _is_compiling() or not _is_grad_enabled() or layout.group.size == 1:
        return result
    if isinstance(result, Quantized):  # which has no gradient
        return result
    node = (result[0] if isinstance(result, list) else result).grad_fn
    if not layout.is_checked and node is not None:
        note_running_models()

        def check(_: object) -> None:
            check_plain_parameters(layout.group)
            layout.is_checked = True

        node.register_prehook(check)
    return mark(result, kind, takes, *inputs, name=layout.name)


def _check_sequence_dim(x: torch.Tensor, group: Group, dim: int) -> None:
    if not isinstance(x, torch.Tensor):
        group.runtime.reject(TypeError(f"the input must be a tensor, not {type(x).__name__}"))
    if not -x.dim() <= dim < x.dim() - 1 or dim == -1:
        problem = f"sequence_dim is {dim}, which is not a leading dimension of {tuple(x.shape)}"
        group.runtime.reject(ValueError(problem))


def is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(hooks or module._backward_hooks or module._backward_pre_hooks)


def can_share_input(module: nn.Module) -> bool:
    """Whether `multiply` can stand in for calling it. A wrapper or a hook would be skipped."""
    layout: Layout | None = module.__dict__.get("_layout")
    return layout is not None and layout.is_column and not is_hooked(module)


def keywords_for(consumer: Any, producer: Any, x: Any) -> dict[str, Any]:
    """Makes the producer's GEMM quantize its result, if the row layer after it would."""
    layout = layout_of(consumer)
    if layout is None or layout.is_column or layout.whole_features or is_hooked(consumer):
        return {}
    if getattr(consumer.forward, "__func__", None) is not linear:
        return {}
    return block_results(consumer._modules.get("weight"), producer._modules.get("weight"), x)


def gathered(
    part: torch.Tensor,
    dim: int,
    sizes: Sequence[int],
    block: nn.Module,
    compute: Callable[[], torch.Tensor],
    to_part: ToPart | None = None,
) -> Gathered:
    """The input of `block`, whose column layers will share one gather of `part`."""
    layers = [
        child
        for child in block.children()
        if isinstance(child, nn.Linear)
        and can_share_input(child)
        and child.in_features == part.shape[-1]
    ]
    shape = *part.shape[:dim], sum(sizes), *part.shape[dim + 1 :]
    known = {"part": part, "sequence_dim": dim, "sizes": sizes, "layers": layers, "products": {}}
    return Gathered.of(shape, part, compute, to_part, **known)
