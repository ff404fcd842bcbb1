"""Tensors that stand for a collective, so that a layer can fuse it with its GEMM.

A model's own code expects whole tensors. It gets these, which have the whole shape. A parallel
layer recognises them, and any other use runs the collective and so gives the usual result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..errors import DistGemmError
from .graph import Kind, mark

ToPart = Callable[[torch.Tensor], torch.Tensor]

_BASE = vars(torch._C.TensorBase)["_base"].__get__
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "requires_grad")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point),
}


class _StandIn(torch.autograd.Function):
    """A custom autograd function, such as FSDP's, sends its gradient here and not to the whole."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, shape: Sequence[int], to_part: ToPart) -> Any:
        ctx.to_part = to_part
        return part.new_full((), math.nan).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.to_part(grad), None, None


class Lazy(torch.Tensor):
    _compute: Callable[[], torch.Tensor]
    _value: torch.Tensor | None
    _has_grad: bool

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        like: torch.Tensor,
        compute: Callable[[], torch.Tensor],
        to_part: ToPart | None = None,
        **attributes: Any,
    ) -> Self:
        """With `to_part`, `like` is what that function takes from the whole."""
        has_grad = torch.is_grad_enabled()
        if has_grad and to_part is not None:
            nan = _StandIn.apply(like, tuple(shape), to_part)  # type: ignore[no-untyped-call]
            mark(nan, Kind.WHOLE, Kind.PART, like)
        else:
            nan = torch.full((), math.nan, dtype=like.dtype, device=like.device)
            if has_grad:
                nan.requires_grad_().register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
        lazy: Self = nan.expand(tuple(shape)).as_subclass(cls)
        vars(lazy).update(attributes, _compute=compute, _value=None, _has_grad=has_grad)
        return lazy

    def whole(self) -> torch.Tensor:
        if self._value is None:
            is_inference = torch.is_inference_mode_enabled() and not self._has_grad
            with torch.inference_mode(is_inference), torch.set_grad_enabled(self._has_grad):
                self._value = self._compute()
        return self._value

    def __getattr__(self, name: str) -> Any:
        """The whole may be a DTensor."""
        if name in ("to_local", "full_tensor", "redistribute", "placements", "device_mesh"):
            return getattr(self.whole(), name)
        raise AttributeError(name)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.whole().__deepcopy__(memo)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _deferred(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """The result of `function(self, ...)`, if that needs no collective yet."""
        index = arguments[0] if function is torch.Tensor.__getitem__ else None
        everything = slice(None), slice(0, None)
        if type(index) is tuple and all(type(i) is slice and i in everything for i in index):
            return self
        return None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function == _BASE:  # FSDP asks whether a result is a view, and the whole is none
            return None
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        if arguments and isinstance(first := arguments[0], Lazy) and first._value is None:
            deferred = first._deferred(function, arguments[1:], keywords)
            if deferred is not None:
                return deferred
        arguments, keywords = tree_map_only(Lazy, Lazy.whole, (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """`torch.tensor`, TorchScript and C++ code come here without asking the method above."""
        with torch.overrides.enable_reentrant_dispatch():  # the whole keeps its graph
            arguments, keywords = tree_map_only(Lazy, Lazy.whole, (arguments, keywords or {}))
        return function(*arguments, **keywords)


class Gathered(Lazy):
    """Every rank's tokens, of which this rank has `part`. The column `layers` share one gather."""

    part: torch.Tensor
    sequence_dim: int
    sizes: Sequence[int]
    layers: list[nn.Module]
    products: dict[nn.Module, torch.Tensor]


def whole(x: Any) -> Any:
    return x.whole() if isinstance(x, Lazy) else x


def _refuse_gradient(_: object) -> NoReturn:
    raise DistGemmError(
        "a custom autograd function was given a sequence-parallel tensor that had not been "
        "gathered; pass it x.view_as(x) instead of x"
    )
