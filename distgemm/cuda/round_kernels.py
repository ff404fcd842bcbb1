"""Loads the kernels that begin and finish a round on a GPU, or are all of it."""

import functools
import itertools
from typing import NamedTuple

from ..schedules.inbox import MODES, Mode
from .arguments import FP8_TYPES, TYPES
from .driver import Device, Kernel, load_module
from .jit import Recipe, cached_cubin

THREADS = 256
EXCHANGE_WARPS = 19  # at most, besides the one that keeps the round. More would spill registers.


class RoundKernels(NamedTuple):
    begin: Kernel
    wait: Kernel
    add: Kernel
    finish: Kernel


def blocks_for(pieces: int) -> int:
    """A warp for each piece of a sum."""
    return max(1, -(-pieces * 32 // THREADS))


def recipe(sent_type: str, capability: tuple[int, int] = (9, 0)) -> Recipe:
    macros = (("THREADS", THREADS), ("WIRE", f"Type({TYPES.index(sent_type)})"))
    return Recipe("round.cu", macros, "sm_{}{}".format(*capability))


@functools.cache
def load(device: Device, sent_type: str) -> RoundKernels:
    module = load_module(cached_cubin(recipe(sent_type, device.capability)))
    return RoundKernels(
        Kernel(module, "distgemm_begin", THREADS),
        Kernel(module, "distgemm_wait", 32),
        Kernel(module, "distgemm_add", THREADS),
        Kernel(module, "distgemm_finish", THREADS),
    )


class Exchange(NamedTuple):
    """One build of kernels/low_latency.cu."""

    sent_type: str
    mode: Mode
    in_flight: int = 2  # ranks whose vectors a sum polls at once
    norms: bool = False
    plain: bool = True
    quantized_to: str | None = None  # the norm's FP8 type

    @classmethod
    def of(cls, sent_type: str, mode: Mode, ranks: int, *, norms: bool, plain: bool) -> "Exchange":
        if mode == "gather":
            return cls(sent_type, mode)
        return cls(sent_type, mode, 2 if ranks <= 2 else 4 if ranks <= 4 else 8, norms, plain)

    def recipe(self, capability: tuple[int, int] = (9, 0)) -> Recipe:
        macros = {
            "THREADS": 32 * (EXCHANGE_WARPS + 1),
            "WIRE": f"Type({TYPES.index(self.sent_type)})",
            "MODE": MODES.index(self.mode),
            "IN_FLIGHT": self.in_flight,
            "NORMS": int(self.norms),
            "PLAIN": int(self.plain),
            "QUANTIZED_TO": FP8_TYPES.index(self.quantized_to) if self.quantized_to else -1,
        }
        return Recipe("low_latency.cu", tuple(macros.items()), "sm_{}{}".format(*capability))


def exchanges(sent_type: str, *, gathers: bool) -> set[Exchange]:
    """Every build that a gather, or a reduction with wide results, may need."""
    modes, either = [mode for mode in MODES if (mode == "gather") == gathers], (False, True)
    return {
        Exchange.of(sent_type, mode, ranks, norms=norms and mode != "scatter", plain=plain)
        for mode, ranks, norms, plain in itertools.product(modes, (2, 4, 8), either, either)
    }


@functools.cache
def load_exchange(device: Device, exchange: Exchange) -> Kernel:
    module = load_module(cached_cubin(exchange.recipe(device.capability)))
    return Kernel(module, "distgemm_exchange", 32 * (EXCHANGE_WARPS + 1))
