"""What an executor needs from a transport."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..schedules.program import Buffer, Chunk, Copy, Program
from ..spec.frame import Frame
from ..spec.scaled_rows import Shard
from .agreement import Agreement

if TYPE_CHECKING:
    from ..cuda.driver import Device

# Flags and other control words take the start of each rank's memory, and buffers the rest.
DATA_OFFSET = 1 << 20


class Transport(ABC):
    name: str
    memory: torch.Tensor  # this rank's, as bytes
    gpu: "Device | None" = None
    inbox_bytes = 0  # for the low-latency kernel, if it can run
    hosts: tuple[int, ...] = ()  # as in a Problem

    def __init__(self, agreement: Agreement, device: torch.device) -> None:
        self.agreement, self.device = agreement, device
        self.rank, self.size = agreement.rank, agreement.size
        self.capacity = 0
        self.turn = threading.Lock()  # held by the thread that is making a call

    @property
    @abstractmethod
    def sms(self) -> int:
        """How many SMs this rank's kernels may use."""

    @abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the rank's device current."""

    def reserve(self, data_bytes: int) -> None:
        """Makes room on every rank, or raises on every rank. All call with the same size."""
        if DATA_OFFSET + data_bytes > self.capacity:
            with self.current():
                self._grow(DATA_OFFSET + data_bytes)

    @abstractmethod
    def _grow(self, needed: int) -> None: ...

    @abstractmethod
    def open(self, program: Program, dtype: torch.dtype) -> "Round": ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """The device must be current."""

    @abstractmethod
    def drain(self) -> None:
        """Waits for this rank's work."""

    @abstractmethod
    def close(self) -> None:
        """Call it once drained."""


def layers_in(memory: torch.Tensor, buffer: Buffer, dtype: torch.dtype) -> torch.Tensor:
    return memory.view(dtype).as_strided(
        (buffer.layers, buffer.box.rows, buffer.box.columns),
        (buffer.spacing, buffer.pitch, 1),
        DATA_OFFSET // dtype.itemsize + buffer.offset,
    )


def chunk_in(memory: torch.Tensor, chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
    return memory.view(dtype).as_strided(
        (chunk.box.rows, chunk.box.columns),
        (chunk.buffer.pitch, 1),
        DATA_OFFSET // dtype.itemsize + chunk.offset,
    )


class Round(ABC):
    """One program on one transport. The methods that take a frame add steps to it."""

    def __init__(self, transport: Transport, program: Program, dtype: torch.dtype) -> None:
        self.transport, self.program, self.dtype = transport, program, dtype

    def layers(self, buffer: Buffer) -> torch.Tensor:
        return layers_in(self.transport.memory, buffer, self.dtype)

    def view(self, chunk: Chunk) -> torch.Tensor:
        return chunk_in(self.transport.memory, chunk, self.dtype)

    @abstractmethod
    def begin(self, frame: Frame, shard: Shard | None) -> None:
        """Stages the shard, and makes sure that the peers are done with their memory."""

    @abstractmethod
    def send(self, frame: Frame, source: torch.Tensor, chunk: Chunk) -> None:
        """Writes a matrix with contiguous rows to another rank's chunk, and raises its flag."""

    @abstractmethod
    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        """Holds later work back until those of the chunks that other ranks send have arrived."""

    @abstractmethod
    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        """Ends the round. If it failed, the outputs become NaN."""

    def send_chosen(
        self, frame: Frame, source: torch.Tensor, chosen: torch.Tensor, chunk: Chunk
    ) -> None:
        """As `send`, but only the rows that the mask has `chosen` need arrive.

        All are sent where the host would have to know how many those are.
        """
        self.send(frame, source, chunk)

    def send_copies(self, frame: Frame) -> None:
        """Sends the staged shard, and what this rank relays, where the program copies them."""
        for copy in self.program.actions:
            if isinstance(copy, Copy):
                (held,), (chunk,) = copy.reads, copy.writes
                self.relay(frame, held._replace(box=copy.box), chunk)

    def relay(self, frame: Frame, held: Chunk, chunk: Chunk) -> None:
        """Sends one of this rank's chunks on, once it is there."""
        self.wait(frame, [held])
        self.send(frame, self.view(held), chunk)

    def release(self) -> None:  # noqa: B027
        """Called before the round is dropped, possibly while it still runs."""
