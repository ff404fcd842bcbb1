"""Launches kernels/quantize.cu."""

import functools

import torch

from ..spec.dtypes import name_of
from ..spec.encoding import SCALE_BLOCK, blocks_in
from ..spec.quantized import Quantized
from .arguments import FP8_TYPES, TYPES, QuantizeArguments
from .driver import Device, Kernel, get_device, load_module
from .gating import suits as _counts_in_vectors
from .jit import Recipe, cached_cubin
from .launch import Launch

_THREADS, _VECTOR = 256, 8


def _team(blocked: bool) -> int:
    return SCALE_BLOCK // _VECTOR if blocked else _THREADS


def recipe(source: str, fp8: str, blocked: bool, capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = {
        "THREADS": _THREADS,
        "TEAM": _team(blocked),
        "TYPE": f"Type({TYPES.index(source)})",
        "FP8": f"Fp8({FP8_TYPES.index(fp8)})",
    }
    return Recipe("quantize.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


@functools.cache
def _load(device: Device, source: str, fp8: str, blocked: bool) -> Kernel:
    module = load_module(cached_cubin(recipe(source, fp8, blocked, device.capability)))
    return Kernel(module, "distgemm_quantize", _THREADS)


def suits(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.itemsize == 2
        and _counts_in_vectors(tensor)
        and get_device(tensor.device.index).capability >= (8, 9)
    )


def quantize(tensor: torch.Tensor, dtype: torch.dtype, *, blocked: bool) -> Quantized:
    """With a scale for each row, or for each block of 128 in it."""
    *leading, depth = tensor.shape
    values = torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
    scales = tensor.new_empty((blocks_in(depth) if blocked else 1, *leading), dtype=torch.float32)
    launch(tensor, values, scales, blocked=blocked)
    return Quantized(values, scales.movedim(0, -1) if blocked else scales.view(*leading, 1))


def launch(
    tensor: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, *, blocked: bool
) -> None:
    """`values` and `scales` are contiguous, and the latter have the blocks as first dimension."""
    depth, device = tensor.shape[-1], get_device(tensor.device.index)
    rows, segments = tensor.numel() // depth, len(scales)
    fields = QuantizeArguments(
        *(part.data_ptr() for part in (tensor, values, scales)),
        rows,
        depth // _VECTOR,
        segments,
        (SCALE_BLOCK if blocked else depth) // _VECTOR,
    )
    with device.current():
        kernel = _load(device, name_of(tensor.dtype), name_of(values.dtype), blocked)
        blocks = blocks_in(rows * segments * _team(blocked), _THREADS)
        Launch(fields).configure(kernel, blocks)()
