"""Launches kernels/gating.cu."""

import functools

import torch

from ..spec.activations import code_of
from ..spec.dtypes import name_of
from .arguments import TYPES, GatingArguments
from .driver import Device, Kernel, get_device, load_module
from .jit import Recipe, cached_cubin
from .launch import Launch

_THREADS = 256
_VECTORS_PER_BLOCK = 2 * _THREADS


def recipe(activation: str, dtype: str, capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = {
        "THREADS": _THREADS,
        "TYPE": f"Type({TYPES.index(dtype)})",
        "ACTIVATION": f"Activation({code_of(activation)})",
    }
    return Recipe("gating.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


@functools.cache
def _load(device: Device, activation: str, dtype: str) -> Kernel:
    module = load_module(cached_cubin(recipe(activation, dtype, device.capability)))
    return Kernel(module, "distgemm_gating_backward", _THREADS)


def suits(*tensors: torch.Tensor) -> bool:
    """The kernel counts whole 16 bytes, in 32 bits."""
    return all(
        tensor.is_contiguous()
        and 0 < tensor.nbytes < 1 << 35
        and (tensor.data_ptr() | tensor.shape[-1] * tensor.element_size()) % 16 == 0
        for tensor in tensors
    )


def backward(
    activation: str, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, joined: torch.Tensor
) -> None:
    device, vectors = get_device(gate.device.index), gate.nbytes // 16
    addresses = (tensor.data_ptr() for tensor in (grad, gate, up, joined))
    fields = GatingArguments(*addresses, vectors, gate.shape[-1] * gate.element_size() // 16)
    with device.current():
        kernel = _load(device, activation, name_of(gate.dtype))
        Launch(fields).configure(kernel, -(-vectors // _VECTORS_PER_BLOCK))()
