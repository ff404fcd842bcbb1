"""Proves that consecutive rounds can share memory and flags. On each rank, as in round.cu:

    +--> stage the shard ------------------------------------+
    |                                                        +--> actions --> end --> next round
    +--> clear flags --> announce --> hear all peers --------+

A round ends when the rank's kernels and copies have finished and all its arrivals are there.
Within a round only flags order the actions, so the proof holds however far a backend overlaps them.
A batch's flags rise later than its writes, but before the sender's copies count as finished. That
only adds order, so here each flag rises with its write; the checker rules out the deadlocks.

A low-latency round, as in low_latency.cu, sends before it has heard anyone:

    +--> send into the peers' inboxes --> read and vacate its own --+
    +--> announce --> hear all peers -------------------------------+--> end --> next round

Its data may be empty, so the proof takes no order from it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .checker import BrokenProgram, Task, checked_order, describe
from .program import Chunk, Copy, Program


@dataclass(frozen=True)
class RoundProtocol:
    """The defaults are what the backends do. Each can be weakened, to show why it is needed."""

    clears_flags: bool = True
    clears_before_announcing: bool = True
    waits_for_announcements: bool = True
    announcement_slots: int = 2
    stages_before_actions: bool = True
    waits_for_kernels: bool = True
    waits_for_copies: bool = True
    waits_for_arrivals: bool = True
    inbox_halves: int = 2
    vacates_inbox: bool = True
    low_latency_hears_peers: bool = True


REAL_PROTOCOL = RoundProtocol()


@dataclass(frozen=True)
class LowLatencyRound:
    ranks: int

    def __len__(self) -> int:
        return self.ranks


class _Event(NamedTuple):
    """A node of the happens-before graph. Sets of events are bit masks."""

    bit: int
    past: int

    def follows(self, other: "_Event") -> bool:
        return bool(self.past & other.bit)


class _Access(NamedTuple):
    event: _Event
    round_index: int
    who: Task | str
    verb: str
    chunk: Chunk

    def __str__(self) -> str:
        return f"round {self.round_index}, {self.who} {self.verb} {describe(self.chunk)}"


def check_rounds(
    rounds: Sequence[Sequence[Program] | LowLatencyRound], protocol: RoundProtocol = REAL_PROTOCOL
) -> None:
    """Raises BrokenProgram unless each round is correct, and none can disturb another."""
    history = _History(protocol)
    for index, programs in enumerate(rounds):
        if len(programs) != len(rounds[0]):
            raise BrokenProgram(f"round {index} has {len(programs)} ranks, not {len(rounds[0])}")
        if isinstance(programs, LowLatencyRound):
            history.add_low_latency_round(programs.ranks)
            continue
        try:
            order = checked_order(programs)
        except BrokenProgram as error:
            raise BrokenProgram(f"round {index}, {error}") from None
        history.add_round(programs, order)


def _span(chunk: Chunk) -> range:
    """The elements of the whole rows that a chunk lies in, since sums also write the padding."""
    start = chunk.offset - (chunk.box.left - chunk.buffer.box.left)
    return range(start, start + chunk.box.rows * chunk.buffer.pitch)


class _History:
    def __init__(self, protocol: RoundProtocol) -> None:
        self._protocol = protocol
        self._round = 0
        self._event_count = 0
        self._ends: dict[int, list[_Event]] = defaultdict(list)  # of each rank's last round
        self._meetings: list[list[_Event]] = []  # by round and rank
        self._raised: dict[tuple[int, int | None], _Access] = {}  # last, by rank and flag
        self._accesses: dict[int, list[_Access]] = defaultdict(list)  # to each rank's memory
        self._accessed: dict[int, int] = defaultdict(int)  # the events of those
        self._emptied: dict[int, list[_Event]] = {}  # by half: each rank's last read of it

    def add_low_latency_round(self, ranks: int) -> None:
        protocol, half = self._protocol, self._round % self._protocol.inbox_halves
        starts = [self._after(self._ends[rank]) for rank in range(ranks)]
        sends = [self._after([start]) for start in starts]
        for rank, read in enumerate(self._emptied.get(half, ())):
            if not protocol.vacates_inbox:
                raise BrokenProgram(
                    f"stale data: rank {rank}'s inbox may satisfy round {self._round}"
                )
            for sender, send in enumerate(sends):
                if not send.follows(read):
                    raise BrokenProgram(
                        f"inbox reused early: rank {sender} may send round {self._round} while "
                        f"rank {rank} still reads that half"
                    )
        self._emptied[half] = reads = [self._after([send]) for send in sends]
        meetings = self._meet(starts, starts)
        for rank in range(ranks):
            heard = [meetings[rank]] * protocol.low_latency_hears_peers
            self._ends[rank] = [reads[rank], *heard]
        self._round += 1

    def add_round(self, programs: Sequence[Program], order: list[Task]) -> None:
        protocol = self._protocol
        starts = [self._after(self._ends[program.rank]) for program in programs]
        stagings = [self._after([start]) for start in starts]
        clearings = [self._after([start]) for start in starts]
        meetings = self._meet(starts, clearings)

        writes = {
            program.staged: _Access(event, self._round, f"rank {rank}", "stages", program.staged)
            for rank, (program, event) in enumerate(zip(programs, stagings, strict=True))
            if program.staged and program.staged.box.area
        }
        reads = []
        ends = [list(events) for events in zip(stagings, meetings, strict=True)]
        for task in order:
            awaited = [meetings[task.rank]]
            awaited += [writes[c].event for c in task.action.reads if c.flag is not None]
            if protocol.stages_before_actions:
                awaited.append(stagings[task.rank])
            # Each write raises its own flag, which says nothing about the action's other writes.
            parts = [self._after(awaited) for _ in range(max(1, len(task.action.writes)))]
            for chunk, part in zip(task.action.writes, parts, strict=False):
                writes[chunk] = _Access(part, self._round, task, "writes", chunk)
                if protocol.waits_for_arrivals:
                    ends[chunk.rank].append(part)
            for chunk in task.action.reads:
                reads += [_Access(part, self._round, task, "reads", chunk) for part in parts]
            is_copy = isinstance(task.action, Copy)
            if protocol.waits_for_copies if is_copy else protocol.waits_for_kernels:
                ends[task.rank] += parts

        # No action reads a regathered matrix: a last kernel waits for its shards and copies it out.
        for rank, program in enumerate(programs):
            if program.problem.regathers and program.staged:
                shards = program.shards
                awaited = [meetings[rank], *(writes[chunk].event for chunk in shards)]
                if protocol.stages_before_actions:
                    awaited.append(stagings[rank])
                event = self._after(awaited)
                for chunk in (program.staged, *shards):
                    reads.append(_Access(event, self._round, f"rank {rank}", "keeps", chunk))
                if protocol.waits_for_kernels:
                    ends[rank].append(event)

        # Flags come first, because the order of everything else rests on them.
        for write in writes.values():
            if write.chunk.flag is not None:
                self._check_flag(write, clearings[write.chunk.rank])
        for read in reads:
            if read.chunk.box.area and not read.event.follows(writes[read.chunk].event):
                raise BrokenProgram(f"read before arrival: {read} before {writes[read.chunk]}")
        for write in writes.values():
            self._check_released(write)

        for access in (*writes.values(), *reads):
            self._accesses[access.chunk.rank].append(access)
            self._accessed[access.chunk.rank] |= access.event.bit
        self._ends.update(enumerate(ends))
        self._round += 1

    def _after(self, events: Iterable[_Event]) -> _Event:
        past = 0
        for event in events:
            past |= event.past | event.bit
        self._event_count += 1
        return _Event(1 << self._event_count, past)

    def _meet(self, starts: list[_Event], clearings: list[_Event]) -> list[_Event]:
        """Returns the events at which each rank has cleared its flags and heard its peers."""
        protocol = self._protocol
        if not protocol.waits_for_announcements:
            return clearings
        causes = clearings if protocol.clears_before_announcing else starts
        announcements = [self._after([cause]) for cause in causes]
        if (replaced := self._round - protocol.announcement_slots) >= 0:
            for rank, announcement in enumerate(announcements):
                for peer, meeting in enumerate(self._meetings[replaced]):
                    if not announcement.follows(meeting):
                        raise BrokenProgram(
                            f"lost announcement: rank {rank} may announce round {self._round} "
                            f"before rank {peer} has heard it announce round {replaced}"
                        )
        self._meetings.append([self._after([clearing, *announcements]) for clearing in clearings])
        return self._meetings[-1]

    def _check_flag(self, write: _Access, clearing: _Event) -> None:
        """A flag must be cleared after it was last raised, and before it is raised again."""
        rank, flag = write.chunk.rank, write.chunk.flag
        clears = self._protocol.clears_flags
        earlier = self._raised.get((rank, flag))
        if earlier and not (clears and clearing.follows(earlier.event)):
            raise BrokenProgram(f"stale flag: {earlier}, which may satisfy round {self._round}")
        if clears and not write.event.follows(clearing):
            raise BrokenProgram(
                f"lost flag: {write}, and rank {rank} may clear the flag afterwards"
            )
        self._raised[rank, flag] = write

    def _check_released(self, write: _Access) -> None:
        rank, span = write.chunk.rank, _span(write.chunk)
        if unordered := self._accessed[rank] & ~write.event.past:
            for earlier in self._accesses[rank]:
                if earlier.event.bit & unordered:
                    other = _span(earlier.chunk)
                    if max(span.start, other.start) < min(span.stop, other.stop):
                        raise BrokenProgram(f"overwrite before release: {write} while {earlier}")
