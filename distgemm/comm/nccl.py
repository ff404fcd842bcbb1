"""Ranks that cannot all map each other's memory: chunks for the others are NCCL sends.

NCCL is only ever given the group's own memory. In a graph it registers whatever buffer it can
export, such as torch's expandable segments. If only one end of a transfer does, the two ends
disagree on the protocol, and hang or deliver stale data.
"""

import collections
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from nccl.bindings import nccl

from ..cuda import arguments
from ..cuda.driver import Device, beside_capture, check
from ..cuda.streams import new_event
from ..schedules.cost import NCCL_SMS
from ..schedules.program import Chunk, Program
from ..spec.frame import Frame
from ..spec.scaled_rows import Shard
from . import vmm
from .agreement import FAILURE_WORD, FIRST_RUNNING_WORD, Agreement
from .communicator import Communicator, leave
from .failure import UNKNOWN_RANK, Cause
from .mapped import MappedRound
from .peer import PeerTransport
from .transport import Round

_BYTES = int(nccl.DataType.Uint8)
_TYPES = {
    torch.bfloat16: int(nccl.DataType.Bfloat16),
    torch.float16: int(nccl.DataType.Float16),
    torch.float32: int(nccl.DataType.Float32),
}
_HEADER_BYTES = 16  # at the start of a control block, with its poison and its plan
_STAGING_ALIGNMENT = 512
_WATCH_INTERVAL = 0.1


class NcclTransport(PeerTransport):
    inbox_bytes = 0

    def __init__(
        self, agreement: Agreement, gpu: Device, sms: int, neighbours: Sequence[int] | None
    ) -> None:
        super().__init__(agreement, gpu, sms, neighbours)
        self.name = "nccl" if neighbours is None else "peer memory and nccl"
        self.communicators: list[Communicator] = []  # beside a GEMM, and with the GPU to itself
        self.events = collections.defaultdict[tuple[str, int], Any](new_event)
        self._sms_beside_nccl = max(1, min(sms, gpu.sms - NCCL_SMS))
        self._staging = vmm.Window(gpu, self.window.span, 0)
        self._staged_bytes = torch.empty(0)
        self._closed = threading.Event()

    def connect(self) -> None:
        control = self.map_peers()
        control.running = self.board_word(FIRST_RUNNING_WORD + self.rank)
        self.install(control)
        for max_ctas in (NCCL_SMS, None):
            self.communicators.append(Communicator(self.agreement, self.gpu, max_ctas))
        threading.Thread(target=self._watch, name="distgemm-watchdog", daemon=True).start()

    @property
    def sms(self) -> int:
        return min(super().sms, self._sms_beside_nccl)

    def for_nccl(self, matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each matrix if NCCL may have it, or else room for a copy until the next step."""
        places, end = [], 0
        for matrix in matrices:
            in_window = 0 <= matrix.data_ptr() - self.window.base < self.capacity
            places.append(None if in_window and matrix.is_contiguous() else end)
            if places[-1] is not None:
                end += -(-matrix.nbytes // _STAGING_ALIGNMENT) * _STAGING_ALIGNMENT
        if end > len(self._staged_bytes):
            self._grow_staging(-(-end // vmm.GRANULARITY) * vmm.GRANULARITY - self._staging.mapped)
        return [
            matrix
            if start is None
            else self._staged_bytes[start : start + matrix.nbytes]
            .view(matrix.dtype)
            .view_as(matrix)
            for matrix, start in zip(matrices, places, strict=True)
        ]

    def _grow_staging(self, size: int) -> None:
        """It can be exported just if the window can, which is the other end of its transfers."""
        with beside_capture(), vmm.allocate(self.gpu, size, shareable=self._shares) as handle:
            self._staging.extend(handle, size)
            self._staged_bytes = self._staging.tensor()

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
                leave(self.communicators, abort=True)
                return

    def open(self, program: Program, dtype: torch.dtype) -> "NcclRound":
        return NcclRound(self, program, dtype)

    def close(self) -> None:
        self._closed.set()
        if not self.captured:
            leave(self.communicators, abort=self.agreement.words[FAILURE_WORD] != 0)
        while self.events:
            check(cu.cuEventDestroy(self.events.popitem()[1]))
        super().close()

    def _free(self) -> None:
        self._staged_bytes = torch.empty(0)
        self._staging.close()
        super()._free()


class NcclRound(MappedRound):
    """NCCL's steps go onto a stream of their own in order, each once its outgoing chunk is known.

    Chunks for mapped neighbours go by copy engine meanwhile, each with its own flag.
    """

    transport: NcclTransport

    def __init__(self, transport: NcclTransport, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        self.last_kernel.argument.nccl_ranks = transport.size
        incoming = (chunk for chunk in program.arrivals if not transport.maps(chunk.sender))
        self._incoming = sorted(incoming, key=lambda chunk: chunk.step)
        self._side = transport.streams.network

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        super().begin(frame, shard)
        frame.call(self._begin)

    def _begin(self) -> None:
        self._unposted = collections.deque(self._incoming)
        self._copied: list[int] = []  # the steps of the copies so far
        self.transport.streams.follow(self._side, self.stream)

    def send(self, frame: Frame, source: torch.Tensor, chunk: Chunk) -> None:
        frame.call(functools.partial(self._send, chunk, None), source)

    def send_chosen(
        self, frame: Frame, source: torch.Tensor, chosen: torch.Tensor, chunk: Chunk
    ) -> None:
        if not self.transport.maps(chunk.rank):
            self.send(frame, source, chunk)  # NCCL needs to know a transfer's size on the host
            return
        frame.call(self._post_until, chunk.step - 1)
        self.store_chosen(frame, source, chosen, chunk, [chunk])

    def send_copies(self, frame: Frame) -> None:
        Round.send_copies(self, frame)  # one by one, because NCCL's steps lie between them

    def relay(self, frame: Frame, held: Chunk, chunk: Chunk) -> None:
        relayed = held if held.travels else None
        frame.call(functools.partial(self._send, chunk, relayed), self.view(held))

    def _send(self, chunk: Chunk, relayed: Chunk | None, source: torch.Tensor) -> None:
        transport = self.transport
        self._post_until(chunk.step - 1)
        if not transport.maps(chunk.rank):
            transport.streams.follow(self._side, self.stream)
            self._post(chunk.step, (source, chunk.rank))
            return
        stream = self.fork()
        if relayed is not None:
            self._await("received", relayed.step, stream)
        self.carry(source.data_ptr(), source.stride(0) * source.itemsize, chunk, stream)
        self.signal([chunk], stream)
        self._record("copied", chunk.step, stream)
        self._copied.append(chunk.step)

    def _record(self, kind: str, step: int, stream: int) -> None:
        check(cu.cuEventRecord(self.transport.events[kind, step], stream))

    def _await(self, kind: str, step: int, stream: int) -> None:
        check(cu.cuStreamWaitEvent(stream, self.transport.events[kind, step], 0))

    def _post_until(self, step: int) -> None:
        while self._unposted and self._unposted[0].step <= step:
            self._post(self._unposted[0].step, None)

    def _post(self, step: int, outgoing: tuple[torch.Tensor, int] | None) -> None:
        transport, side, unposted = self.transport, self._side, self._unposted
        chunk = unposted.popleft() if unposted and unposted[0].step == step else None
        ends = [*(outgoing or ())[:1], *([] if chunk is None else [self.view(chunk)])]
        staged = transport.for_nccl(ends)
        if outgoing is not None:
            self._restage(staged[0], ends[0])
        with transport.communicators[0].calls() as handle:
            if outgoing is not None:
                nccl.send(staged[0].data_ptr(), ends[0].nbytes, _BYTES, outgoing[1], handle, side)
            if chunk is not None:
                nccl.recv(
                    staged[-1].data_ptr(), ends[-1].nbytes, _BYTES, chunk.sender, handle, side
                )
        if chunk is not None:
            self._restage(ends[-1], staged[-1])
            self._record("received", step, side)

    def _restage(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target is not source:
            with self.transport.streams.using(self._side):
                target.copy_(source)

    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        maps, arriving = self.transport.maps, [chunk for chunk in chunks if chunk.travels]
        received = [chunk.step for chunk in arriving if not maps(chunk.sender)]
        flagged = [chunk.step for chunk in arriving if maps(chunk.sender)]
        if arriving:
            frame.call(functools.partial(self._wait, received, flagged))
        if flagged:
            super().wait(frame, chunks)

    def _wait(self, received: list[int], flagged: list[int]) -> None:
        self._post_until(max(received + flagged))
        if received:
            self._await("received", max(received), self.stream)
        # A graph may run its branches in any order, and the neighbours wait for this rank too.
        last = max(flagged, default=None)
        if earlier := [step for step in self._copied if last is not None and step <= last]:
            self._await("copied", earlier[-1], self.stream)

    def all_gather(self, frame: Frame, slots: torch.Tensor) -> None:
        """NCCL's own collectives work in place, on a row of the group's memory for each rank."""
        own = slots[self.transport.rank]
        self._call(frame, nccl.all_gather, own.data_ptr(), slots.data_ptr(), own.nbytes, _BYTES)

    def reduce(self, frame: Frame, slots: torch.Tensor, *, scatters: bool) -> None:
        total = slots[self.transport.rank] if scatters else slots
        collective = nccl.reduce_scatter if scatters else nccl.all_reduce
        buffers = slots.data_ptr(), total.data_ptr()
        self._call(
            frame, collective, *buffers, total.numel(), _TYPES[self.dtype], int(nccl.RedOp.Sum)
        )

    def _call(self, frame: Frame, collective: Callable[..., None], *arguments: int) -> None:
        def call() -> None:
            with self.transport.communicators[1].calls() as handle:
                collective(*arguments, handle, self.stream)
            # Two communicators must not run at once.
            self.transport.streams.follow(self._side, self.stream)

        frame.call(call)

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        self.wait(frame, self._incoming)
        frame.call(self._compare_headers)
        frame.add(self.join)
        super().finish(frame, outputs)

    def _compare_headers(self) -> None:
        """They follow this rank's sends, and so tell of any wait that failed before those."""
        base = self.transport.window.base
        headers = base + arguments.Control.headers.offset
        with self.transport.communicators[0].calls() as handle:
            nccl.all_gather(base, headers, _HEADER_BYTES, _BYTES, handle, self._side)
        self.transport.streams.follow(self.stream, self._side)
