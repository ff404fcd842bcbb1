"""A device's side streams, and the order of rounds across the user's streams."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver as cu

from .driver import Device, beside_capture, capture_id, check


class Streams:
    """Shared by all groups on a device. Torch's pooled streams could be the user's own."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.turn = threading.Lock()  # held by the thread that is making a call
        self._event = new_event()
        self.last: dict[int | None, int] = {}
        self.copies = self.new_stream()
        self._set_up = self.new_stream()
        self._set_up_in_torch = torch.cuda.get_stream_from_external(self._set_up, device.index)

    @functools.cached_property
    def network(self) -> int:
        """For NCCL's transfers, which run beside the copies within a host."""
        return self.new_stream()

    def new_stream(self) -> int:
        highest = check(cu.cuCtxGetStreamPriorityRange())[1]
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(check(cu.cuStreamCreateWithPriority(flags, highest)))

    def using(self, stream: int) -> contextlib.AbstractContextManager[Any]:
        """Makes it torch's current stream."""
        return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, self.device.index))

    def follow(self, follower: int, leader: int) -> None:
        """What `follower` gets from now on waits for all that `leader` has got so far."""
        if follower != leader:
            check(cu.cuEventRecord(self._event, leader))
            check(cu.cuStreamWaitEvent(follower, self._event, 0))

    def take_turn(self, stream: int, capture: int | None) -> None:
        """Orders a round after the one issued before it, eagerly or in the same capture."""
        previous = self.last.get(capture)
        if previous == stream:
            return
        if previous is None:
            self.last = {key: value for key, value in self.last.items() if key is None}
        elif capture_id(previous) == capture:
            self.follow(stream, previous)
        self.last[capture] = stream

    def upload(self, content: bytes | bytearray) -> torch.Tensor:
        """Returns once the bytes are on the device, also while the user captures a graph."""
        host = torch.frombuffer(bytearray(content or b"\0"), dtype=torch.uint8)
        with beside_capture(), self._set_up_in_torch:
            return host.to(self._set_up_in_torch.device)

    def delay_uploads(self, stream: int) -> None:
        self.follow(self._set_up, stream)

    def record(self, enqueue: Callable[[int], None]) -> "Graph":
        """Captures what `enqueue` puts on the stream that it is given."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuStreamBeginCapture(self._set_up, mode))
        try:
            enqueue(self._set_up)
        finally:
            graph = check(cu.cuStreamEndCapture(self._set_up))
        try:
            return Graph(check(cu.cuGraphInstantiate(graph, 0)))
        finally:
            check(cu.cuGraphDestroy(graph))


class Graph:
    def __init__(self, executable: Any) -> None:
        self._executable = executable

    def replay(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._executable, stream))

    def destroy(self) -> None:
        """Replays that are under way still finish."""
        check(cu.cuGraphExecDestroy(self._executable))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


get_streams = functools.cache(Streams)
