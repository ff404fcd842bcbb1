"""Rigs: one rank of a larger group, on one GPU. Only the transport differs from the real thing.

The peers are the rank's mirror image. docs/performance.md says what each rig can and cannot show.
"""

import collections
import contextlib
import copy
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from unittest import mock

import torch
from cuda.bindings import driver as cu

from ...comm.agreement import Agreement
from ...comm.device import flag_offset
from ...comm.mapped import (
    ONES_BYTES,
    MappedRound,
    MappedTransport,
    copy_rows,
    entered_offset,
    raise_flags,
)
from ...comm.transport import DATA_OFFSET
from ...cuda import round_kernels
from ...cuda.arguments import AddArguments, Push, Sum
from ...cuda.driver import Device, check, get_device
from ...cuda.launch import Launch
from ...cuda.sm_limit import limit_sms
from ...cuda.streams import get_streams, new_event
from ...launch import SingleWorld
from ...runtime import fused
from ...runtime.group import Group
from ...runtime.link import measure_link
from ...runtime.runtime import Runtime
from ...schedules.cost import NVLINK
from ...schedules.program import Chunk, Program
from ...spec.frame import Frame, Slots
from ...spec.scaled_rows import Shard, copy_shard
from .timing import Effort, compare

SCALED_SMS = 16
_TIMEOUT = 10
_FIRST_SIGNAL = 4096  # a control word beyond those that programs use


class _MirrorWorld(SingleWorld):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def exchange(self, payload: bytes, timeout: float) -> list[bytes]:
        return [payload] * self.size


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class Peers(Protocol):
    def contents_of(self, program: Program, chunk: Chunk) -> torch.Tensor | None:
        """What another rank would send, or None if it does not matter."""


class RigTransport(MappedTransport):
    peers: Peers | None = None
    inbox_bytes = 0  # the low-latency kernel's stores cannot be slowed down to a link's pace

    def __init__(self, gpu: Device, ranks: int) -> None:
        super().__init__(Agreement(_MirrorWorld(ranks), _TIMEOUT, one_host=False), gpu, gpu.sms)

    def connect(self) -> None:
        self.reserve(0)
        self.ones = _pinned(ONES_BYTES).fill_(1)  # a copy within the GPU would need an SM
        control = self.new_control()
        for peer in range(1, self.size):
            control.announcements[peer] = self.announcement_at(peer)
        self.install(control)

    def base_of(self, rank: int) -> int:
        return self.window.base

    def announcement_at(self, rank: int) -> int:
        return self.window.base + entered_offset(rank)

    def drain(self) -> None:
        """Synchronising the device does not cover a green context's streams."""
        torch.cuda.current_stream().synchronize()

    @abstractmethod
    def open(self, program: Program, dtype: torch.dtype) -> "RigRound": ...


class RigRound(MappedRound):
    """A `bare` round, for the baselines, runs eagerly with no kernels or flags: events order it."""

    transport: RigTransport

    def __init__(self, transport: RigTransport, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        self.mirror = {chunk.step: chunk for chunk in program.arrivals if chunk.travels}
        self.bare = False
        self._events: dict[int, Any] = collections.defaultdict(new_event)
        # A graph would replay these copies. The eager call before its capture has made them.
        if transport.peers and not torch.cuda.is_current_stream_capturing():
            for chunk in self.mirror.values():
                if (contents := transport.peers.contents_of(program, chunk)) is not None:
                    self.view(chunk).copy_(contents)

    def landing_stream(self, stream: int) -> int:
        """Where the mirror image of a copy on that stream arrives."""
        return stream

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        if not self.bare:
            super().begin(frame, shard)
            return
        self.stream = self.transport.gpu.stream()
        if shard is not None and self.program.staged is not None:
            copy_shard(frame, self.view(self.program.staged), shard)

    def send_copies(self, frame: Frame) -> None:
        if not self.bare:
            super().send_copies(frame)
        elif copies := self.program.copies:
            self.enqueue_copies(copies, self.fork())

    def signal(self, chunks: Sequence[Chunk], stream: int) -> None:
        stream = self.landing_stream(stream)
        if not self.bare:
            super().signal([self.mirror[chunk.step] for chunk in chunks], stream)
            return
        for chunk in chunks:
            check(cu.cuEventRecord(self._events[chunk.step], stream))

    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        if not self.bare:
            super().wait(frame, chunks)
        elif steps := [chunk.step for chunk in chunks if chunk.travels]:
            check(cu.cuStreamWaitEvent(self.stream, self._events[max(steps)], 0))

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        if self.bare:
            frame.add(self.join)
        else:
            super().finish(frame, outputs)

    def only_transfer(self) -> None:
        self.enqueue_copies(self.program.departures, self.transport.gpu.stream())


class Loopback(RigTransport):
    """One rank on all SMs, with a free link: what it sends lands in its own memory as the mirror
    image. That is what its peers would send, if all blocks of all ranks' matrices are alike.
    """

    name, mirrors = "the loopback rig", True
    inbox_bytes = MappedTransport.inbox_bytes
    copies_run_beside_kernels = False  # within a GPU they need SMs

    def outbox_at(self, rank: int, part_bytes: int) -> int:
        return self.window.start + -rank % self.size * part_bytes

    def _landing(self, chunk: Chunk) -> Chunk:
        return chunk if chunk.rank == self.rank else self._mirror[chunk.step]

    def address_of(self, chunk: Chunk, element_size: int) -> int:
        return super().address_of(self._landing(chunk), element_size)

    def flag_of(self, chunk: Chunk) -> int:
        return super().flag_of(self._landing(chunk))

    def open(self, program: Program, dtype: torch.dtype) -> RigRound:
        self.prepared.clear()  # where a mirror image lands depends on the sizes
        round = _LoopbackRound(self, program, dtype)
        self._mirror = round.mirror
        return round


class _LoopbackRound(RigRound):
    def carry(self, source: int, source_pitch: int, chunk: Chunk, stream: int) -> None:
        super().carry(source, source_pitch, self.mirror[chunk.step], stream)


class Paced(RigTransport):
    """The peers' shards are in place. Each flag rises after a copy from host memory that lasts as
    long as the chunk would on NVLink.
    """

    name = "the paced rig"
    _BALLAST_BYTES = 64 << 20

    def __init__(self, gpu: Device, ranks: int) -> None:
        super().__init__(gpu, ranks)
        self._source = _pinned(self._BALLAST_BYTES)
        self._sink = torch.empty_like(self._source, device=self.device)
        by_kernel = self._storing_kernel()
        ballasts = {
            "copy": lambda _: self._sink.copy_(self._source, non_blocking=True),
            "stores": lambda _: by_kernel(),
        }
        timings = compare(ballasts, self.device, Effort(4, 1, rounds=3))
        self._scale = self._BALLAST_BYTES / timings["copy"].seconds / NVLINK.bandwidth
        self._store_scale = self._BALLAST_BYTES / timings["stores"].seconds / NVLINK.store_bandwidth

    def _storing_kernel(self) -> Launch:
        """Writes all the ballast to host memory as fast as SMs can, with no flags or fences."""
        vectors, piece = self._BALLAST_BYTES // 16, 1024
        source = Sum(self._sink.data_ptr(), sources=1, rows=1, columns=8 * vectors)
        source.vectors_per_row, source.pieces, source.piece_vectors = (
            vectors,
            vectors // piece,
            piece,
        )
        launch = Launch(fields := AddArguments(source))
        launch.place(fields.result, self._source.view(torch.bfloat16))
        fields.epilogue.alpha = 1
        kernel = round_kernels.load(self.gpu, "bfloat16").add
        return launch.configure(kernel, self.gpu.sms)

    def ballast_for(self, push: Push) -> Push:
        """Stores to host memory that last as long as the push's own would on NVLink."""
        ballast, scale = Push.from_buffer_copy(push), self._store_scale
        ballast.target = self._source.data_ptr()
        ballast.vectors = ballast.vectors_per_row = math.ceil(push.vectors * scale)
        ballast.piece_vectors = 8 * math.ceil(push.piece_vectors * scale / 8)
        return ballast

    def take_as_long_as(self, size: int, stream: int) -> None:
        size = max(16, round(size * self._scale / 16) * 16)
        for start in range(0, size, self._BALLAST_BYTES):
            part = min(self._BALLAST_BYTES, size - start)
            copy_rows(self._sink.data_ptr(), 0, self._source.data_ptr(), 0, 1, part, stream)

    def open(self, program: Program, dtype: torch.dtype) -> RigRound:
        return _PacedRound(self, program, dtype)


class _PacedRound(RigRound):
    transport: Paced

    def carry(self, source: int, source_pitch: int, chunk: Chunk, stream: int) -> None:
        self.transport.take_as_long_as(chunk.box.area * self.dtype.itemsize, stream)


_describe_pushes = fused.describe_pushes


def _paced_pushes(round: _PacedRound, ctas: int, first_counter: int) -> list[Push]:
    """The kernel does all of the real work, onto the shard itself, and the ballast's too."""
    pushes = []
    real = _describe_pushes(round, ctas, first_counter)
    for chunk, push in zip(round.program.copies, real, strict=True):
        push.flag = round.transport.flag_of(round.mirror[chunk.step])
        pushes += [round.transport.ballast_for(push), push]
    return pushes


class Scaled(RigTransport):
    """A few SMs and PCIe stand for a whole GPU and NVLink. What the rank sends goes to host memory,
    and what it receives comes from there.
    """

    name = "the scaled rig"

    def __init__(self, gpu: Device, ranks: int) -> None:
        self._outboxes: list[torch.Tensor] = []  # prepared rounds point into the older ones
        self.inboxes = weakref.WeakValueDictionary[object, torch.Tensor]()
        super().__init__(gpu, ranks)
        self.incoming, self.signals = self.streams.new_stream(), self.streams.new_stream()

    def _grow(self, needed: int) -> None:
        super()._grow(needed)
        if not self._outboxes or len(self._outboxes[-1]) < self.capacity:
            self._outboxes.append(_pinned(1 << (self.capacity - 1).bit_length()))

    def base_of(self, rank: int) -> int:
        return self.window.base if rank == self.rank else self._outboxes[-1].data_ptr()

    def flag_of(self, chunk: Chunk) -> int:
        if chunk.rank == self.rank:
            return super().flag_of(chunk)
        return self.window.base + flag_offset(_FIRST_SIGNAL + chunk.step)

    def open(self, program: Program, dtype: torch.dtype) -> RigRound:
        return _ScaledRound(self, program, dtype)


class _ScaledRound(RigRound):
    transport: Scaled

    def __init__(self, transport: Scaled, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        size = DATA_OFFSET + program.elements * dtype.itemsize
        key = program.arrivals, dtype
        if torch.cuda.is_current_stream_capturing():
            self._inbox = transport.inboxes[key]
        else:
            self._inbox = transport.inboxes[key] = _pinned(size).copy_(transport.memory[:size])
            transport.memory[DATA_OFFSET:size].fill_(0xFF)  # NaN, until the chunk has really come
        self._receiving = False
        self._stored = program.departures[0 if program.pushed else len(program.copies) :]
        self._kernel_sends = False

    def _start_receiving(self, after: int) -> None:
        self.transport.streams.follow(self.transport.incoming, after)
        self._receiving = True

    def _finish_receiving(self, before: int) -> None:
        if self._receiving:
            self.transport.streams.follow(before, self.transport.incoming)
            self._receiving = False

    def _receive(self, chunk: Chunk) -> None:
        size = self.dtype.itemsize
        source = self._inbox.data_ptr() + DATA_OFFSET + chunk.offset * size
        super().carry(source, chunk.buffer.pitch * size, chunk, self.transport.incoming)

    def landing_stream(self, stream: int) -> int:
        return self.transport.incoming

    def carry(self, source: int, source_pitch: int, chunk: Chunk, stream: int) -> None:
        """The peer's copy starts when this rank's does."""
        self._start_receiving(stream)
        super().carry(source, source_pitch, chunk, stream)
        self._receive(self.mirror[chunk.step])

    def enqueue_copies(self, copies: Sequence[Chunk], stream: int) -> None:
        super().enqueue_copies(copies, stream)
        self._finish_receiving(stream)

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        self._kernel_sends = self.words > len(self.program.arrivals)  # only it has counters
        if self._kernel_sends:  # the signals are cleared with the flags
            self.words = _FIRST_SIGNAL + max(self.mirror) + 1
        super().begin(frame, shard)
        if self._kernel_sends:
            frame.add(lambda _: self._start_receiving(self.stream))

    def _receive_stored(self, _: Slots) -> None:
        """What the peer's kernel stores comes while this rank's does, and is flagged with it."""
        transport, signals = self.transport, self.transport.signals
        for chunk in self._stored:
            self._receive(arrival := self.mirror[chunk.step])
            transport.streams.follow(signals, transport.incoming)
            check(cu.cuStreamWaitValue32(signals, transport.flag_of(chunk), 1, 0))
            raise_flags([transport.flag_of(arrival)], signals)
        if self._stored:
            self._receiving = True
            transport.streams.follow(transport.incoming, signals)

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        if self._kernel_sends:
            frame.add(self._receive_stored)
        super().finish(frame, outputs)
        frame.add(lambda _: self._finish_receiving(self.stream))

    def release(self) -> None:
        super().release()
        del self._inbox


_TRANSPORTS: dict[str, Callable[[Device, int], RigTransport]] = {
    "scaled": Scaled,
    "paced": Paced,
    "loopback": Loopback,
}


@contextlib.contextmanager
def _few_sms(gpu: Device) -> Iterator[Device]:
    """Makes a green context current, so that all work in the block runs on its SMs."""
    whole = check(
        cu.cuDeviceGetDevResource(gpu.index, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    )
    part = check(cu.cuDevSmResourceSplitByCount(1, whole, 0, SCALED_SMS))[0][0]
    description = check(cu.cuDevResourceGenerateDesc([part], 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = check(cu.cuGreenCtxCreate(description, gpu.index, flags))
    few = copy.copy(gpu)
    few.sms = part.sm.smCount
    check(cu.cuCtxPushCurrent(check(cu.cuCtxFromGreenCtx(green))))
    try:
        yield few
    finally:
        check(cu.cuCtxPopCurrent())


@contextlib.contextmanager
def open_rig(name: str, ranks: int, backend: str | None) -> Iterator[Group]:
    """Work in the block runs on the rig's own stream."""
    with contextlib.ExitStack() as stack:
        gpu = get_device(torch.cuda.current_device())
        stack.enter_context(gpu.current())
        if name == "scaled":
            gpu = stack.enter_context(_few_sms(gpu))
            stack.enter_context(limit_sms(gpu.sms))  # for the local GEMMs
        elif name == "paced":
            stack.enter_context(mock.patch.object(fused, "describe_pushes", _paced_pushes))
        streams = get_streams(gpu)
        stack.enter_context(streams.using(streams.new_stream()))
        transport = _TRANSPORTS[name](gpu, ranks)
        transport.connect()
        best = "hopper" if gpu.is_hopper else "portable"
        stores = name == "scaled" and gpu.is_hopper
        link = NVLINK if name == "loopback" else measure_link(transport, stores=stores)
        runtime = Runtime(transport, link, backend or best, named=bool(backend))
        yield stack.enter_context(Group(runtime))
