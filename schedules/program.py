"""Programs: what one rank moves, multiplies and adds in one operation, as plain data.

Everything here is in terms of the one matrix that travels. In a gather that is an operand, with K
along its columns. In a scatter or an all-reduce it is the product.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Collective = Literal["gather", "scatter", "all-reduce"]

# Rows of buffers start at multiples of 16 bytes, as TMA and vector loads need.
PITCH_MULTIPLE = 8


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @property
    def rows(self) -> int:
        return self.bottom - self.top

    @property
    def columns(self) -> int:
        return self.right - self.left

    @property
    def area(self) -> int:
        return self.rows * self.columns

    def __and__(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, max(top, bottom), left, max(left, right))

    def slices(self, within: "Box") -> tuple[slice, slice]:
        """Indexes this box in an array that holds `within`."""
        return (
            slice(self.top - within.top, self.bottom - within.top),
            slice(self.left - within.left, self.right - within.left),
        )

    def __str__(self) -> str:
        return f"[{self.top}:{self.bottom}, {self.left}:{self.right}]"


@dataclass(frozen=True)
class Problem:
    """The ranks own consecutive ranges of `sizes` along `axis`; `full_extent` is the other extent.

    A scatter that `regathers` also gathers another matrix of the same shape and blocks meanwhile,
    as the backward pass of a gather needs. `hosts` numbers each rank's host from 0. It is empty if
    all links are alike: on one host, or with a host for each rank.
    """

    collective: Collective
    sizes: tuple[int, ...]
    full_extent: int
    axis: int = 0
    regathers: bool = False
    hosts: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.sizes)

    @property
    def ranks_by_host(self) -> list[list[int]]:
        return ranks_by_host(self.hosts)

    def crosses(self, chunk: "Chunk") -> bool:
        """Whether it takes the slower of two classes of link."""
        return bool(self.hosts) and self.hosts[chunk.sender] != self.hosts[chunk.rank]

    @property
    def whole(self) -> Box:
        return self._box(0, sum(self.sizes), 0, self.full_extent)

    def block(self, rank: int) -> Box:
        start = sum(self.sizes[:rank])
        return self._box(start, start + self.sizes[rank], 0, self.full_extent)

    def result(self, rank: int) -> Box:
        """What the rank ends up with, or in a gather multiplies."""
        return self.block(rank) if self.collective == "scatter" else self.whole

    def slabs(self, count: int, grain: int) -> list[Box]:
        """Up to `count` near-equal cuts through all blocks, at multiples of `grain`."""
        grains = -(-self.full_extent // grain)
        edges = sorted(
            {min(self.full_extent, grains * i // count * grain) for i in range(count + 1)}
        )
        return [self._box(0, sum(self.sizes), *pair) for pair in itertools.pairwise(edges)]

    def _box(self, start: int, stop: int, first: int, last: int) -> Box:
        return Box(first, last, start, stop) if self.axis else Box(start, stop, first, last)


def number_hosts(names: Sequence[Hashable]) -> tuple[int, ...]:
    """A problem's `hosts`, from a name for each rank's."""
    distinct = list(dict.fromkeys(names))
    return tuple(map(distinct.index, names)) if 1 < len(distinct) < len(names) else ()


def ranks_by_host(hosts: Sequence[int]) -> list[list[int]]:
    return [[rank for rank, own in enumerate(hosts) if own == host] for host in sorted(set(hosts))]


def split(extent: int, ranks: int) -> tuple[int, ...]:
    """Per-rank sizes by DTensor's rule: 5 over 4 ranks is (2, 2, 1, 0)."""
    share = -(-extent // ranks)
    return tuple(max(0, min(share, extent - rank * share)) for rank in range(ranks))


class Buffer(NamedTuple):
    """Room in one rank's shared memory for `layers` copies of a box. Units are elements."""

    rank: int
    offset: int
    box: Box
    layers: int
    room: int = 0  # the rows from one layer to the next, if not the box's

    @property
    def pitch(self) -> int:
        return -(-self.box.columns // PITCH_MULTIPLE) * PITCH_MULTIPLE

    @property
    def spacing(self) -> int:
        return (self.room or self.box.rows) * self.pitch


class Chunk(NamedTuple):
    """A part of one layer of a buffer, written once a round by `sender`, who then raises `flag`.

    Between ranks it travels at `step`. A rank sends and receives at most one chunk a step.
    The shard that a rank stages before the round has no flag. In a reduction it holds the partial
    products of `terms` ranks: the sender's and those before it, or those of its host.
    """

    buffer: Buffer
    layer: int
    box: Box
    sender: int
    step: int
    flag: int | None
    terms: int = 1

    @property
    def rank(self) -> int:
        return self.buffer.rank

    @property
    def travels(self) -> bool:
        return self.sender != self.buffer.rank

    @property
    def offset(self) -> int:
        buffer = self.buffer
        within = (self.box.top - buffer.box.top) * buffer.pitch + self.box.left - buffer.box.left
        return buffer.offset + self.layer * buffer.spacing + within


class Copy(NamedTuple):
    """A copy engine, or the kernel, moves part of the staged shard to each chunk of `writes`.

    A relay's copy instead reads a chunk that has come from another host.
    """

    box: Box
    reads: tuple[Chunk, ...]
    writes: tuple[Chunk, ...]


class Product(NamedTuple):
    """A region of the GEMM.

    In a gather it multiplies these rows of the gathered operand into the result, and `reads` cover
    them in the order of their arrival. Otherwise it computes this box of the rank's partial
    product, and each chunk of `writes` gets its part.
    """

    box: Box
    reads: tuple[Chunk, ...]
    writes: tuple[Chunk, ...]


class Sum(NamedTuple):
    """Adds, in order, the layers of the buffer that `reads` fill.

    The total goes to each chunk of `writes`, or with none, through the epilogue to the result.
    """

    box: Box
    reads: tuple[Chunk, ...]
    writes: tuple[Chunk, ...]


Action = Copy | Product | Sum


@dataclass(frozen=True, eq=False)
class Program:
    """An action waits for the flags of its `reads` and raises those of its `writes`.

    Actions may overlap as far as flags allow; running them one by one in order is always correct.
    """

    problem: Problem
    rank: int
    staged: Chunk | None
    actions: tuple[Action, ...]
    arrivals: tuple[Chunk, ...]  # every chunk with a flag on this rank, indexed by that flag
    elements: int  # of shared memory
    flag_steps: frozenset[int] | None = None  # if given, copied chunks' flags wait for the next
    overlaps: bool = True  # otherwise nothing is gained by running actions side by side
    pushed: bool = False  # a fused kernel does the copies itself

    @property
    def template(self) -> "Program":
        """The program that this one was resized from, or itself."""
        return self

    def fit(self, chunk: Chunk) -> Chunk:
        """One of the template's chunks, as this program has it."""
        return chunk

    @property
    def departures(self) -> list[Chunk]:
        return [chunk for action in self.actions for chunk in action.writes if chunk.travels]

    @property
    def copies(self) -> list[Chunk]:
        """Where the staged shard goes."""
        copies = (action for action in self.template.actions if isinstance(action, Copy))
        return [self.fit(chunk) for copy in copies for chunk in copy.writes]

    @property
    def shards(self) -> tuple[Chunk, ...]:
        """The arrivals that make up the gathered matrix."""
        staged = self.staged
        return tuple(c for c in self.arrivals if staged is not None and c.buffer == staged.buffer)

    def batches(self, copies: Iterable[Chunk]) -> list[list[Chunk]]:
        """Groups copied chunks, in order, by the step after which their flags rise."""
        if self.flag_steps is None:
            return [[chunk] for chunk in copies]
        ends = sorted(self.flag_steps)
        groups = itertools.groupby(copies, lambda chunk: bisect.bisect_left(ends, chunk.step))
        return [list(group) for _, group in groups]

    def batches_by_last_step(self) -> dict[int, list[Chunk]]:
        return {batch[-1].step: batch for batch in self.batches(self.departures)}


class Builder:
    """Writes all ranks' programs at once, so that both ends of a chunk agree on it."""

    _BUFFER_ALIGNMENT = 512

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ranks = range(problem.ranks)
        self._actions: list[list[Action]] = [[] for _ in self.ranks]
        self._arrivals: list[list[Chunk]] = [[] for _ in self.ranks]
        self._elements = [0 for _ in self.ranks]
        self._staged: dict[int, Chunk] = {}
        self.flag_steps: frozenset[int] | None = None
        self.pushed = False

    def buffer(self, rank: int, box: Box, layers: int = 1) -> Buffer:
        buffer = Buffer(rank, self._elements[rank], box, layers)
        alignment = self._BUFFER_ALIGNMENT
        self._elements[rank] += -(-layers * buffer.spacing // alignment) * alignment
        return buffer

    def stage(self, buffer: Buffer, box: Box) -> Chunk:
        self._staged[buffer.rank] = Chunk(buffer, 0, box, buffer.rank, -1, None)
        return self._staged[buffer.rank]

    def chunk(
        self, buffer: Buffer, layer: int, box: Box, sender: int, step: int, terms: int = 1
    ) -> Chunk:
        """An empty chunk gets no flag, and `add` leaves it out."""
        arrivals = self._arrivals[buffer.rank]
        chunk = Chunk(buffer, layer, box, sender, step, len(arrivals) if box.area else None, terms)
        if box.area:
            arrivals.append(chunk)
        return chunk

    def flag_together(self, first_step: int) -> None:
        """For the P - 1 steps from there. Their reader needs all, so it loses nothing."""
        edges = {first_step - 1, first_step + self.problem.ranks - 2}
        self.flag_steps = frozenset(edges.union(self.flag_steps or ()))

    def add(
        self, rank: int, kind: type[Action], box: Box, reads: list[Chunk], writes: list[Chunk]
    ) -> None:
        if box.area:
            sides = (tuple([chunk for chunk in side if chunk.box.area]) for side in (reads, writes))
            self._actions[rank].append(kind(box, *sides))

    def programs(self, *, overlaps: bool = True) -> tuple[Program, ...]:
        return tuple(
            Program(
                self.problem,
                rank,
                self._staged.get(rank),
                tuple(self._actions[rank]),
                tuple(self._arrivals[rank]),
                self._elements[rank],
                self.flag_steps,
                overlaps,
                self.pushed,
            )
            for rank in self.ranks
        )


SPANS = {"host": "each host's blocks multiplied at once", "all": "all blocks multiplied at once"}


class Chunking(NamedTuple):
    """How a schedule cuts and groups its work. All but `slabs` and `span` concern gathers only."""

    slabs: int = 1
    turns: range | None = None  # the turns whose shards are cut into slabs, if not all
    batch: int = 1  # copies between flags; a small copy is no slower than its flag
    joined: bool = False  # the later half of the shards is multiplied as one
    pushed: bool = False  # by the fused kernel's spare warps, instead of by copy engines
    span: Literal["block", "host", "all"] = "block"  # what one product covers, across hosts

    def __str__(self) -> str:
        words = ["whole blocks" if self.slabs == 1 else f"{self.slabs} slabs"]
        if self.turns:
            words[0] += f" in turn{'s' * (len(self.turns) > 1)} {', '.join(map(str, self.turns))}"
        if self.batch > 1:
            words.append(f"flagged in batches of {self.batch}")
        if self.joined:
            words.append("the later half joined")
        if self.pushed:
            words.append("pushed by the kernel")
        if self.span != "block":
            words.append(SPANS[self.span])
        return ", ".join(words)
