"""Sequence parallelism for a transformers language model.

From the first layer to the last norm a rank holds only its tokens. Each block of a layer, such as
its attention, sees lazy tensors of every token, and so runs its own code unchanged.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from .. import functional
from ..runtime.group import Group
from .forward import Layout, gather_features, gathered, is_hooked, layout_of, linear, multiply, row
from .graph import Kind, mark
from .lazy import Lazy, whole
from .parameters import OnGroup
from .randomness import drop_own
from .replicas import declare

DIM = 1  # of `[batch, sequence, hidden]`

_WRAPPED = "language_model", "text_model", "model"
_TEXT_INPUTS = {
    *("input_ids", "inputs_embeds", "per_layer_inputs", "attention_mask", "position_ids"),
    *("past_key_values", "cache", "use_cache", "cache_position", "logits_to_keep", "kwargs"),
    *("output_attentions", "output_hidden_states", "return_dict"),
}
_PER_TOKEN = "per_layer_input"


class Stack(NamedTuple):
    """The modules of a model at which the tokens are divided or joined."""

    base: nn.Module
    layers: nn.ModuleList
    blocks: list[nn.Module]
    last_norm: nn.Module


def stack_of(model: Any) -> Stack:
    base = _decoder_of(model)
    children = dict(base.named_children()) if isinstance(base, nn.Module) else {}
    later = list(children)[list(children).index("layers") + 1 :] if "layers" in children else []
    norms = [children[name] for name in later if _is_norm(children[name])]
    if base is None or not norms or not isinstance(layers := children["layers"], nn.ModuleList):
        raise ValueError(
            "sequence_parallel needs a transformers model with a list of `layers` and a last norm; "
            "for another model use dg.nn.ColwiseParallel and dg.nn.RowwiseParallel"
        )
    return Stack(base, layers, [block for layer in layers for block in _blocks(layer)], norms[0])


def _decoder_of(model: Any) -> Any:
    """The base model, or the language model that it wraps."""
    base = outer = getattr(model, "base_model", None)
    while isinstance(base, nn.Module) and "layers" not in base._modules:
        base = next(filter(None, map(base._modules.get, _WRAPPED)), None)
    # The rehearsal has only text, so it would miss what the decoder does with any other input.
    if base is not None and base is not outer and (others := _inputs(base) - _TEXT_INPUTS):
        raise ValueError(
            f"{type(base).__name__} takes {' and '.join(sorted(others))}, which may need every "
            "token between its layers; leave out sequence_parallel"
        )
    return base


def _inputs(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _is_norm(module: nn.Module) -> bool:
    module = module._modules.get("original_module") or module  # if PEFT trains a copy of it
    return any(kind.__name__.endswith("Norm") for kind in type(module).__mro__)


def _blocks(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        if isinstance(child, nn.ModuleList):
            yield from _blocks(child)
        elif not _is_norm(child) and not isinstance(child, nn.Dropout | nn.Identity):
            yield child


def split_arguments(arguments: Any, keywords: Any) -> tuple[Any, Any]:
    """A module's hidden states, and a function that gives its arguments with others instead."""
    if arguments:
        return arguments[0], lambda x: ((x, *arguments[1:]), keywords)
    return keywords["hidden_states"], lambda x: (arguments, keywords | {"hidden_states": x})


def divide_layer_inputs(stack: Stack, divide: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Gemma 4 gives each layer an embedding of its own, after the hidden states."""
    for layer in stack.layers:
        if list(inspect.signature(layer.forward).parameters)[1:2] == [_PER_TOKEN]:
            layer.register_forward_pre_hook(functools.partial(_divide_second, divide))


def _divide_second(divide: Any, _: nn.Module, arguments: Any) -> Any:
    if len(arguments) < 2 or arguments[1] is None:
        return None
    return arguments[0], divide(arguments[1]), *arguments[2:]


def install(model: Any, group: Group) -> None:
    stack = stack_of(model)
    if "_sequence" in vars(stack.base):
        return
    state = vars(stack.base)["_sequence"] = _Sequence(group)
    stack.layers[0].register_forward_pre_hook(state.divide, with_kwargs=True)
    divide_layer_inputs(stack, state.own_tokens)
    if "logits_to_keep" in _inputs(stack.base):
        stack.base.register_forward_pre_hook(_keep_every_token, with_kwargs=True)
    stack.last_norm.register_forward_hook(state.join)
    stack.base.register_forward_hook(state.after_base, always_call=True)
    for block in stack.blocks:
        vars(block).update(_sequence=state, _forward=block.forward)
        block.forward = MethodType(_block, block)
    inside = {module for block in stack.blocks for module in block.modules()}
    for module in [*stack.layers.modules(), *stack.last_norm.modules()]:
        if module not in inside:
            declare(module, recurse=False)
            if type(module) is nn.Dropout:
                vars(module).update(_sequence=state, forward=MethodType(_dropout, module))
    head = model.get_output_embeddings()
    if head is not None and (layout := layout_of(head)) and layout.is_column:
        model.register_forward_pre_hook(state.before_model, with_kwargs=True)
        model.register_forward_hook(state.after_model, always_call=True)
        vars(head).update(_sequence=state, forward=MethodType(_head, head))
        if getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss":
            model.loss_function = _loss


def _keep_every_token(_: nn.Module, arguments: Any, keywords: Any) -> Any:
    """This decoder would cut each rank's part between two layers. The head still selects."""
    return arguments, keywords | {"logits_to_keep": 0}


class _Sequence(OnGroup):
    """What a forward pass is doing. A recomputed layer finds these as they are between passes."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_decoding = self.has_head = self.has_labels = False
        self.uneven_length: int | None = None  # for compiled code, which cannot ask the ranks

    def before_model(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self.has_head, self.has_labels = True, keywords.get("labels") is not None

    def after_model(self, *_: object) -> None:
        self.has_head = self.has_labels = False

    def divide(self, layer: nn.Module, arguments: Any, keywords: Any) -> Any:
        x, replaced = split_arguments(arguments, keywords)
        if x.shape[DIM] == 1 and not (torch.is_grad_enabled() or layer.training):
            self.is_decoding = True
            return None
        length = x.shape[DIM] if x.shape[DIM] % self.group.size else None
        if length != self.uneven_length:  # a compiled checkpoint allows no assignment
            self.uneven_length = length
        return replaced(self.shard(x))

    def own_tokens(self, x: torch.Tensor) -> Any:
        return x if self.is_decoding else self.shard(x)

    def shard(self, x: torch.Tensor) -> Any:
        part = functional.shard(x, self.group, DIM).clone(memory_format=torch.contiguous_format)
        return mark(part, Kind.PART, Kind.WHOLE, x)

    def gather(self, part: torch.Tensor, sizes: Sequence[int]) -> Any:
        joined = functional.all_gather(part, self.group, DIM, sizes=sizes)
        return mark(joined, Kind.WHOLE, Kind.PART, part, name="a sequence-parallel gather")

    def gathered(self, part: torch.Tensor, block: nn.Module) -> Any:
        if torch.compiler.is_compiling():
            if self.uneven_length is not None:
                return self.gather(part, self.group.split(self.uneven_length))
            return self.gather(part, [part.shape[DIM]] * self.group.size)
        sizes = functional.split_sizes(part, self.group, DIM)
        to_part = functools.partial(functional.shard, group=self.group, dim=DIM)
        return gathered(part, DIM, sizes, block, lambda: self.gather(part, sizes), to_part)

    def join(self, norm: nn.Module, _: object, part: torch.Tensor) -> Any:
        return part if self.is_decoding else self.gathered(part, norm)

    def after_base(self, _base: nn.Module, _arguments: object, output: Any) -> Any:
        was_decoding, self.is_decoding = self.is_decoding, False
        if was_decoding or output is None:
            return None
        last = output[0]

        def usual(value: Any) -> Any:
            if value is last:
                return last if self.has_head else whole(last)
            if type(value) is tuple:
                return tuple(self._hidden_state(entry, last) for entry in value)
            return value

        if isinstance(output, tuple):
            return tuple(map(usual, output))
        for key, value in list(output.items()):
            output[key] = usual(value)
        return output

    def _hidden_state(self, x: Any, last: torch.Tensor) -> Any:
        """Any of them may be left out, so they are known by their batch and hidden sizes."""
        if x is last or not isinstance(x, torch.Tensor):
            return whole(x)
        if x.dim() != last.dim() or x.shape[::2] != last.shape[::2]:
            return x
        sizes = self.group.runtime.from_every_rank("output_hidden_states", x.shape[DIM])
        return self.gather(x, sizes) if sum(sizes) == last.shape[DIM] else x


class _Unreduced(Lazy):
    """A row layer's result, which `scatter` reduces to this rank's tokens alone."""

    scatter: Any

    def _deferred(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if function is F.dropout and not (keywords["training"] and keywords["p"]):
            return self
        return super()._deferred(function, arguments, keywords)


def _block(block: Any, *arguments: Any, **keywords: Any) -> Any:
    state: _Sequence = block._sequence
    if state.is_decoding:
        return block._forward(*arguments, **keywords)
    part, replaced = split_arguments(arguments, keywords)
    x = state.gathered(part, block)
    arguments, keywords = replaced(x)
    if torch.compiler.is_compiling():
        output = block._forward(*arguments, **keywords)
    else:
        with _deferring(block, x):
            output = block._forward(*arguments, **keywords)
    result = output[0] if isinstance(output, tuple) else output
    if isinstance(result, _Unreduced) and result._value is None:
        result = result.scatter()
    elif result.dim() == 2:  # Llama 4's experts leave it to the layer to restore the batch
        result = state.shard(whole(result).unflatten(0, x.shape[:-1])).flatten(0, 1)
    else:
        result = state.shard(whole(result))
    return (result, *map(whole, output[1:])) if isinstance(output, tuple) else result


@contextlib.contextmanager
def _deferring(block: nn.Module, tokens: Any) -> Iterator[None]:
    """Within this, the block's row layers return lazy results."""
    rows = {
        child: child.forward
        for child in block.children()
        if (layout := layout_of(child)) and not layout.is_column and not is_hooked(child)
        if getattr(child.forward, "__func__", None) is linear
    }

    def defer(module: Any, input: torch.Tensor) -> Any:
        if input.shape[:-1] != tokens.shape[:-1]:
            return linear(module, input)
        layout, kind = dataclasses.replace(module._layout, sequence_dim=DIM), input.device.type
        layout.is_checked = True
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
        return _Unreduced.of(
            (*input.shape[:-1], module.out_features),
            input.new_empty((), dtype=dtype),
            lambda: linear(module, input),
            scatter=lambda: row(module, input, tokens.sizes, layout),
        )

    for module in rows:
        vars(module)["forward"] = MethodType(defer, module)
    try:
        yield
    finally:
        for module, forward in rows.items():
            vars(module)["forward"] = forward


def _dropout(module: Any, input: torch.Tensor) -> torch.Tensor:
    group = module._sequence.group
    if module.training and module.p > 0 and group.size > 1:
        return drop_own(module, input, group)
    return nn.Dropout.forward(module, input)


class _Logits(Lazy):
    """The logits of every token, of which this rank has the `part` for its vocabulary."""

    part: torch.Tensor
    head: Layout
    retained: torch.Tensor | None
    has_loss = False

    @classmethod
    def around(cls, part: torch.Tensor, width: int, head: Layout) -> "_Logits":
        shape = *part.shape[:-1], width
        compute = functools.partial(gather_features, part, width, head)
        to_part = functools.partial(functional.shard, group=head.group, dim=part.dim() - 1)
        return cls.of(shape, part, compute, to_part, part=part, head=head)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in _WATCHERS and arguments[0].has_loss:
            return _WATCHERS[function](*arguments, **keywords or {})
        return super().__torch_function__(function, types, arguments, keywords)

    def _register_hook(self, hook: Any) -> Any:
        """The loss's gradient reaches only the part, so the hook goes there."""
        width, head = self.shape[-1], self.head

        def on_part(grad: torch.Tensor) -> torch.Tensor | None:
            changed = hook(gather_features(grad, width, head))
            return None if changed is None else functional.shard(changed, head.group, -1)

        # FSDP hooks every result, only to learn that the backward pass has begun.
        is_fsdp = str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
        return self.part.register_hook(hook if is_fsdp else on_part)  # type: ignore[no-untyped-call]

    def _retain_grad(self) -> None:
        def retain(grad: torch.Tensor) -> None:
            if (logits := alive()) is not None:
                logits.retained = grad if logits.retained is None else logits.retained + grad
                logits.whole().grad = logits.retained

        if "retained" not in vars(self):
            self.retained, alive = None, weakref.ref(self)  # the graph must not keep them alive
            self.whole()
            self._register_hook(retain)

    def _deferred(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Scaling and capping work on each logit alone."""
        is_scalar = not keywords and all(type(value) in (int, float) for value in arguments)
        if is_scalar and getattr(function, "__name__", "") in ("mul", "div", "tanh", "float"):
            return self.around(function(self.part, *arguments), self.shape[-1], self.head)
        return super()._deferred(function, arguments, keywords)


_WATCHERS: dict[Any, Any] = {
    torch.Tensor.register_hook: _Logits._register_hook,
    torch.Tensor.retain_grad: _Logits._retain_grad,
}


def _head(head: Any, input: torch.Tensor) -> Any:
    layout = head._layout
    has_words = layout.group.split(head.out_features)[-1] > 0
    if not head._sequence.has_labels or not has_words or torch.compiler.is_compiling():
        return linear(head, input)
    return _Logits.around(multiply([head], input, None)[0], head.out_features, layout)


def _loss(logits: Any, labels: Any, vocab_size: int, **options: Any) -> torch.Tensor:
    """transformers' loss of a causal model. Only two numbers for each token leave a rank."""
    if not isinstance(logits, _Logits) or logits._value is not None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        usual: torch.Tensor = ForCausalLMLoss(whole(logits), labels, vocab_size, **options)
        return usual
    logits.has_loss = True
    ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
    group, part = logits.head.group, logits.part.float().flatten(0, -2)
    targets = targets.flatten().to(part.device)
    counts, width = targets != ignored, logits.shape[-1]
    is_word = (targets >= 0) & (targets < width)
    torch._assert_async((is_word | ~counts).all(), "a label is outside the vocabulary")

    own = targets - sum(group.split(width)[: group.rank])
    inside = own.clamp(0, part.shape[-1] - 1)
    chosen = part.gather(1, inside[:, None])[:, 0].where(own == inside, 0)
    terms = torch.stack([part.logsumexp(-1), chosen])[None]
    joined = functional.all_gather(terms, group, 0, sizes=[1] * group.size)
    totals, chosen = mark(joined, Kind.WHOLE, Kind.PART, terms).unbind(1)
    total: torch.Tensor = (totals.logsumexp(0) - chosen.sum(0)).where(counts, 0).sum()
    items = options.get("num_items_in_batch")
    return total / torch.as_tensor(counts.sum() if items is None else items, device=total.device)
