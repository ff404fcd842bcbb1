"""CPU ranks: the same chunks and flags, in memory that the processes of one host share."""

import contextlib
import functools
import mmap
import os
import threading
from collections.abc import Sequence

import torch

from ..launch.descriptors import share_descriptor
from ..launch.world import RanksAbsent
from ..schedules.program import Chunk, Program
from ..spec.frame import Frame
from ..spec.scaled_rows import Shard, copy_shard
from .agreement import Agreement
from .failure import Cause
from .transport import DATA_OFFSET, Round, Transport, chunk_in

_GROWTH = 1 << 21
_lock = threading.Lock()


def _fence() -> None:
    """A release followed by an acquire orders memory, also on processors weaker than x86."""
    for _ in range(2):
        with _lock:
            pass


class HostTransport(Transport):
    name = "shared memory"

    def __init__(self, agreement: Agreement) -> None:
        super().__init__(agreement, torch.device("cpu"))
        own = os.memfd_create("distgemm-memory")
        try:
            shared = share_descriptor(agreement.world, own, agreement.timeout)
        finally:
            os.close(own)
        self._files = [file for file in shared if file is not None]
        self.memories: list[torch.Tensor] = []
        self.flags: list[memoryview] = []
        self.reserve(0)

    def _grow(self, needed: int) -> None:
        size, problem = -(-needed // _GROWTH) * _GROWTH, None
        file = self._files[self.rank]
        try:
            # Pages are taken now, because running out of them later would be a SIGBUS.
            if (size - self.capacity) * self.size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
                raise OSError("more than this host has")
            os.posix_fallocate(file, 0, size)
        except OSError as error:
            problem = f"this call needs {size:,} bytes of shared memory on each rank: {error}"
        try:
            self.agreement.confirm(problem)
        except BaseException:
            os.ftruncate(file, self.capacity)
            raise
        maps = [mmap.mmap(file, size) for file in self._files]
        with torch.inference_mode(False):
            self.memories = [torch.frombuffer(mapping, dtype=torch.uint8) for mapping in maps]
        self.flags = [memoryview(mapping)[:DATA_OFFSET].cast("Q") for mapping in maps]
        self.memory, self.capacity = self.memories[self.rank], size

    @property
    def sms(self) -> int:
        return 0

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def open(self, program: Program, dtype: torch.dtype) -> Round:
        return HostRound(self, program, dtype)

    def is_capturing(self) -> bool:
        return False

    def drain(self) -> None:
        """Calls on the CPU have finished when they return."""

    def close(self) -> None:
        for file in self._files:
            os.close(file)
        self._files, self.memories, self.flags = [], [], []
        self.memory = torch.empty(0)


class HostRound(Round):
    """Every rank has left its last call once all have agreed on this one, so memory is free.

    A flag holds the sequence number of the call that raised it, and is never cleared.
    """

    transport: HostTransport

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        if shard is not None and self.program.staged is not None:
            copy_shard(frame, self.view(self.program.staged), shard)

    def send(self, frame: Frame, source: torch.Tensor, chunk: Chunk) -> None:
        frame.copy(chunk_in(self.transport.memories[chunk.rank], chunk, self.dtype), source)
        frame.call(self._raise_flag, chunk.rank, chunk.flag)

    def send_chosen(
        self, frame: Frame, source: torch.Tensor, chosen: torch.Tensor, chunk: Chunk
    ) -> None:
        target = chunk_in(self.transport.memories[chunk.rank], chunk, self.dtype)
        frame.call(lambda rows, mask: target.index_put_((mask,), rows[mask]), source, chosen)
        frame.call(self._raise_flag, chunk.rank, chunk.flag)

    def _raise_flag(self, rank: int, flag: int) -> None:
        _fence()
        self.transport.flags[rank][flag] = self.transport.agreement.sequence

    def wait(self, frame: Frame, chunks: Sequence[Chunk]) -> None:
        if awaited := [(c.flag, c.sender) for c in chunks if c.travels and c.flag is not None]:
            frame.call(functools.partial(self._wait, awaited))

    def _wait(self, awaited: list[tuple[int, int]]) -> None:
        agreement, flags = self.transport.agreement, self.transport.flags[self.transport.rank]
        mark = agreement.sequence
        try:
            agreement.wait(lambda: [rank for flag, rank in awaited if flags[flag] != mark])
        except RanksAbsent as absence:
            agreement.poison(Cause.TIMED_OUT, absence.ranks[0])
            agreement.raise_if_failed()
        _fence()

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        self.wait(frame, self.program.arrivals)
