"""Devices and loaded kernels, through the driver API."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver as cu

from ..errors import DistGemmError

SUCCESS = cu.CUresult.CUDA_SUCCESS
_ALREADY_CURRENT = contextlib.nullcontext()


class CudaError(DistGemmError):
    """A driver call failed."""


def check(outcome: tuple[Any, ...]) -> Any:
    """Returns what a driver call gave, or raises."""
    if outcome[0] != SUCCESS:
        text = cu.cuGetErrorString(outcome[0])[1]
        raise CudaError(f"{outcome[0].name}: {text.decode() if text else 'no description'}")
    return outcome[-1] if len(outcome) <= 2 else outcome[1:]


class Device:
    def __init__(self, index: int) -> None:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.name: str = properties.name
        self.uuid = str(properties.uuid)
        self.sms: int = properties.multi_processor_count
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.is_hopper = self.capability == (9, 0)
        self._context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the device current. A new thread, such as autograd's, may have no context yet."""
        status, active = cu.cuCtxGetDevice()
        if status is SUCCESS and int(active) == self.index:
            return _ALREADY_CURRENT
        return self._pushed()

    @contextlib.contextmanager
    def _pushed(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            check(cu.cuCtxPopCurrent())

    def sms_in_context(self) -> int:
        """A green context has only some."""
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        return int(check(cu.cuCtxGetDevResource(check(cu.cuCtxGetCurrent()), kind)).sm.smCount)

    def stream(self) -> int:
        """Torch's current stream, without the cost of a Stream object."""
        return torch._C._cuda_getCurrentRawStream(self.index)


get_device = functools.cache(Device)


def capture_id(stream: int) -> int | None:
    """Identifies the graph capture that the stream is in, if any. The default stream has none."""
    if not (stream and check(cu.cuStreamIsCapturing(stream))):
        return None
    return int(check(cu.cuStreamGetCaptureInfo(stream))[1])


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Allows set-up work on other streams while this thread captures a graph."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        check(cu.cuThreadExchangeStreamCaptureMode(previous))


class Kernel:
    """A function loaded on the current device."""

    def __init__(self, module: Any, name: str, threads: int, shared_bytes: int = 0) -> None:
        self.function = check(cu.cuModuleGetFunction(module, name.encode()))
        self.device = int(check(cu.cuCtxGetDevice()))
        self.threads, self.shared_bytes = threads, shared_bytes
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(self.function, limit, shared_bytes))

    def configure(
        self, blocks: int, *, overlaps_launch: bool = False, threads: int = 0, cluster: int = 1
    ) -> Any:
        """With `overlaps_launch` it may start early, and waits for the kernel before by itself."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads or self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        if attributes := _attributes(overlaps_launch, cluster):
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def resident_clusters(self, cluster_size: int) -> int:
        return int(
            check(cu.cuOccupancyMaxActiveClusters(self.function, self.configure(cluster_size)))
        )


@functools.cache
def _attributes(overlaps_launch: bool, cluster: int) -> list[Any]:
    overlap, size, names = cu.CUlaunchAttribute(), cu.CUlaunchAttribute(), cu.CUlaunchAttributeID
    overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    size.id, extent = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, size.value.clusterDim
    extent.x, extent.y, extent.z = cluster, 1, 1
    return [overlap] * overlaps_launch + [size] * (cluster > 1)


def load_module(cubin: bytes) -> Any:
    with beside_capture():
        return check(cu.cuModuleLoadData(cubin))
