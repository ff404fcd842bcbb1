"""What a backend needs from a transport."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..schedules.program import Buffer, Chunk, Program
from ..spec.epilogue import Epilogue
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

    def __init__(self, agreement: Agreement, device: torch.device) -> None:
        self.agreement, self.device = agreement, device
        self.rank, self.size = agreement.rank, agreement.size
        self.capacity = 0

    @property
    def sms(self) -> int:
        """How many SMs this rank's kernels may use."""
        return 0

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the rank's device current."""
        return contextlib.nullcontext() if self.gpu is None else self.gpu.current()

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
    def is_capturing(self) -> bool: ...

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
    """One program on one transport. It can run many times, each from `begin` to `finish`."""

    def __init__(self, transport: Transport, program: Program, dtype: torch.dtype) -> None:
        self.transport, self.program, self.dtype = transport, program, dtype

    def layers(self, buffer: Buffer) -> torch.Tensor:
        return layers_in(self.transport.memory, buffer, self.dtype)

    def view(self, chunk: Chunk) -> torch.Tensor:
        return chunk_in(self.transport.memory, chunk, self.dtype)

    @abstractmethod
    def begin(self, call: int, shard: Shard | None) -> None:
        """Stages the shard, and makes sure that the peers are done with their memory."""

    @abstractmethod
    def send(self, source: torch.Tensor, chunk: Chunk) -> None:
        """Writes a matrix with contiguous rows to another rank's chunk, and raises its flag."""

    @abstractmethod
    def wait(self, chunks: Sequence[Chunk]) -> None:
        """Holds later work back until those of the chunks that other ranks send have arrived."""

    @abstractmethod
    def finish(self, outputs: Sequence[torch.Tensor]) -> None:
        """Ends the round. If it failed, the outputs become NaN."""

    def send_copies(self, copies: Sequence[Chunk]) -> None:
        """Sends parts of the staged shard."""
        staged = self.program.staged
        assert staged is not None
        for chunk in copies:
            self.send(self.view(staged._replace(box=chunk.box)), chunk)

    def add(self, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue) -> None:
        """Adds the buffer's layers in order, in fp32, and applies the epilogue."""
        first, *others = self.layers(buffer)
        total = first.to(torch.float32, copy=True)
        for layer in others:
            total += layer
        epilogue.apply([total], [output])

    def only_transfer(self, call: int) -> None:
        """Moves a gather's chunks and multiplies nothing, to time the link."""
        self.begin(call, None)
        if self.program.departures:
            self.send_copies(self.program.departures)
        self.finish([])

    def release(self) -> None:  # noqa: B027
        """Called before the round is dropped, possibly while it still runs."""
