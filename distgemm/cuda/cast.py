"""Launches kernels/cast.cu."""

import functools
from collections.abc import Sequence

import torch

from ..spec.dtypes import name_of
from ..spec.encoding import blocks_in
from ..spec.quantized import Quantized
from .arguments import FP8_TYPE, FP8_TYPES, TYPES, CastArguments
from .driver import Device, Kernel, get_device, load_module
from .jit import Recipe, cached_cubin
from .launch import Launch

_THREADS = 256
_SCALINGS = ("tensor", "1x128", "128x128")


def recipe(source: str, fp8: str, scaling: str, capability: tuple[int, int] = (9, 0)) -> Recipe:
    """An FP8 `source` has the type of the result."""
    macros = {
        "TYPE": f"Type({FP8_TYPE if source == fp8 else TYPES.index(source)})",
        "FP8": f"Fp8({FP8_TYPES.index(fp8)})",
        "SCALING": _SCALINGS.index(scaling),
    }
    return Recipe("cast.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


@functools.cache
def _load(device: Device, name: str, source: str, fp8: str, scaling: str) -> Kernel:
    module = load_module(cached_cubin(recipe(source, fp8, scaling, device.capability)))
    return Kernel(module, name, _THREADS)


def suits(tensor: torch.Tensor) -> bool:
    return get_device(tensor.device.index).capability >= (8, 9)


def _run(launch: Launch, name: str, source: torch.Tensor, fp8: torch.dtype, scaling: str) -> None:
    if source.numel() == 0:
        return
    source = source if source.stride(1) == 1 else source.contiguous()
    launch.place(launch.argument.source, source)
    device = get_device(source.device.index)
    with device.current():
        kernel = _load(device, name, name_of(source.dtype), name_of(fp8), scaling)
        launch.configure(kernel, blocks_in(source.shape[0]) * blocks_in(source.shape[1]))()


def survey(
    parts: Sequence[torch.Tensor], largest: torch.Tensor, fingerprint: torch.Tensor | None
) -> None:
    """Adds what it finds in the matrices to `largest` and `fingerprint`, which start as zero."""
    for index, part in enumerate(parts):
        fields = CastArguments(largest=largest.data_ptr(), part=index)
        fields.fingerprint = 0 if fingerprint is None else fingerprint.data_ptr()
        _run(Launch(fields), "distgemm_survey", part, torch.float8_e4m3fn, "tensor")


def cast(
    source: torch.Tensor | Quantized,
    targets: Sequence[Quantized | None],
    scaling: str,
    largest: torch.Tensor | None,
    fingerprints: Sequence[torch.Tensor] = (),
) -> None:
    """`targets` are for the matrix and its transpose, and have room for whole tiles.

    It does nothing if it is given two `fingerprints` and they are equal.
    """
    launch = Launch(fields := CastArguments())
    if isinstance(source, Quantized):
        source, scale = source
        launch.place(fields.source_scales, scale.expand(len(source), blocks_in(source.shape[1])))
    for side, target in enumerate(targets):
        if target is not None:
            launch.place(fields.values[side], target.values)
            launch.place(fields.scales[side], target.scale)
            dtype = target.values.dtype
    if largest is not None:
        fields.largest = largest.data_ptr()
    if fingerprints:
        fields.fingerprint, fields.last_fingerprint = (one.data_ptr() for one in fingerprints)
    _run(launch, "distgemm_cast", source, dtype, scaling)
