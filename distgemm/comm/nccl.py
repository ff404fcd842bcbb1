"""Ranks that cannot map each other's memory: each step is an NCCL send and receive."""

import collections
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from nccl.bindings import nccl

from ..cuda import arguments
from ..cuda.driver import Device, check
from ..cuda.streams import new_event
from ..schedules.cost import NCCL_SMS
from ..schedules.program import Chunk, Program
from ..spec.frame import Frame
from ..spec.scaled_rows import Shard
from .agreement import FAILURE_WORD, FIRST_RUNNING_WORD, Agreement
from .communicator import Communicator
from .device import DeviceRound, DeviceTransport
from .failure import UNKNOWN_RANK, Cause

_BYTES = int(nccl.DataType.Uint8)
_WATCH_INTERVAL = 0.1


class NcclTransport(DeviceTransport):
    name = "nccl"

    def __init__(self, agreement: Agreement, gpu: Device, sms: int) -> None:
        super().__init__(agreement, gpu, sms)
        self._sms_beside_nccl = max(1, min(sms, gpu.sms - NCCL_SMS))
        self._events: list[Any] = []
        self._closed = threading.Event()

    def connect(self) -> None:
        self.reserve(0)
        control = self.new_control()
        control.running = self.board_word(FIRST_RUNNING_WORD + self.rank)
        self.install(control)
        self.communicator = Communicator(self.agreement, self.gpu, max_ctas=NCCL_SMS)
        threading.Thread(target=self._watch, name="distgemm-watchdog", daemon=True).start()

    @property
    def sms(self) -> int:
        return min(super().sms, self._sms_beside_nccl)

    def event(self, index: int) -> Any:
        while index >= len(self._events):
            self._events.append(new_event())
        return self._events[index]

    def _watch(self) -> None:
        """NCCL's kernels have no deadline. The round's kernels report progress, in replays too."""
        words, seen, since = self.agreement.words, 0, time.monotonic()
        while not self._closed.wait(_WATCH_INTERVAL):
            running = words[FIRST_RUNNING_WORD + self.rank]  # ranks on one host share the board
            if running != seen:
                seen, since = running, time.monotonic()
            elif running and time.monotonic() - since > self.agreement.timeout:
                self.agreement.poison(Cause.TIMED_OUT, UNKNOWN_RANK, call=running >> 32)
            if words[FAILURE_WORD]:
                self.communicator.leave(abort=True)
                return

    def open(self, program: Program, dtype: torch.dtype) -> "NcclRound":
        return NcclRound(self, program, dtype)

    def close(self) -> None:
        self._closed.set()
        if hasattr(self, "communicator") and not self.captured:
            self.communicator.leave(abort=self.agreement.words[FAILURE_WORD] != 0)
        while self._events:
            check(cu.cuEventDestroy(self._events.pop()))
        super().close()


class NcclRound(DeviceRound):
    """Steps go onto the side stream in order, each as soon as its outgoing chunk is known."""

    transport: NcclTransport

    def __init__(self, transport: NcclTransport, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        self.last_kernel.argument.nccl_ranks = transport.size
        self._incoming = sorted((c for c in program.arrivals if c.travels), key=lambda c: c.step)
        self._side = transport.streams.copies
        self._in_flight: list[torch.Tensor] = []

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        super().begin(frame, shard)
        frame.call(self._begin)

    def _begin(self) -> None:
        self._unposted = collections.deque(self._incoming)
        self.transport.streams.follow(self._side, self.stream)

    def send(self, frame: Frame, source: torch.Tensor, chunk: Chunk) -> None:
        frame.call(functools.partial(self._send, chunk), source)

    def _send(self, chunk: Chunk, source: torch.Tensor) -> None:
        self._post_until(chunk.step - 1)
        source = source.contiguous()
        self._in_flight.append(source)
        self.transport.streams.follow(self._side, self.stream)
        self._post(chunk.step, (source, chunk.rank))

    def _post_until(self, step: int) -> None:
        while self._unposted and self._unposted[0].step <= step:
            self._post(self._unposted[0].step, None)

    def _post(self, step: int, outgoing: tuple[torch.Tensor, int] | None) -> None:
        streams, side = self.transport.streams, self._side
        chunk = (
            self._unposted.popleft() if self._unposted and self._unposted[0].step == step else None
        )
        if chunk is not None:
            landing = target = self.view(chunk)
            if not target.is_contiguous():
                landing = target.new_empty(target.shape)
                self._in_flight.append(landing)
                streams.follow(side, self.stream)  # its memory may have just been in use there
        with self.transport.communicator.calls() as handle:
            if outgoing is not None:
                source, receiver = outgoing
                nccl.send(source.data_ptr(), source.nbytes, _BYTES, receiver, handle, side)
            if chunk is not None:
                nccl.recv(landing.data_ptr(), landing.nbytes, _BYTES, chunk.sender, handle, side)
        if chunk is not None:
            if landing is not target:
                with streams.using(side):
                    target.copy_(landing)
            check(cu.cuEventRecord(self._event_of(chunk), side))

    def _event_of(self, chunk: Chunk) -> Any:
        assert chunk.flag is not None
        return self.transport.event(chunk.flag)

    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        if remote := [chunk for chunk in chunks if chunk.travels]:
            frame.call(functools.partial(self._wait, max(remote, key=lambda chunk: chunk.step)))

    def _wait(self, chunk: Chunk) -> None:
        self._post_until(chunk.step)
        check(cu.cuStreamWaitEvent(self.stream, self._event_of(chunk), 0))

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        self.wait(frame, self._incoming)
        frame.call(self._compare_plans)
        super().finish(frame, outputs)

    def _compare_plans(self) -> None:
        base = self.transport.window.base
        plan, plans = base + arguments.Control.plan.offset, base + arguments.Control.entered.offset
        with self.transport.communicator.calls() as handle:
            nccl.all_gather(plan, plans, 4, _BYTES, handle, self._side)
        self.transport.streams.follow(self.stream, self._side)
        self._in_flight.clear()
