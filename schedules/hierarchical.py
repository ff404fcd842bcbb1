"""Schedules for several hosts: a block crosses between two hosts once, and a relay does the rest.

    gather       owner --network--> relay --> the relay's neighbours
    scatter      the relay's neighbours --> relay, which adds --network--> owner, which adds
    all-reduce   that scatter, and then that gather of the totals

A block's relay on a host is the rank that has the owner's place there, so that all network ports
are busy. In turn t the relay is t hosts on from the owner, and in turn 0 it is the owner. Every
element is added in the same order: each host's ranks, and then the hosts.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from . import direct, rotate, two_shot
from .program import Box, Buffer, Builder, Chunk, Chunking, Copy, Problem, Product, Program, Sum

# With one class of link, these have the same traffic and the same order of sums.
FLAT = {"gather": rotate, "scatter": direct, "all-reduce": two_shot}

Wave = list[tuple[int, int]]  # owners and their relays, with no relay twice
Inboxes = list[tuple[int, list[Chunk]]]  # owners, and a host's partials of their blocks


class Router:
    """Adds the transfers in phases. What a phase sends depends only on the phases before it."""

    def __init__(self, builder: Builder, first_step: int = 0) -> None:
        self.builder, self._host_of = builder, builder.problem.hosts
        self.hosts = builder.problem.ranks_by_host
        self._place = {rank: place for ranks in self.hosts for place, rank in enumerate(ranks)}
        self._next_send = dict.fromkeys(builder.ranks, first_step)
        self._next_receive = dict(self._next_send)

    @classmethod
    def before_zero(cls, builder: Builder, spreads: int = 1) -> "Router":
        """For the copies of a regather, whose steps are negative."""
        return cls(builder, -2 * spreads * builder.problem.ranks**2)

    @property
    def scatter_turns(self) -> list[int]:
        """A host's own blocks come last, while the others cross."""
        return [*range(1, len(self.hosts)), 0]

    def _begin_phase(self) -> None:
        step = max(self._next_send.values())
        self._next_send = dict.fromkeys(self.builder.ranks, step)
        self._next_receive = dict(self._next_send)

    def _chunk(self, buffer: Buffer, layer: int, box: Box, sender: int, terms: int = 1) -> Chunk:
        step = max(self._next_send[sender], self._next_receive[buffer.rank])
        if sender != buffer.rank:
            self._next_send[sender] = self._next_receive[buffer.rank] = step + 1
        return self.builder.chunk(buffer, layer, box, sender, step, terms)

    def _waves(self, turns: Iterable[int]) -> Iterator[Wave]:
        """A turn has several where a smaller host's ranks each stand in for several owners."""
        for turn in turns:
            waves: dict[int, Wave] = defaultdict(list)
            for owner in self.builder.ranks:
                ranks = self.hosts[(self._host_of[owner] + turn) % len(self.hosts)]
                wave, place = divmod(self._place[owner], len(ranks))
                waves[wave].append((owner, ranks[place]))
            yield from waves.values()

    def _neighbours(self, wave: Wave) -> Iterator[tuple[int, int, int]]:
        """Each owner and relay with each rank of the relay's host in rotation, the relay last."""
        for hop, (owner, relay) in itertools.product(range(max(map(len, self.hosts))), wave):
            ranks = self.hosts[self._host_of[relay]]
            if hop < len(ranks):
                yield owner, relay, ranks[(self._place[relay] - 1 - hop) % len(ranks)]

    def spread(self, staged: Sequence[Chunk], boxes: Sequence[Box]) -> list[dict[int, Chunk]]:
        """Copies each owner's box to all. Returns each rank's chunks by their owner."""
        held = [{rank: staged[rank]} for rank in self.builder.ranks]

        def copy(transfers: Iterable[tuple[int, int, int]]) -> None:
            self._begin_phase()
            for owner, sender, receiver in transfers:
                if sender != receiver:
                    chunk = self._chunk(staged[receiver].buffer, 0, boxes[owner], sender)
                    self.builder.add(sender, Copy, chunk.box, [held[sender][owner]], [chunk])
                    held[receiver][owner] = chunk

        for wave in self._waves(range(len(self.hosts))):
            copy((owner, owner, relay) for owner, relay in wave)
            copy(self._neighbours(wave))
        return held

    def send_partials(self, blocks: Sequence[Box], turns: Iterable[int], joined: bool) -> Inboxes:
        """Adds a product for each block of those turns, or one for all of them."""
        self._begin_phase()
        builder, inboxes = self.builder, Inboxes()
        writes: list[list[Chunk]] = [[] for _ in builder.ranks]
        for wave in self._waves(turns):
            buffers = {
                owner: builder.buffer(relay, blocks[owner], len(self.hosts[self._host_of[relay]]))
                for owner, relay in wave
            }
            partials: dict[int, list[Chunk]] = defaultdict(list)
            for owner, _, sender in self._neighbours(wave):
                chunk = self._chunk(buffers[owner], self._place[sender], blocks[owner], sender)
                partials[owner].append(chunk)
                writes[sender] += [chunk] if chunk.box.area else []
            inboxes += partials.items()
        for rank, chunks in enumerate(writes):
            for part in [chunks] if joined and chunks else [[chunk] for chunk in chunks]:
                tops, bottoms, lefts, rights = zip(*(chunk.box for chunk in part), strict=True)
                box = Box(min(tops), max(bottoms), min(lefts), max(rights))
                builder.add(rank, Product, box, [], part)
        return inboxes

    def add_within_hosts(self, inboxes: Inboxes, sums: dict[int, list[Chunk]]) -> None:
        """The relays add, and send to the owners. Those chunks join each owner's `sums`."""
        self._begin_phase()
        for owner, inbox in inboxes:
            box, relay, known = inbox[0].box, inbox[0].rank, sums.setdefault(owner, [])
            buffer = known[0].buffer if known else self.builder.buffer(owner, box, len(self.hosts))
            known.append(self._chunk(buffer, self._host_of[relay], box, relay, len(inbox)))
            self.builder.add(relay, Sum, box, inbox, known[-1:])

    def broadcast(self, slab: Box, sums: dict[int, list[Chunk]]) -> Iterator[None]:
        """The owners add the hosts' sums, and every rank gets the totals. Yields between hops."""
        builder, terms = self.builder, self.builder.problem.ranks
        buffers = [builder.buffer(rank, slab) for rank in builder.ranks]
        totals: list[list[Chunk]] = [[] for _ in builder.ranks]

        def share(
            wave: Wave, reads: dict[int, list[Chunk]], writes: dict[int, list[Chunk]]
        ) -> None:
            for owner, relay, rank in self._neighbours(wave):
                totals[rank].append(self._chunk(buffers[rank], 0, sums[owner][0].box, relay, terms))
                writes.setdefault(owner, []).append(totals[rank][-1])
            for owner, relay in wave:
                builder.add(relay, Sum, sums[owner][0].box, reads[owner], writes[owner])

        self._begin_phase()
        at_home, *abroad = self._waves(range(len(self.hosts)))
        crossings: dict[int, list[Chunk]] = defaultdict(list)
        landed: list[dict[int, list[Chunk]]] = [{} for _ in abroad]
        for wave, chunks in zip(abroad, landed, strict=True):
            for owner, relay in wave:
                box = sums[owner][0].box
                chunks[owner] = [self._chunk(builder.buffer(relay, box), 0, box, owner, terms)]
                crossings[owner] += chunks[owner]
        share(at_home, sums, crossings)
        yield
        self._begin_phase()
        for wave, chunks in zip(abroad, landed, strict=True):
            share(wave, chunks, {})  # a sum of one layer changes nothing
        yield
        two_shot.write_totals(builder, slab, totals)


def _gather(builder: Builder) -> list[dict[int, Chunk]]:
    problem = builder.problem
    blocks = [problem.block(rank) for rank in builder.ranks]
    staged = [builder.stage(builder.buffer(r, problem.whole), blocks[r]) for r in builder.ranks]
    router = Router.before_zero(builder) if problem.regathers else Router(builder)
    return router.spread(staged, blocks)


def _multiply_shards(builder: Builder, held: list[dict[int, Chunk]], span: str) -> None:
    problem = builder.problem
    keys = {"block": builder.ranks, "host": problem.hosts, "all": [0] * problem.ranks}
    key = keys["all" if problem.axis else span]  # every row needs all shards of K
    runs = [list(run) for _, run in itertools.groupby(builder.ranks, key.__getitem__)]
    for rank, chunks in enumerate(held):
        for run in sorted(runs, key=lambda run: max(chunks[owner].step for owner in run)):
            rotate.multiply(builder, rank, [[chunks[owner] for owner in run]])


def _reduce(router: Router, slab: Box, span: str) -> Iterator[None]:
    """Yields wherever it would next wait for a transfer."""
    builder, turns = router.builder, router.scatter_turns
    blocks = direct.blocks_of(builder.problem, slab)
    sums: dict[int, list[Chunk]] = {}
    inboxes = Inboxes()
    for some in [turns] if span == "all" else [[turn] for turn in turns]:
        if span == "block":  # a relay's own block comes last, and so hides the others' way
            router.add_within_hosts(inboxes, sums)
            inboxes = router.send_partials(blocks, some, joined=False)
        else:
            previous, inboxes = inboxes, router.send_partials(blocks, some, joined=True)
            router.add_within_hosts(previous, sums)
    yield
    router.add_within_hosts(inboxes, sums)
    yield
    if builder.problem.collective == "scatter":
        direct.add_partials(builder, [sums[owner] for owner in builder.ranks])
    else:
        yield from router.broadcast(slab, sums)


def _hosts_are_blocks(problem: Problem) -> bool:
    return list(problem.hosts) == sorted(problem.hosts)


def build(problem: Problem, chunking: Chunking) -> tuple[Program, ...]:
    if not problem.hosts:
        flat: tuple[Program, ...] = FLAT[problem.collective].build(problem, chunking)
        return flat
    builder = Builder(problem)
    if problem.collective == "gather":
        _multiply_shards(builder, _gather(builder), chunking.span)
        return builder.programs()
    if problem.regathers:
        _gather(builder)
    router, slabs = Router(builder), problem.slabs(chunking.slabs, direct.SLAB_GRAIN)
    # Each slab is a hop behind the one before it, whose transfers its product then hides.
    waiting = [_reduce(router, slab, chunking.span) for slab in slabs]
    running: list[Iterator[object]] = []
    while running := [job for job in (*waiting[:1], *running) if next(job, job) is not job]:
        del waiting[:1]
    return builder.programs()


def chunkings(problem: Problem) -> Iterator[Chunking]:
    if not problem.hosts:
        yield from FLAT[problem.collective].chunkings(problem)
        return
    gathers = problem.collective == "gather"
    for cut in [Chunking()] if gathers else direct.chunkings(problem):
        yield cut._replace(span="all")
    if not (gathers and problem.axis):
        yield from [Chunking(span="host")] * _hosts_are_blocks(problem)
        yield Chunking()
