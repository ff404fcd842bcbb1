"""Picks the local GEMM for a device and dtype, and fits any call to it."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..cuda.arguments import MAX_PANELS
from ..spec.work import Multiply, Work
from . import library

if TYPE_CHECKING:
    from ..cuda.driver import Device


def hopper_multiply(gpu: "Device | None", sms: int) -> Multiply:
    from .hopper import local

    assert gpu is not None
    return functools.partial(local.multiply, gpu, sms)


@functools.cache
def best_multiply(device: torch.device, dtype: torch.dtype, sm_limit: int | None) -> Multiply:
    if device.type == "cuda" and dtype != torch.float32:
        from ..cuda.driver import get_device

        gpu = get_device(device.index)
        if gpu.is_hopper:
            return hopper_multiply(gpu, min(gpu.sms, sm_limit or gpu.sms))
    return library.multiply


def in_launches(work: Work) -> Iterator[Work]:
    """Splits a long list of `b` into what one launch takes."""
    if len(work.bs) <= MAX_PANELS:
        yield work
        return
    for first in range(0, len(work.bs), MAX_PANELS):
        yield work.of_panels(range(len(work.bs))[first : first + MAX_PANELS])


def run_locally(multiply: Multiply, work: Work) -> Multiply | None:
    """Returns the launch, if one did it all and can serve tensors of these layouts again."""
    launches = [
        multiply(part.a, part.bs, part.outputs, part.epilogue)
        for part in in_launches(work.without_empty_outputs())
        if part.outputs
    ]
    return launches[0] if len(launches) == 1 else None
