"""Random numbers that agree on data that every rank holds, and differ on each rank's own."""

import contextlib
import zlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import functional
from ..runtime.group import Group
from .forward import Layout, layout_of
from .parameters import OnGroup


def _generator(group: Group) -> torch.Generator:
    if group.device.type == "cuda":
        return torch.cuda.default_generators[group.device.index]
    return torch.default_generator


def can_reseed(group: Group) -> bool:
    """Not while a compiler or a CUDA graph records, because they keep the generator's state."""
    if group.size == 1 or torch.compiler.is_compiling():
        return False
    return not (group.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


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
        if module.training and can_reseed(self.group):
            self._passes.enter_context(shared_randomness(self.group))

    def leave(self, module: nn.Module, *_: object) -> None:
        if module.training and not torch.compiler.is_compiling():
            self._passes.close()


def _dividing(block: nn.Module) -> Iterator[tuple[nn.Module, Layout]]:
    """The children at which the features are divided or joined. One may be an adapter's wrapper."""
    for child in block.children():
        layer = child._modules.get("base_layer") or child
        layout = layout_of(layer) if isinstance(layer, nn.Linear) else None
        if layout is not None and not layout.whole_features:
            yield child, layout


def _has_dropout(block: nn.Module) -> bool:
    rates = [value for name, value in vars(block).items() if "drop" in name]
    rates += [child.p for child in block.children() if isinstance(child, nn.Dropout)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _dropping(block: Any, *arguments: Any, **keywords: Any) -> Any:
    """From a column layer's result to the next layer's input, the features are this rank's own."""
    layers = list(_dividing(block)) if block.training and not torch.compiler.is_compiling() else []
    if not layers or not can_reseed(group := layers[0][1].group):
        return block._undivided(*arguments, **keywords)
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as own:

        def divide(*_: object) -> None:
            own.enter_context(own_randomness(group))

        for layer, layout in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: own.close()))
            if layout.is_column:
                hooks.enter_context(layer.register_forward_hook(divide))
        return block._undivided(*arguments, **keywords)
