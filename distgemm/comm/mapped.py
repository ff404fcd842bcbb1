"""Rounds among ranks that can write each other's memory: copy engines and flags."""

import functools
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu

from ..cuda import arguments, routes
from ..cuda.driver import Device, check
from ..cuda.launch import Launch
from ..cuda.streams import Graph
from ..schedules.inbox import HALF_BYTES
from ..schedules.program import Chunk, Program
from ..spec.frame import Frame, Slots, locate
from .agreement import Agreement
from .device import DeviceRound, DeviceTransport, flag_offset
from .transport import DATA_OFFSET

ONES_BYTES = 128
_VACANT = 0xFFA5_7FB3  # as in kernels/inbox.cuh


def copy_rows(
    target: int,
    target_pitch: int,
    source: int,
    source_pitch: int,
    rows: int,
    width: int,
    stream: int,
) -> None:
    """All sizes but `rows` are in bytes."""
    if rows == 1 or target_pitch == source_pitch == width:
        check(cu.cuMemcpyAsync(target, source, rows * width, stream))
        return
    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    copy.srcDevice, copy.srcPitch = source, source_pitch
    copy.dstDevice, copy.dstPitch = target, target_pitch
    copy.WidthInBytes, copy.Height = width, rows
    check(cu.cuMemcpy2DAsync(copy, stream))


def raise_flags(addresses: Sequence[int], stream: int) -> None:
    """By default the driver puts a system-wide fence between the stream's copies and a write."""
    if len(addresses) == 1:
        check(cu.cuStreamWriteValue32(stream, addresses[0], 1, 0))
        return
    writes = [cu.CUstreamBatchMemOpParams() for _ in addresses]
    for write, address in zip(writes, addresses, strict=True):
        write.writeValue.operation = cu.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WRITE_VALUE_32
        write.writeValue.address, write.writeValue.value = address, 1
    check(cu.cuStreamBatchMemOp(stream, len(writes), writes, 0))


class MappedTransport(DeviceTransport):
    copies_run_beside_kernels = True
    inbox_bytes = 2 * HALF_BYTES
    ones: torch.Tensor  # ONES_BYTES that are not zero, where a copy engine can read them

    def __init__(self, agreement: Agreement, gpu: Device, sms: int) -> None:
        super().__init__(agreement, gpu, sms)
        self._wait_tables: dict[tuple[tuple[int | None, int], ...], torch.Tensor] = {}
        # What has been worked out for a template, and holds for every size.
        self.prepared = weakref.WeakKeyDictionary[Program, dict[object, Any]]()

    def waits_for(self, chunks: Sequence[Chunk]) -> arguments.WaitArguments:
        """Flags do not depend on sizes, so there are few such tables, and they are kept."""
        waits = tuple((c.flag, c.sender) for c in chunks if c.travels and self.maps(c.sender))
        if waits not in self._wait_tables:
            table = b"".join(bytes(arguments.Wait(*wait)) for wait in waits)
            self._wait_tables[waits] = self.streams.upload(table)
        address = self._wait_tables[waits].data_ptr()
        return arguments.WaitArguments(self.window.base, address, len(waits))

    def maps(self, rank: int) -> bool:
        """Whether the two ranks have each other's memory."""
        return True

    @abstractmethod
    def base_of(self, rank: int) -> int:
        """Where that rank's memory is mapped here."""

    def announcement_at(self, rank: int) -> int:
        return self.base_of(rank) + entered_offset(self.rank)

    def outbox_at(self, rank: int, part_bytes: int) -> int:
        return self.base_of(rank) - self.inbox_bytes + self.rank * part_bytes

    def install(self, control: arguments.Control) -> None:
        start, words = self.window.start, self.inbox_bytes // 4
        check(cu.cuMemsetD32Async(start, _VACANT, words, self.gpu.stream()))
        # For the matrix that the low-latency kernel sends or gathers.
        with torch.inference_mode(False):
            self.scratch = torch.empty(self.inbox_bytes // 2, dtype=torch.uint8, device=self.device)
        super().install(control)

    def _free(self) -> None:
        self.scratch = torch.empty(0)
        super()._free()

    def describe_inboxes(self, fields: arguments.ExchangeArguments) -> None:
        fields.control, fields.inbox = self.window.base, self.window.start
        fields.half_bytes, ranks = HALF_BYTES, range(self.size)
        fields.outboxes[: self.size] = [self.outbox_at(rank, fields.part_bytes) for rank in ranks]
        fields.announcements[: self.size] = [*map(self.announcement_at, ranks)]

    def address_of(self, chunk: Chunk, element_size: int) -> int:
        return self.base_of(chunk.rank) + DATA_OFFSET + chunk.offset * element_size

    def flag_of(self, chunk: Chunk) -> int:
        return self.base_of(chunk.rank) + flag_offset(chunk.flag)

    def copy_flag(self, address: int, stream: int) -> None:
        """Raises a flag by a copy. A second row, to unused memory, keeps it on a copy engine."""
        copy_rows(address, DATA_OFFSET // 2, self.ones.data_ptr(), ONES_BYTES // 2, 2, 4, stream)

    def open(self, program: Program, dtype: torch.dtype) -> "MappedRound":
        return MappedRound(self, program, dtype)


def entered_offset(rank: int) -> int:
    return arguments.Control.entered.offset + 16 * rank


class MappedRound(DeviceRound):
    transport: MappedTransport

    def __init__(self, transport: MappedTransport, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        self._graph: Graph | None = None
        self._sent_before = False
        self._forked = False
        self.prepared = transport.prepared.setdefault(program.template, {})
        if "arrivals" not in self.prepared:
            self.prepared["arrivals"] = transport.waits_for(program.template.arrivals)
        self.last_kernel.argument.arrivals = self.prepared["arrivals"]

    @functools.cached_property
    def _ended_batches(self) -> dict[int, list[Chunk]]:
        return self.program.batches_by_last_step()

    def fork(self) -> int:
        """The stream for copies, once it has caught up with the round's."""
        transport = self.transport
        if not (self.program.overlaps and transport.copies_run_beside_kernels):
            return self.stream
        transport.streams.follow(transport.streams.copies, self.stream)
        self._forked = True
        return transport.streams.copies

    def carry(self, source: int, source_pitch: int, chunk: Chunk, stream: int) -> None:
        size, box = self.dtype.itemsize, chunk.box
        target, pitch = self.transport.address_of(chunk, size), chunk.buffer.pitch * size
        copy_rows(target, pitch, source, source_pitch, box.rows, box.columns * size, stream)

    def signal(self, chunks: Sequence[Chunk], stream: int) -> None:
        flags = [self.transport.flag_of(chunk) for chunk in chunks]
        # In a graph that has kernels too, a stream write costs a trip to another engine.
        if len(flags) == 1 and self.capture is not None:
            self.transport.copy_flag(flags[0], stream)
        else:
            raise_flags(flags, stream)

    def send(self, frame: Frame, source: torch.Tensor, chunk: Chunk) -> None:
        (slot, offset), batch = locate(source), self._ended_batches.get(chunk.step)

        def send(slots: Slots) -> None:
            address, stream = offset + (0 if slot is None else slots[slot].data_ptr()), self.fork()
            self.carry(address, source.stride(0) * self.dtype.itemsize, chunk, stream)
            if batch:
                self.signal(batch, stream)

        frame.add(send)

    def send_chosen(
        self, frame: Frame, source: torch.Tensor, chosen: torch.Tensor, chunk: Chunk
    ) -> None:
        self.store_chosen(frame, source, chosen, chunk, self._ended_batches.get(chunk.step, []))

    def store_chosen(
        self,
        frame: Frame,
        source: torch.Tensor,
        chosen: torch.Tensor,
        chunk: Chunk,
        batch: Sequence[Chunk],
    ) -> None:
        """A kernel on the round's own stream stores them, and ends before the flags rise."""
        size = self.dtype.itemsize
        target = self.transport.address_of(chunk, size), chunk.buffer.pitch * size
        frame.call(routes.copy_chosen, source, chosen, *target)
        if batch:
            flags = [self.transport.flag_of(each) for each in batch]
            frame.add(lambda _: raise_flags(flags, self.stream))

    def enqueue_copies(self, copies: Sequence[Chunk], stream: int) -> None:
        staged, size = self.program.staged, self.dtype.itemsize
        assert staged is not None
        for batch in self.program.batches(copies):
            for chunk in batch:
                source = self.transport.address_of(staged._replace(box=chunk.box), size)
                self.carry(source, staged.buffer.pitch * size, chunk, stream)
            self.signal(batch, stream)

    def send_copies(self, frame: Frame) -> None:
        if copies := self.program.copies:
            frame.add(lambda _: self._send_copies(copies))

    def _send_copies(self, copies: Sequence[Chunk]) -> None:
        """They use only the group's addresses, so from the second time on a graph replays them."""
        if self.capture is not None or not self._sent_before:
            self._sent_before = True
            self.enqueue_copies(copies, self.fork())
            return
        if self._graph is None:
            self._graph = self.transport.streams.record(lambda on: self.enqueue_copies(copies, on))
        self._graph.replay(self.fork())

    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        if (flags := self.transport.waits_for(chunks)).count:
            frame.add(Launch(flags).configure(self.kernels.wait, 1))

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        super().finish(frame, outputs)
        frame.add(self.join)

    def join(self, _: Slots) -> None:
        """The next round overwrites what the copies read."""
        if self._forked:
            self.transport.streams.follow(self.stream, self.transport.streams.copies)
            self._forked = False

    def release(self) -> None:
        super().release()
        if self._graph is not None:
            self._graph.destroy()
            self._graph = None
