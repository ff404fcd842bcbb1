"""Random numbers that agree on data that every rank holds, and differ on each rank's own."""

import contextlib
import ctypes
import zlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from .. import functional
from ..runtime.group import Group
from .forward import Layout, layout_of
from .parameters import OnGroup

_REMEDY = "set the model's dropout and noise to 0, or call model.eval()"
_NOT_ONE_GRAPH = (
    "distgemm reseeds a sharded model's dropout between graphs; "
    f"compile without fullgraph=True, {_REMEDY}"
)

P = ParamSpec("P")
T = TypeVar("T")


def _eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """A compiled graph draws all its seeds at its start, so what reseeds runs between graphs."""
    # Unlike `torch.compiler.disable`, this does not import the compiler before it is called.
    hidden = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break(msg=_NOT_ONE_GRAPH)
        return hidden(*arguments, **keywords)

    return run


def _generator(group: Group) -> torch.Generator:
    if group.device.type == "cuda":
        return torch.cuda.default_generators[group.device.index]
    return torch.default_generator


def _is_capturing(group: Group) -> bool:
    return group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _refuse_capture(group: Group) -> None:
    if _is_capturing(group):
        raise RuntimeError(
            "a CUDA graph cannot reseed the dropout of a sharded model, so its masks would be "
            f"wrong; run it without capturing, {_REMEDY}"
        )


@contextlib.contextmanager
def shared_randomness(group: Group) -> Iterator[None]:
    """Every rank draws rank 0's numbers. One with another seed gets its own state back."""
    generator = _generator(group)
    own = generator.get_state()
    states = group.runtime.from_every_rank("random numbers", zlib.crc32(own.numpy().tobytes()))
    if len(set(states)) > 1:
        first = functional.all_gather(own.view(torch.int32)[None].to(group.device), group)[0]
        generator.set_state(first.cpu().view(torch.uint8).clone())
    try:
        yield
    finally:
        if states[group.rank] != states[0]:
            generator.set_state(own)


@contextlib.contextmanager
def own_randomness(group: Group) -> Iterator[None]:
    """Gives each rank other random numbers, and leaves their shared stream in step."""
    _refuse_capture(group)
    seed = int(torch.randint(1 << 31, (), device="cpu")) * group.size + group.rank
    generator = _generator(group)
    shared = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(shared)


def install(model: Any, group: Group) -> None:
    """Makes a transformers model's dropout right, whatever the ranks' seeds."""
    if group.size == 1:
        return
    torch.compiler.assume_constant_result(_draws_at)  # type: ignore[no-untyped-call]
    for module in dict.fromkeys([model, model.base_model]):  # PEFT skips the model's own hooks
        if "_randomness" not in vars(module):
            hooks = vars(module)["_randomness"] = _Sharing(group)
            module.register_forward_pre_hook(hooks.enter)
            module.register_forward_hook(hooks.leave, always_call=True)
    for block in model.modules():
        sides = {layout.is_column for _, layout in _dividing(block)}
        if len(sides) == 2 and _has_dropout(block) and "_undivided" not in vars(block):
            vars(block).update(_undivided=block.forward, forward=MethodType(_dropping, block))


class _Sharing(OnGroup):
    def __init__(self, group: Group) -> None:
        self.group, self._passes = group, contextlib.ExitStack()

    def enter(self, module: nn.Module, _: object) -> None:
        if self._applies_to(module):
            self._share()

    def leave(self, module: nn.Module, *_: object) -> None:
        if self._applies_to(module):
            self._restore()

    def _applies_to(self, module: nn.Module) -> bool:
        if module.training and (torch.compiler.is_compiling() or _is_capturing(self.group)):
            return _draws(module)  # a model without dropout stays one graph
        return module.training

    @_eagerly
    def _share(self) -> None:
        _refuse_capture(self.group)
        self._passes.enter_context(shared_randomness(self.group))

    @_eagerly
    def _restore(self) -> None:
        self._passes.close()


def _dividing(block: nn.Module) -> Iterator[tuple[nn.Module, Layout]]:
    """The children at which the features are divided or joined. One may be an adapter's wrapper."""
    for child in block.children():
        layer = child._modules.get("base_layer") or child
        layout = layout_of(layer) if isinstance(layer, nn.Linear) else None
        if layout is not None and not layout.whole_features:
            yield child, layout


def _has_dropout(block: nn.Module) -> bool:
    rates = [value for name, value in vars(block).items() if "drop" in name or "noise" in name]
    rates += [child.p for child in block.children() if isinstance(child, nn.Dropout)]
    config = vars(block).get("config")  # a few models read their rates from it in each pass
    if type(block).__name__.endswith("Attention"):
        rates.append(getattr(config, "attention_dropout", None))
    elif hasattr(type(block), "base_model"):
        rates += [getattr(config, name, None) for name in ("dropout", "hidden_dropout")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _draws(model: nn.Module) -> bool:
    return _draws_at(id(model))


def _draws_at(address: int) -> bool:
    """torch 2.11 can neither trace this nor, taking its result as a constant, pass it a module."""
    model: nn.Module = ctypes.cast(address, ctypes.py_object).value
    return any(module.training and _has_dropout(module) for module in model.modules())


def _dropping(block: Any, *arguments: Any, **keywords: Any) -> Any:
    if block.training and _draws(block):
        return _drop_apart(block, *arguments, **keywords)
    return block._undivided(*arguments, **keywords)


@_eagerly
def _drop_apart(block: Any, *arguments: Any, **keywords: Any) -> Any:
    """From a column layer's result to the next layer's input, the features are this rank's own."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as own:

        def divide(layer: nn.Module, *_: object) -> None:
            own.enter_context(own_randomness(layers[layer].group))

        for layer, layout in (layers := dict(_dividing(block))).items():
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: own.close()))
            if layout.is_column:
                hooks.enter_context(layer.register_forward_hook(divide))
        return block._undivided(*arguments, **keywords)


@_eagerly
def drop_own(module: nn.Dropout, input: torch.Tensor, group: Group) -> torch.Tensor:
    with own_randomness(group):
        return nn.Dropout.forward(module, input)
