"""The kinds of GEMM kernel, by the name of their backend. Choosing among them needs no torch."""

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from .hopper import choice
from .hopper.choice import Shape
from .hopper.config import KernelConfig, Variant

if TYPE_CHECKING:
    from ..cuda.driver import Device
    from ..spec.frame import Frame
    from ..spec.matrices import Matrices


class Family(ABC):
    launch_seconds = 2.5e-6

    def supports(self, dtype: str) -> bool:
        return True

    def configs(self, variant: Variant, shape: Shape, sms: int) -> list[KernelConfig]:
        """Its persistent kernels that can run a whole program, fastest first."""
        return []

    def memory_bandwidth(self, sms: int) -> float:
        return choice.memory_bandwidth(sms)

    @abstractmethod
    def estimate(self, variant: Variant, shape: Shape, sms: int) -> float:
        """Seconds for a local GEMM."""

    def bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        """Adds the steps of a local GEMM."""
        matrices = matrices.without_empty_outputs()
        a, bs, outputs, epilogue, *_ = matrices
        if outputs and epilogue.out_scale is not None and not self._quantizes(sms, matrices):
            from .quantization import quantized_afterwards

            with quantized_afterwards(frame, matrices) as wide:
                self._bind(gpu, sms, frame, wide)
        elif outputs and bs:
            self._bind(gpu, sms, frame, matrices)
        elif outputs and epilogue.is_identity:
            frame.copy(outputs[0], a)
        elif outputs:
            frame.call(type(epilogue).apply_to_sum, epilogue, a[None], outputs[0])

    def _quantizes(self, sms: int, matrices: "Matrices") -> bool:
        """Whether its own epilogue should make this FP8 result."""
        return False

    @abstractmethod
    def _bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        """No output is empty."""


class Hopper(Family):
    def supports(self, dtype: str) -> bool:
        return dtype != "float32"

    def configs(self, variant: Variant, shape: Shape, sms: int) -> list[KernelConfig]:
        return choice.ranked(variant, shape, sms)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def estimate(self, variant: Variant, shape: Shape, sms: int) -> float:
        return choice.estimate(self.configs(variant, shape, sms)[0], shape, sms)

    def _quantizes(self, sms: int, matrices: "Matrices") -> bool:
        """A tile must hold whole blocks, which with few rows leaves too many SMs idle."""
        from .hopper import local

        _, _, shape, variant = local.case_of("", sms, matrices)
        traffic = 3 * shape.batches * shape.rows * shape.columns[0]
        separate = self.estimate(variant._replace(output=variant.rounded), shape, sms)
        separate += self.launch_seconds + traffic / self.memory_bandwidth(sms)
        return bool(self.configs(variant, shape, sms)) and (
            self.estimate(variant, shape, sms) <= separate
        )

    def _bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        from .hopper import local

        assert gpu is not None
        local.bind(gpu, sms, frame, matrices)


class Library(Family):
    """cuBLAS, through torch. Its rates are rough, because they only rank schedules."""

    def flops(self, dtype: str, sms: int) -> float:
        return sms * (4e11 if dtype == "float32" else 5e12)

    def estimate(self, variant: Variant, shape: Shape, sms: int) -> float:
        columns, size = sum(shape.columns), 4 if variant.dtype == "float32" else 2
        multiplying = 2 * shape.rows * columns * shape.depth / self.flops(variant.dtype, sms)
        traffic = size * shape.depth * (shape.rows + columns)
        return multiplying + traffic / self.memory_bandwidth(sms)

    def _bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        from . import library

        frame.call(library.multiply, *matrices[:4])


class CpuLibrary(Library):
    launch_seconds = 3e-5

    def flops(self, dtype: str, sms: int) -> float:
        return 8e10

    def memory_bandwidth(self, sms: int) -> float:
        return 1e10


FAMILIES: dict[str, Family] = {"hopper": Hopper(), "portable": Library(), "cpu": CpuLibrary()}


def best_backend(capability: tuple[int, int] | None) -> str:
    """For a GPU of that compute capability, or for the CPU."""
    return "cpu" if capability is None else "hopper" if capability == (9, 0) else "portable"


def backend_for(dtype: str, best: str) -> str:
    return best if FAMILIES[best].supports(dtype) else "portable"
