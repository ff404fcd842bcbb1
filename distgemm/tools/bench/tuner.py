"""Measures the most promising tilings of a local GEMM, and picks the winner."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ...cuda.driver import Device, get_device
from ...errors import DistGemmError
from ...gemms.hopper import choice, local, tuning
from ...gemms.hopper.config import KernelConfig, Tiling
from ...gemms.hopper.launch import addressable
from ...gemms.hopper.precompile import compile_in_parallel
from ...spec.epilogue import Epilogue
from ...spec.frame import EagerFrame
from ...spec.matrices import Matrices
from .case import Case
from .data import Data
from .rotation import rotated
from .timing import Contender, Effort, Timing, compare

_LEAST_GAIN = 0.01  # a smaller one seldom repeats in another run


class Outcome(NamedTuple):
    lookup: tuning.Case
    analytic: Tiling
    winner: Tiling
    seconds: dict[Tiling, float]


@contextlib.contextmanager
def open_gpu() -> Iterator[Device]:
    """Work in the block runs on a stream that can be captured, which the default one cannot."""
    if not torch.cuda.is_available():
        cause = "none is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise DistGemmError(f"tuning needs a Hopper GPU (H100 or H200), and {cause}")
    gpu = get_device(torch.cuda.current_device())
    if not gpu.is_hopper:
        raise DistGemmError(f"tuning needs a Hopper GPU (H100 or H200), not {gpu.name}")
    with gpu.current(), torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        yield gpu


def pick_winner(timings: Mapping[Tiling, Timing], analytic: Tiling) -> Tiling:
    """The fastest of those that beat the analytic choice by more than their rounds vary."""
    incumbent = timings[analytic]

    def wins(timing: Timing) -> bool:
        noise = max(_LEAST_GAIN, (timing.spread + incumbent.spread) / 2)
        return timing.seconds < incumbent.seconds * (1 - noise)

    better = [tiling for tiling, timing in timings.items() if wins(timing)]
    return min(better, key=lambda tiling: timings[tiling].seconds, default=analytic)


class Trial:
    """A case's tensors, as `gemm` hands them to the kernel."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._data = data = Data(case, device, 0)
        panels = 2 if case.gated else 1
        outputs = [data.a.new_empty((*data.a.shape[:-1], case.n // panels))]
        biases = () if data.bias is None else data.bias.chunk(panels)
        epilogue = Epilogue(case.alpha, case.beta, data.c, biases, case.activation)
        self._calls = [
            addressable(EagerFrame(device), Matrices(a, b.chunk(panels, -1), outputs, epilogue))
            for a, b in rotated(data.a, data.b)
        ]

    def lookup(self, gpu: str, sms: int) -> tuning.Case:
        return local.case_of(gpu, sms, self._calls[0])

    def run(self, gpu: Device, sms: int, candidates: int) -> Outcome:
        lookup = self.lookup(gpu.name, sms)
        configs = choice.ranked(lookup.variant, lookup.shape, sms)[:candidates]
        list(compile_in_parallel([config.recipe() for config in configs]))
        contenders = {str(config.tiling): self._checked(gpu, sms, config) for config in configs}
        by_name = compare(contenders, self._data.device, Effort())
        timings = {config.tiling: by_name[str(config.tiling)] for config in configs}
        analytic, seconds = configs[0].tiling, {key: each.seconds for key, each in timings.items()}
        return Outcome(lookup, analytic, pick_winner(timings, analytic), seconds)

    def _checked(self, gpu: Device, sms: int, config: KernelConfig) -> Contender:
        launches = [local.prepare(gpu, sms, matrices, config) for matrices in self._calls]

        def call(index: int) -> None:
            launches[index % len(launches)]()

        case, output = self._data.case, self._calls[0].outputs[0]
        output.fill_(torch.nan)  # or the last candidate's result could pass for this one's
        call(0)
        if wrong := self._data.count_wrong(output):
            raise DistGemmError(
                f"tiles of {config.tiling} got {wrong} elements of "
                f"{case.m}x{case.n}x{case.k} wrong, which is a bug in distgemm"
            )
        return call


def tune(case: Case, gpu: Device, sms: int, candidates: int) -> Outcome:
    try:
        return Trial(case, torch.device("cuda", gpu.index)).run(gpu, sms, candidates)
    except torch.OutOfMemoryError:
        raise DistGemmError(
            f"{case.m}x{case.n}x{case.k} and its fp32 reference do not fit in the GPU's free memory"
        ) from None
