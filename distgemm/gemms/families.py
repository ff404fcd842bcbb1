"""The kinds of GEMM kernel, by the name of their backend. Choosing among them needs no torch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .ampere import config as ampere
from .ampere.config import AmpereConfig
from .hopper import choice
from .hopper.choice import Shape, Timing
from .hopper.config import KernelConfig, Tiling, Variant
from .hopper.tilings import config_for

if TYPE_CHECKING:
    from ..cuda.driver import Device
    from ..cuda.launch import Launch
    from ..spec.frame import Frame
    from ..spec.matrices import Matrices

Config = KernelConfig | AmpereConfig
_Config = TypeVar("_Config", KernelConfig, AmpereConfig)


class Family(ABC):
    """If it is `crowded`, its estimates allow for other ranks on the same GPU."""

    launch_seconds = 2.5e-6

    def __init__(self, *, crowded: bool = False) -> None:
        self.crowded = crowded

    def lacks(self, variant: Variant) -> str | None:
        """What such a call needs that this family does not have, if anything."""
        return None

    def configs(self, variant: Variant, shape: Shape, sms: int) -> Sequence[Config]:
        """Its persistent kernels that can run a whole program, fastest first."""
        return []

    def memory_bandwidth(self, sms: int) -> float:
        return choice.memory_bandwidth(sms, self.crowded)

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


class Persistent(Family, Generic[_Config]):
    """A family whose kernel follows a program's tables, so that one launch covers all shards."""

    has_spare_warps: bool  # that push and add while the others multiply

    @abstractmethod
    def config(self, tiling: Tiling, variant: Variant) -> _Config: ...

    @abstractmethod
    def timing(self, config: _Config, shape: Shape, sms: int) -> Timing: ...

    def seconds(self, config: _Config, shape: Shape, sms: int) -> float:
        """For the whole GEMM."""
        return float(self.launch_seconds + self.timing(config, shape, sms).total)

    @abstractmethod
    def describe(self, config: _Config, matrices: "Matrices") -> "Launch":
        """For addressable matrices. The caller sets the order of tiles, then calls `size_grid`."""

    @abstractmethod
    def size_grid(self, gemm: "Launch", config: _Config, gpu: "Device", sms: int) -> "Launch": ...


class Hopper(Persistent[KernelConfig]):
    has_spare_warps = True

    def lacks(self, variant: Variant) -> str | None:
        return "dtype float32" if variant.dtype == "float32" else None

    def config(self, tiling: Tiling, variant: Variant) -> KernelConfig:
        return config_for(tiling, variant)

    def timing(self, config: KernelConfig, shape: Shape, sms: int) -> Timing:
        return choice.timing(config, shape, sms, self.crowded)

    def seconds(self, config: KernelConfig, shape: Shape, sms: int) -> float:
        return choice.estimate(config, shape, sms, self.crowded)

    def describe(self, config: KernelConfig, matrices: "Matrices") -> "Launch":
        from .hopper import launch

        return launch.describe_gemm(config, matrices)

    def size_grid(self, gemm: "Launch", config: KernelConfig, gpu: "Device", sms: int) -> "Launch":
        from .hopper import launch

        return launch.size_grid(gemm, config, gpu, sms)

    def configs(self, variant: Variant, shape: Shape, sms: int) -> list[KernelConfig]:
        return choice.ranked(variant, shape, sms, crowded=self.crowded)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def estimate(self, variant: Variant, shape: Shape, sms: int) -> float:
        return self.seconds(self.configs(variant, shape, sms)[0], shape, sms)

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


class Ampere(Persistent[AmpereConfig]):
    has_spare_warps = False

    def lacks(self, variant: Variant) -> str | None:
        return ampere.lacks(variant)

    def config(self, tiling: Tiling, variant: Variant) -> AmpereConfig:
        return AmpereConfig(tiling, variant)

    def configs(self, variant: Variant, shape: Shape, sms: int) -> list[AmpereConfig]:
        """An FP8 result is quantized after each product, so it takes a launch for each."""
        return [] if variant.quantizes else ampere.ranked(variant, shape, sms)

    def memory_bandwidth(self, sms: int) -> float:
        return ampere.memory_bandwidth(sms)

    def timing(self, config: AmpereConfig, shape: Shape, sms: int) -> Timing:
        return ampere.timing(config, shape, sms)

    def estimate(self, variant: Variant, shape: Shape, sms: int) -> float:
        return self.seconds(ampere.ranked(variant, shape, sms)[0], shape, sms)

    def describe(self, config: AmpereConfig, matrices: "Matrices") -> "Launch":
        from .ampere import launch

        return launch.describe_gemm(config, matrices)

    def size_grid(self, gemm: "Launch", config: AmpereConfig, gpu: "Device", sms: int) -> "Launch":
        from .ampere import launch

        return launch.size_grid(gemm, config, gpu, sms)

    def _bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        from .ampere import launch

        assert gpu is not None
        launch.bind(gpu, sms, frame, matrices)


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


class TunedLibrary(Library):
    """The Ampere kernel for the GEMMs on which `distgemm tune` has seen it win, and else cuBLAS."""

    def _bind(self, gpu: "Device | None", sms: int, frame: "Frame", matrices: "Matrices") -> None:
        from .ampere import launch

        assert gpu is not None
        if launch.tuned_config(gpu, sms, matrices):
            launch.bind(gpu, sms, frame, matrices)
        else:
            super()._bind(gpu, sms, frame, matrices)


class CpuLibrary(Library):
    launch_seconds = 3e-5

    def flops(self, dtype: str, sms: int) -> float:
        return 8e10

    def memory_bandwidth(self, sms: int) -> float:
        return 1e10


HOPPER = Hopper()
FAMILIES: dict[str, Family] = {
    "hopper": HOPPER,
    "ampere": Ampere(),
    "portable": Library(),
    "cpu": CpuLibrary(),
}
CROWDED = {name: type(family)(crowded=True) for name, family in FAMILIES.items()}


def persistent(family: Family) -> Persistent[Any]:
    assert isinstance(family, Persistent)
    return family


def can_run(backend: str | None, capability: tuple[int, int]) -> bool:
    """On a GPU of that compute capability."""
    return {"hopper": capability == (9, 0), "ampere": capability >= (8, 0)}.get(backend or "", True)


def local_family(dtype: str, capability: tuple[int, int] | None) -> Family:
    """For a call that names no backend, on a GPU of that compute capability or on the CPU."""
    if capability is None:
        return FAMILIES["cpu"]
    if can_run("hopper", capability):
        return FAMILIES["portable"] if HOPPER.lacks(Variant(dtype)) else HOPPER
    return TunedLibrary() if can_run("ampere", capability) else FAMILIES["portable"]


def refuse_unless_taken(backend: str, variant: Variant) -> None:
    """A backend that was asked for by name never gives way to another."""
    if lacked := FAMILIES[backend].lacks(variant):
        raise TypeError(f"this call has {lacked}, which the {backend} backend does not take")
