"""Measures the most promising tilings of a local GEMM, and picks the winner."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from ...cuda.driver import Device, get_device
from ...errors import DistGemmError
from ...gemms import library
from ...gemms.ampere import config as ampere
from ...gemms.ampere import launch as ampere_launch
from ...gemms.families import can_run
from ...gemms.hopper import choice, local, tuning
from ...gemms.hopper.config import Tiling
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
_NEEDS = "tuning needs a Hopper GPU (H100 or H200), or another from Ampere on"

# On a GPU that is no Hopper, the tilings are the Ampere kernel's, and must beat cuBLAS.
Candidate = Tiling | Literal["cuBLAS"]
_Calls = Sequence[Callable[[], None]]  # one for each set of operands


class Outcome(NamedTuple):
    lookup: tuning.Case
    analytic: Candidate
    winner: Candidate
    seconds: dict[Candidate, float]


@contextlib.contextmanager
def open_gpu() -> Iterator[Device]:
    """Work in the block runs on a stream that can be captured, which the default one cannot."""
    if not torch.cuda.is_available():
        cause = "none is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise DistGemmError(f"{_NEEDS}, and {cause}")
    gpu = get_device(torch.cuda.current_device())
    if not can_run("ampere", gpu.capability):
        raise DistGemmError(f"{_NEEDS}, not {gpu.name}")
    with gpu.current(), torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        yield gpu


def beats(timing: Timing, incumbent: Timing) -> bool:
    """By more than their rounds vary."""
    noise = max(_LEAST_GAIN, (timing.spread + incumbent.spread) / 2)
    return timing.seconds < incumbent.seconds * (1 - noise)


def pick_winner(timings: Mapping[Candidate, Timing], analytic: Candidate) -> Candidate:
    """The fastest of those that beat the analytic choice."""
    better = [each for each, timing in timings.items() if beats(timing, timings[analytic])]
    return min(better, key=lambda each: timings[each].seconds, default=analytic)


class Trial:
    """A case's tensors, as `gemm` hands them to the kernel."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._data = data = Data(case, device, 0)
        panels = 2 if case.gated else 1
        outputs = [data.a.new_empty((*data.a.shape[:-1], case.n // panels))]
        biases = () if data.bias is None else data.bias.chunk(panels)
        epilogue = Epilogue(case.alpha, case.beta, data.c, biases, case.activation)
        self._given = [
            Matrices(a, b.chunk(panels, -1), outputs, epilogue) for a, b in rotated(data.a, data.b)
        ]
        self._frames = [EagerFrame(device) for _ in self._given]
        self._calls = [*map(addressable, self._frames, self._given)]

    def lookup(self, gpu: str, sms: int) -> tuning.Case:
        return local.case_of(gpu, sms, self._calls[0])

    def run(self, gpu: Device, sms: int, candidates: int) -> Outcome:
        lookup = self.lookup(gpu.name, sms)
        prepare = self._hopper_candidates if gpu.is_hopper else self._ampere_candidates
        calls = prepare(gpu, lookup, candidates)
        contenders = {str(each): self._checked(each, calls[each]) for each in calls}
        by_name = compare(contenders, self._data.device, Effort())
        timings = {each: by_name[str(each)] for each in calls}
        analytic, seconds = next(iter(calls)), {key: each.seconds for key, each in timings.items()}
        return Outcome(lookup, analytic, pick_winner(timings, analytic), seconds)

    def _hopper_candidates(
        self, gpu: Device, lookup: tuning.Case, most: int
    ) -> dict[Candidate, _Calls]:
        configs = choice.ranked(lookup.variant, lookup.shape, lookup.sms)[:most]
        list(compile_in_parallel([config.recipe() for config in configs]))
        return {
            config.tiling: [local.prepare(gpu, lookup.sms, each, config) for each in self._calls]
            for config in configs
        }

    def _ampere_candidates(
        self, gpu: Device, lookup: tuning.Case, most: int
    ) -> dict[Candidate, _Calls]:
        """The kernel also pays for any copies that align its operands. cuBLAS needs none."""

        def after_copies(frame: EagerFrame, launch: Callable[[], None]) -> None:
            for step in frame.steps:
                step(())
            launch()

        calls: dict[Candidate, _Calls] = {
            "cuBLAS": [functools.partial(library.multiply, *each[:4]) for each in self._given]
        }
        for config in ampere.ranked(lookup.variant, lookup.shape, lookup.sms)[:most]:
            launches = (
                ampere_launch.prepare(gpu, lookup.sms, each, config) for each in self._calls
            )
            pairs = zip(self._frames, launches, strict=True)
            calls[config.tiling] = [functools.partial(after_copies, *pair) for pair in pairs]
        return calls

    def _checked(self, candidate: Candidate, calls: _Calls) -> Contender:
        def call(index: int) -> None:
            calls[index % len(calls)]()

        case, output = self._data.case, self._calls[0].outputs[0]
        output.fill_(torch.nan)  # or the last candidate's result could pass for this one's
        call(0)
        if wrong := self._data.count_wrong(output):
            raise DistGemmError(
                f"the candidate {candidate} got {wrong} elements of "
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
