"""Works out a call's steps once, on placeholders, so that later calls only run them.

A placeholder is a tensor on the meta device that stands for one slot in a call's list of tensors.
Its views share its storage, and so remember the slot. Any other tensor stands for itself.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Slots = Sequence[torch.Tensor]
Step = Callable[[Slots], object]

_META = torch.device("meta")


class Allocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class _Origin(NamedTuple):
    slot: int
    start: int  # in bytes
    layout: Allocation


class Frame:
    """Collects the allocations and steps of a call."""

    def __init__(self) -> None:
        self.slots = 0
        self.allocations: list[Allocation] = []
        self.steps: list[Step] = []

    def fork(self) -> "Frame":
        """A frame that starts with what this one has."""
        other = copy.copy(self)
        other.allocations, other.steps = list(self.allocations), list(self.steps)
        return other

    def argument(self, layout: Allocation, misalignment: int) -> torch.Tensor:
        """The placeholder of the caller's next tensor. These come before any allocation."""
        shape, strides, dtype = layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        if misalignment:
            offset = misalignment // dtype.itemsize
            room = tensor.new_empty(offset + tensor.untyped_storage().nbytes())
            tensor = room.as_strided(shape, strides, offset)
        return self._enter(tensor, misalignment)

    def _enter(self, tensor: torch.Tensor, start: int) -> torch.Tensor:
        layout = Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        tensor.untyped_storage().origin = _Origin(self.slots, start, layout)  # type: ignore[attr-defined]
        self.slots += 1
        return tensor

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = self._enter(torch.empty(shape, dtype=dtype, device=_META), 0)
        self.allocations.append(_origin(tensor).layout)
        return tensor

    def empty_column_major(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        return self.empty_strided(Allocation((rows, columns), (1, max(1, rows)), dtype))

    def empty_strided(self, layout: Allocation) -> torch.Tensor:
        self.allocations.append(layout)
        return self.argument(layout, 0)

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def run(self, slots: Slots = ()) -> None:
        for step in self.steps:
            step(slots)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """A step that calls it with real tensors in place of placeholders, in tuples too."""
        getters = [_getter(argument) or _constant(argument) for argument in arguments]
        self.add(lambda slots: function(*[get(slots) for get in getters]))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self.call(torch.Tensor.copy_, target, source)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous one."""
        self.copy(target := self.empty(tensor.shape, tensor.dtype), tensor)
        return target

    def aligned_copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its rows are contiguous, and padded to whole 16 bytes."""
        (*leading, columns), grain = tensor.shape, 16 // tensor.itemsize
        target = self.empty((*leading, -(-columns // grain) * grain), tensor.dtype)[..., :columns]
        self.copy(target, tensor)
        return target

    def contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else self.copy_of(tensor)

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> torch.Tensor:
        self.call(torch.Tensor.fill_, tensor := self.empty(shape, dtype), value)
        return tensor

    def repeated(self, tensor: torch.Tensor, times: int, dim: int) -> torch.Tensor:
        """As `repeat_interleave`."""
        dim %= tensor.dim()
        shape = (*tensor.shape[: dim + 1], times, *tensor.shape[dim + 1 :])
        return self.copy_of(tensor.unsqueeze(dim + 1).expand(shape)).flatten(dim, dim + 1)


class EagerFrame(Frame):
    """Runs each step as it is added, on real tensors. They live as long as the frame does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def add(self, step: Step) -> None:
        super().add(step)
        step(())

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self.add(lambda _: function(*arguments))


def _origin(placeholder: torch.Tensor) -> _Origin:
    return placeholder.untyped_storage().origin  # type: ignore[attr-defined,no-any-return]


def locate(tensor: torch.Tensor) -> tuple[int | None, int]:
    """A placeholder's slot and its bytes from that tensor's start, or else None and an address."""
    if not tensor.is_meta:
        return None, tensor.data_ptr()
    slot, start, _ = _origin(tensor)
    return slot, int(tensor.storage_offset()) * tensor.itemsize - start


def misalignment(tensor: torch.Tensor) -> int:
    """Its bytes past a multiple of 16."""
    if tensor.is_meta:
        return int(tensor.storage_offset()) * tensor.itemsize % 16
    return tensor.data_ptr() % 16


def _constant(value: Any) -> Step:
    return lambda _: value


def _getter(value: Any) -> Step | None:
    """None if there is no placeholder in the value."""
    if isinstance(value, torch.Tensor):
        return _tensor_getter(value) if value.is_meta else None
    if not isinstance(value, list | tuple) or not any(found := [*map(_getter, value)]):
        return None
    getters = [get or _constant(entry) for get, entry in zip(found, value, strict=True)]
    make = getattr(value, "_make", type(value))
    return lambda slots: make([get(slots) for get in getters])


def _tensor_getter(placeholder: torch.Tensor) -> Step:
    slot, start, layout = _origin(placeholder)
    shape, strides, dtype = tuple(placeholder.shape), placeholder.stride(), placeholder.dtype
    offset = int(placeholder.storage_offset()) - start // dtype.itemsize
    if (shape, strides, dtype) == layout and not offset:
        return operator.itemgetter(slot)

    def view(slots: Slots) -> torch.Tensor:
        base = slots[slot]
        if dtype == base.dtype:
            return base.as_strided(shape, strides, base.storage_offset() + offset)
        first = base.storage_offset() * base.itemsize // dtype.itemsize + offset
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, strides)

    return view
