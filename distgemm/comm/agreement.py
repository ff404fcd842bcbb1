"""What the ranks' hosts tell each other: a short message before each call, and failure."""

import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable

from ..errors import DistGemmError, PeerTimeout
from ..launch.descriptors import share_descriptor
from ..launch.world import RanksAbsent, World
from ..spec.signature import OPERATION_NAMES
from .failure import Cause, error_for, failure_word

_HEADER = struct.Struct("QII")  # sequence number, length, checksum
_SLOT_BYTES = 4096
MAX_MESSAGE_BYTES = _SLOT_BYTES - _HEADER.size
_OPERATION_IDS = {name: index for index, name in enumerate(OPERATION_NAMES)}
_QUICK_POLLS = range(16)
_SPIN_SECONDS = 2e-3

# The board's first page, in 64-bit words.
FAILURE_WORD, FIRST_RUNNING_WORD, _FIRST_STATE_WORD = 0, 8, 136  # room for 128 GPUs between

# A rank's state is one of these, or while it waits, the time in milliseconds and the awaited rank.
_BUSY, _DEPARTED = 0, 1
_RANK_BITS = 12


class RankError(DistGemmError):
    """One rank's problem, which all ranks raise at the same point. They are still in step."""


class Agreement:
    """Ranks on one host meet on a board in shared memory; others go through their launcher."""

    def __init__(self, world: World, timeout: float, *, one_host: bool) -> None:
        self.world, self.timeout = world, timeout
        self.rank, self.size = world.rank, world.size
        self.sequence = 0
        self.failure_reported = False
        self.call = 0  # names the latest call on the device; a captured one keeps it in replays
        self._shared = one_host and world.size > 1
        self.board = self._open_board() if self._shared else mmap.mmap(-1, mmap.PAGESIZE)
        self.words = memoryview(self.board).cast("Q")
        self._states = self.words[_FIRST_STATE_WORD:]

    def _open_board(self) -> mmap.mmap:
        size = (1 + 2 * self.size) * _SLOT_BYTES
        own = os.memfd_create("distgemm-board")
        try:
            os.ftruncate(own, size)
            offered = own if self.rank == 0 else None
            shared = share_descriptor(self.world, offered, self.timeout)[0]
        finally:
            os.close(own)
        assert shared is not None
        try:
            return mmap.mmap(shared, size)
        finally:
            os.close(shared)

    def raise_if_failed(self) -> None:
        if word := self.words[FAILURE_WORD]:
            self.failure_reported = True
            raise error_for(word, self.timeout)

    def poison(self, cause: Cause, culprit: int, call: int | None = None) -> None:
        if not self.words[FAILURE_WORD]:
            call = self.call if call is None else call
            self.words[FAILURE_WORD] = failure_word(cause, self.rank, culprit, call)

    def exchange(self, message: bytes, operation: str = "setting up") -> tuple[bytes, ...]:
        """Returns every rank's message. Waits for the other hosts, never for the GPU."""
        if self.words[FAILURE_WORD]:
            self.raise_if_failed()
        self.sequence += 1
        self.call = (self.sequence << 8 | _OPERATION_IDS[operation]) & 0xFFFF_FFFF
        try:
            if self._shared:
                return self._exchange_on_board(message)
            return tuple(self.world.exchange(message, self.timeout))
        except RanksAbsent as absence:
            self.poison(Cause.TIMED_OUT, absence.ranks[0])
            self.failure_reported = True
            raise PeerTimeout(f"{operation}: {absence}. The group can no longer be used.") from None
        except BaseException:
            self.poison(Cause.RAISED, self.rank)  # the others have counted this call
            raise

    def confirm(self, problem: str | None, operation: str = "setting up") -> None:
        """Raises on every rank if any rank had a problem. The group stays usable."""
        for rank, text in enumerate(self.exchange((problem or "").encode()[:1024], operation)):
            if text:
                raise RankError(f"rank {rank}: {text.decode(errors='replace')}")

    def _exchange_on_board(self, message: bytes) -> tuple[bytes, ...]:
        # A rank can be one call ahead of another, but not two, so two slots each are enough.
        first_slot = (1 + self.sequence % 2 * self.size) * _SLOT_BYTES
        seed = self.sequence & 0xFFFF_FFFF | 1
        entry = _HEADER.pack(self.sequence, len(message), zlib.crc32(message, seed)) + message
        assert len(message) <= MAX_MESSAGE_BYTES
        board, start = self.board, first_slot + self.rank * _SLOT_BYTES
        board[start : start + len(entry)] = entry
        length, end = len(entry), first_slot + self.size * _SLOT_BYTES
        for start in range(first_slot, end, _SLOT_BYTES):
            for _ in _QUICK_POLLS:
                if board[start : start + length] == entry:
                    break
            else:
                break
        else:  # mostly all say the same, and at about the same time
            return (message,) * self.size
        messages: list[bytes | None] = [None] * self.size

        def read() -> list[int]:
            absent = []
            for rank, known in enumerate(messages):
                if known is not None:
                    continue
                start = first_slot + rank * _SLOT_BYTES
                if board[start : start + len(entry)] == entry:
                    messages[rank] = message
                    continue
                sequence, length, checksum = _HEADER.unpack_from(board, start)
                text = board[start + _HEADER.size : start + _HEADER.size + length]
                # The checksum stands in for a memory fence, which Python lacks.
                if sequence == self.sequence and zlib.crc32(text, seed) == checksum:
                    messages[rank] = text
                else:
                    absent.append(rank)
            return absent

        self.wait(read)
        return tuple(messages)  # type: ignore[arg-type]

    def wait(self, absent: Callable[[], list[int]]) -> None:
        """Polls until no rank is absent. Raises RanksAbsent at the deadline."""
        if not absent():
            return
        start = time.monotonic()
        while ranks := absent():
            now = time.monotonic()
            waited = now - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
                continue
            self._states[self.rank] = int(now * 1e3) << _RANK_BITS | ranks[0]
            # A rank may have come, and then left or failed, since it was last seen to be absent.
            for rank in ranks:
                if self._states[rank] == _DEPARTED and rank in absent():
                    self.poison(Cause.LEFT, rank)
            if self.words[FAILURE_WORD] and absent():
                self.raise_if_failed()
            if waited > self.timeout:
                raise RanksAbsent({self._culprit_behind(rank) for rank in ranks}, self.timeout)
            time.sleep(min(waited / 20, 5e-3))
        self._states[self.rank] = _BUSY

    def _culprit_behind(self, rank: int) -> int:
        """A rank that is alive and waiting itself is not to blame."""
        recently, suspect = (time.monotonic() - self.timeout / 2) * 1e3, rank
        for _ in range(self.size):
            polled, awaited = divmod(self._states[suspect], 1 << _RANK_BITS)
            if not polled or polled < recently:
                return suspect
            suspect = awaited
        return rank  # they wait in a circle

    def close(self) -> None:
        """The board goes with its last reference: a user's graph may still need it."""
        self._states[self.rank] = _DEPARTED
        self.world.close()
