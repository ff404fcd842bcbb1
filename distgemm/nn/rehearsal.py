"""Tries a plan on a copy of a language model on the meta device, before anything is changed."""

import collections
import traceback
from collections.abc import Collection, Iterable, Mapping
from types import FrameType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .sequence import DIM, divide_layer_inputs, split_arguments, stack_of

# These give another result on a part of a dimension than that part of their result on the whole.
_ALONG_A_DIMENSION = {
    *("sum", "mean", "std", "var", "norm", "linalg_vector_norm", "amax", "logsumexp", "cumsum"),
    *("softmax", "log_softmax", "normalize", "layer_norm", "rms_norm", "topk", "chunk"),
}
_HALVING = "chunk(2)"
_LENGTH, _PART = 7, 3


def rehearse(
    model: nn.Module,
    shapes: Mapping[Any, torch.Size],
    groups: Mapping[nn.Module, int],
    packing: Collection[nn.Module],
    was_sharded: bool,
) -> None:
    """Raises if the model's code would fail on shards of these shapes, or reduce across them.

    Code that reads values fails on the meta device in any case, so only what differs from the
    unsharded copy counts. The modules in `packing` have a packed weight.
    """
    halving = {
        name.removesuffix(".base_layer").rpartition(".")[0]
        if isinstance(module, nn.Linear)
        else name
        for name, module in model.named_modules()
        if module in packing
    }
    whole, sharded = _Run(meta_copy(model, {}, {})), _Run(meta_copy(model, shapes, groups))
    if problem := sharded.departure_from(whole, halving):
        first = (
            "its shards; load the model unsharded, and" if was_sharded else "this plan's shards;"
        )
        raise ValueError(
            f"{problem} {first} pass a plan that leaves its block whole, or that uses "
            "packed_colwise, or colwise_gather_output and rowwise_split_input"
        )


def rehearse_sequence(model: Any) -> None:
    """The same for the code around the blocks, which sees only a part of the tokens."""
    stack_of(model)
    whole, divided = meta_copy(model, {}, {}), meta_copy(model, {}, {})
    for module in *whole.modules(), *divided.modules():
        if type(module).__name__.endswith("Experts"):  # they would end the run by reading values
            vars(module)["forward"] = lambda x, *_, **__: x
    stack = stack_of(divided)

    def before(old: int, new: int) -> Any:
        def hook(self: nn.Module, arguments: Any, keywords: Any) -> Any:
            x, replaced = split_arguments(arguments, keywords)
            return replaced(_resized(x, old, new))

        return hook

    def after(self: nn.Module, _: object, output: Any) -> Any:
        old, new = (_PART, _LENGTH) if self is stack.last_norm else (_LENGTH, _PART)
        x = output[0] if isinstance(output, tuple) else output
        x = _resized(x[None], old, new)[0] if x.dim() == 2 else _resized(x, old, new)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    stack.layers[0].register_forward_pre_hook(before(_LENGTH, _PART), with_kwargs=True)
    divide_layer_inputs(stack, lambda x: _resized(x, _LENGTH, _PART))
    stack.last_norm.register_forward_hook(after)
    for block in stack.blocks:
        block.register_forward_pre_hook(before(_PART, _LENGTH), with_kwargs=True)
        block.register_forward_hook(after)
    # A multimodal model's own code may end a run before its decoder begins.
    if problem := _Run(divided, stack.base).departure_from(_Run(whole, stack_of(whole).base)):
        raise ValueError(f"{problem} a part of the tokens; leave out sequence_parallel")


def _resized(x: torch.Tensor, old: int, new: int) -> torch.Tensor:
    if x.dim() != 3 or x.shape[DIM] != old:
        raise ValueError(f"{tuple(x.shape)} is not [batch, sequence, hidden]")
    return x.new_empty((x.shape[0], new, x.shape[2]))


def meta_copy(
    module: nn.Module,
    shapes: Mapping[Any, torch.Size],
    groups: Mapping[nn.Module, int],
    keeps_shards: bool = False,
) -> nn.Module:
    """A copy that has neither data, nor hooks, nor forwards that were put in place of its own."""

    def emptied(key: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None:
            return None
        if keeps_shards:
            return torch.empty_like(tensor, device="meta")
        return torch.empty(
            shapes.get((module, key), tensor.shape), dtype=tensor.dtype, device="meta"
        )

    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module), training=False)
    state.pop("forward", None)
    state.update(_forward_hooks=collections.OrderedDict(), _compiled_call_impl=None)
    state["_forward_pre_hooks"] = collections.OrderedDict()
    for table in "_parameters", "_buffers":
        state[table] = {key: emptied(key, tensor) for key, tensor in state[table].items()}
    state["_modules"] = {
        key: None if child is None else meta_copy(child, shapes, groups, keeps_shards)
        for key, child in module._modules.items()
    }
    if module in groups:
        state["num_key_value_groups"] = groups[module]
    if type(module).__module__.startswith("transformers.integrations."):
        state["forward"] = MethodType(_unquantized, twin)
    return twin


def _unquantized(module: Any, x: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """For transformers' quantized modules, whose kernels must not be launched on meta tensors."""
    return nn.functional.linear(x, module.weight.to(x.dtype))


class _Run(TorchFunctionMode):
    """A forward pass: where it works along a dimension and how long that is, and where it fails."""

    def __init__(self, model: nn.Module, entry: nn.Module | None = None) -> None:
        super().__init__()
        self._names = {id(module): name for name, module in model.named_modules()}
        self.steps: list[tuple[tuple[str, int], str, int]] = []
        self.failure: tuple[str, int] | None = None
        tokens = torch.zeros((1, _LENGTH), dtype=torch.long, device="meta")
        try:
            with torch.no_grad(), self:
                (entry or model)(input_ids=tokens, use_cache=True)
        except Exception as error:
            self.failure = self._place(reversed(list(traceback.walk_tb(error.__traceback__))))
            self.error = str(error).partition("\n")[0]

    def departure_from(self, usual: "_Run", halving: Collection[str] = ()) -> str | None:
        """The start of a sentence about the first difference.

        The modules named in `halving` may cut a shard in two, since it has a part of each half.
        """
        for (place, operation, length), other in zip(self.steps, usual.steps, strict=False):
            if (place, operation) != other[:2]:
                break
            if length != other[2] and not (operation == _HALVING and place[0] in halving):
                return f"{place[0]} would take a wrong {operation} of"
        # The other ends sooner if the model's own counts, such as of heads, already suit shards.
        is_comparable = usual.failure is None or len(self.steps) <= len(usual.steps)
        if is_comparable and self.failure is not None and self.failure != usual.failure:
            return f"{self.failure[0] or 'the model'} would fail ({self.error}) on"
        return None

    def _place(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
        """The innermost module, and the line in it."""
        found = ((self._names.get(id(frame.f_locals.get("self"))), line) for frame, line in frames)
        return next((name, line) for name, line in found if name is not None)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        name = getattr(function, "__name__", "")
        if name in _ALONG_A_DIMENSION and arguments and arguments[0].dim():
            x, dim = arguments[0], (keywords or {}).get("dim")
            if dim is None:
                position = 2 if name in ("topk", "chunk", "normalize", "norm") else 1
                is_given = len(arguments) > position and not name.endswith("_norm")
                dim = arguments[position] if is_given else -1
            length = x.shape[dim if type(dim) is int else -1]
            name = _HALVING if name == "chunk" and len(result) == 2 else name
            self.steps.append((self._place(traceback.walk_stack(None)), name, length))
        return result
