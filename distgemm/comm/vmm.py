"""GPU memory that grows in place, and that other processes can map."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver as cu

from ..cuda.driver import Device, check

_BY_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
GRANULARITY = 1 << 21


def _on(device: Device, location: Any) -> None:
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index


@contextlib.contextmanager
def _held(handle: Any) -> Iterator[Any]:
    """A mapping keeps its memory alive, so handles are released at once."""
    try:
        yield handle
    finally:
        check(cu.cuMemRelease(handle))


def allocate(
    device: Device, size: int, *, shareable: bool
) -> contextlib.AbstractContextManager[Any]:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    _on(device, properties.location)
    if shareable:
        properties.requestedHandleTypes = _BY_DESCRIPTOR
    outcome = cu.cuMemCreate(size, properties, 0)
    if outcome[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        torch.cuda.empty_cache()
        outcome = cu.cuMemCreate(size, properties, 0)
    return _held(check(outcome))


def export(handle: Any) -> int:
    return int(check(cu.cuMemExportToShareableHandle(handle, _BY_DESCRIPTOR, 0)))


def adopt(descriptor: int) -> contextlib.AbstractContextManager[Any]:
    return _held(check(cu.cuMemImportFromShareableHandle(descriptor, _BY_DESCRIPTOR)))


class Window:
    """A range of addresses, reserved once. Memory is mapped at its end, so nothing ever moves.

    Its first `lead` bytes lie before `base`.
    """

    def __init__(self, device: Device, span: int, lead: int) -> None:
        self._device, self.lead = device, lead
        self.span = -(-span // GRANULARITY) * GRANULARITY
        self.start = int(check(cu.cuMemAddressReserve(self.span, GRANULARITY, 0, 0)))
        self.base = self.start + lead
        self._segments: list[int] = []

    @property
    def mapped(self) -> int:
        """From `base` on, and so negative at first."""
        return sum(self._segments) - self.lead

    def extend(self, handle: Any, size: int) -> None:
        address = self.base + self.mapped
        check(cu.cuMemMap(address, size, 0, handle, 0))
        self._segments.append(size)
        access = cu.CUmemAccessDesc()
        _on(self._device, access.location)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        check(cu.cuMemSetAccess(address, size, [access], 1))

    def shrink_to(self, size: int) -> None:
        while self._segments and self.mapped > size:
            last = self._segments.pop()
            check(cu.cuMemUnmap(self.base + self.mapped, last))

    def close(self) -> None:
        self.shrink_to(0)
        check(cu.cuMemAddressFree(self.start, self.span))

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.mapped,), "typestr": "|u1", "data": (self.base, False), "version": 2}

    def tensor(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.as_tensor(self, device=torch.device("cuda", self._device.index))
