"""Launches kernels/sort.cu."""

import functools

import torch

from .arguments import SortArguments
from .driver import Device, Kernel, get_device, load_module
from .jit import Recipe, cached_cubin
from .launch import Launch

_THREADS, _CHUNK, _MOST_EXPERTS = 256, 1024, 1024
_MOST_CHUNKS = 512  # each block reads every chunk's counts, so with more a radix sort wins


def recipe(capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = ("THREADS", _THREADS), ("CHUNK", _CHUNK), ("MOST_EXPERTS", _MOST_EXPERTS)
    return Recipe("sort.cu", macros, "sm_{}{}".format(*capability))


@functools.cache
def _load(device: Device) -> list[Kernel]:
    module = load_module(cached_cubin(recipe(device.capability)))
    return [Kernel(module, name, _THREADS) for name in ("distgemm_count", "distgemm_place")]


def suits(indices: torch.Tensor, experts: int) -> bool:
    return 0 < indices.numel() <= _CHUNK * _MOST_CHUNKS and experts <= _MOST_EXPERTS


def sort(indices: torch.Tensor, experts: int) -> list[torch.Tensor]:
    """As `sort_by_torch` in ops/routing.py, all in int32."""
    indices, routes = indices.contiguous(), indices.numel()
    device, chunks = get_device(indices.device.index), -(-routes // _CHUNK)
    shapes = routes, routes, experts, indices.shape, routes, chunks * (experts + 1)
    results = [indices.new_empty(shape, dtype=torch.int32) for shape in shapes]
    addresses = (tensor.data_ptr() for tensor in (indices, *results))
    fields = SortArguments(*addresses, routes, experts, indices.shape[1], indices.itemsize == 8)
    with device.current():
        for kernel in _load(device):
            Launch(fields).configure(kernel, chunks)()
    return results[:-1]
