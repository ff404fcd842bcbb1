"""Launches kernels/swiglu.cu."""

import functools

import torch

from ..spec.dtypes import name_of
from .arguments import TYPES, SwigluArguments
from .driver import Device, Kernel, get_device, load_module
from .jit import Recipe, cached_cubin
from .launch import Launch

ACTIVATION = "swiglu"
_THREADS = 256
_VECTORS_PER_BLOCK = 2 * _THREADS


def recipe(dtype: str, capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = (("THREADS", _THREADS), ("TYPE", f"Type({TYPES.index(dtype)})"))
    return Recipe("swiglu.cu", macros, "sm_{}{}".format(*capability))


@functools.cache
def _load(device: Device, dtype: str) -> Kernel:
    module = load_module(cached_cubin(recipe(dtype, device.capability)))
    return Kernel(module, "distgemm_swiglu_backward", _THREADS)


def suits(*tensors: torch.Tensor) -> bool:
    """The kernel counts whole 16 bytes, in 32 bits."""
    return all(
        tensor.is_contiguous()
        and 0 < tensor.nbytes < 1 << 35
        and (tensor.data_ptr() | tensor.shape[-1] * tensor.element_size()) % 16 == 0
        for tensor in tensors
    )


def backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, joined: torch.Tensor
) -> None:
    device, vectors = get_device(gate.device.index), gate.nbytes // 16
    addresses = (tensor.data_ptr() for tensor in (grad, gate, up, joined))
    fields = SwigluArguments(*addresses, vectors, gate.shape[-1] * gate.element_size() // 16)
    with device.current():
        kernel, blocks = _load(device, name_of(gate.dtype)), -(-vectors // _VECTORS_PER_BLOCK)
        Launch(fields).configure(kernel, blocks)()
