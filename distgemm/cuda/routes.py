"""Launches kernels/routes.cu. Its matrices' rows are whole, aligned 16 bytes."""

import ctypes
import functools

import torch

from ..spec.activations import code_of
from ..spec.dtypes import name_of
from .arguments import TYPES, Matrix, RouteArguments, RouteGradientArguments
from .driver import Device, Kernel, get_device, load_module
from .jit import Recipe, cached_cubin
from .launch import Launch, describe, tma_can_store

_THREADS = 256
_SPREAD_VECTORS = 4  # for each lane


def recipe(dtype: str, activation: str = "swiglu", capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = {
        "THREADS": _THREADS,
        "SPREAD_VECTORS": _SPREAD_VECTORS,
        "TYPE": f"Type({TYPES.index(dtype)})",
        "ACTIVATION": f"Activation({code_of(activation)})",
    }
    return Recipe("routes.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


@functools.cache
def _module(device: Device, dtype: torch.dtype, activation: str) -> object:
    return load_module(cached_cubin(recipe(name_of(dtype), activation, device.capability)))


@functools.cache
def _load(device: Device, name: str, dtype: torch.dtype, activation: str) -> Kernel:
    return Kernel(_module(device, dtype, activation), f"distgemm_{name}", _THREADS)


def _launch(
    name: str, fields: ctypes.Structure, like: torch.Tensor, warps: int, activation: str = "swiglu"
) -> None:
    device = get_device(like.device.index)
    with device.current():
        kernel = _load(device, name, like.dtype, activation)
        Launch(fields).configure(kernel, -(-32 * warps // _THREADS))()


def suits(*matrices: torch.Tensor) -> bool:
    return all(
        m.numel() and tma_can_store(m) and m.stride(0) * m.itemsize % 16 == 0 for m in matrices
    )


def _matrix(tensor: torch.Tensor) -> Matrix:
    matrix = describe(tensor)
    matrix.data = tensor.data_ptr()
    return matrix


def _segments(tokens: torch.Tensor, vectors: int) -> int:
    return len(tokens) * -(-tokens.shape[1] * tokens.itemsize // (16 * 32 * vectors))


def spread(tokens: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
    """Of any dtype."""
    tokens, rows = tokens.view(torch.bfloat16), rows.view(torch.bfloat16)
    fields = RouteArguments(_matrix(tokens), _matrix(rows), places.data_ptr())
    fields.choices = places.shape[1]
    _launch("spread", fields, tokens, _segments(tokens, _SPREAD_VECTORS))


def copy_chosen(tokens: torch.Tensor, chosen: torch.Tensor, address: int, pitch: int) -> None:
    """To rows that are `pitch` bytes apart, which may be a peer's."""
    fields = RouteArguments(_matrix(tokens), Matrix(address, pitch), chosen=chosen.data_ptr())
    fields.choices = 1
    _launch("spread", fields, tokens, _segments(tokens, _SPREAD_VECTORS))


def collect(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    tokens = rows.new_empty((len(places), rows.shape[1]))
    fields = RouteArguments(_matrix(tokens), _matrix(rows), places.data_ptr())
    fields.choices, fields.weights = places.shape[1], 0 if weights is None else weights.data_ptr()
    _launch("collect", fields, tokens, _segments(tokens, 1))
    return tokens


def backward(
    activation: str,
    grad: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    places: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of gate and up side by side, and the weights'. It overwrites `grad`."""
    joined, of_weights = gate.new_empty((len(gate), 2 * gate.shape[1])), torch.empty_like(weights)
    fields = RouteGradientArguments(
        *map(_matrix, (grad, gate, up, joined)),
        *(tensor.data_ptr() for tensor in (places, weights, of_weights)),
    )
    _launch("route_backward", fields, grad, len(grad), activation)
    return joined, of_weights
