"""Proves that the programs of one round compute their problem, whichever backend runs them.

It reads only the programs, and trusts nothing about how they were built. Each part relies on the
parts before it: once memory and flags are in order, a chunk stands for what its one writer wrote.
"""

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .program import (
    PITCH_MULTIPLE,
    Action,
    Box,
    Buffer,
    Chunk,
    Copy,
    Problem,
    Product,
    Program,
    Sum,
)

# A rank's partial product, or a rounded sum of terms in the order in which they were added.
Term = int | tuple["Term", ...]
Patches = list[tuple[Box, Term]]


class BrokenProgram(ValueError):
    """The message names the rank, the action or chunk, and the rule that it breaks."""


class Task(NamedTuple):
    rank: int
    position: int
    action: Action

    def __str__(self) -> str:
        kind = type(self.action).__name__
        return f"rank {self.rank}, action {self.position} ({kind} {self.action.box})"


def describe(chunk: Chunk) -> str:
    flag = "no flag" if chunk.flag is None else f"flag {chunk.flag}"
    return f"chunk {chunk.box} (rank {chunk.rank}, {flag})"


def check(programs: Sequence[Program]) -> None:
    """Raises BrokenProgram unless these, one for each rank in order, are correct together."""
    checked_order(programs)


def checked_order(programs: Sequence[Program]) -> list[Task]:
    """Checks the programs, and returns their actions with each writer before its readers."""
    if not programs or len(programs) != programs[0].problem.ranks:
        raise BrokenProgram(f"each rank needs one program, but there are {len(programs)}")
    for rank, program in enumerate(programs):
        if program.rank != rank or program.problem != programs[0].problem:
            raise BrokenProgram(f"rank {rank}: has the program of another rank or problem")
        _check_memory(program)
    problem = programs[0].problem
    if problem.regathers and problem.collective != "scatter":
        raise BrokenProgram(f"only a scatter regathers, but the collective is {problem.collective}")
    tasks = [Task(p.rank, *entry) for p in programs for entry in enumerate(p.actions)]
    raisers = _find_raisers(programs, _find_writers(programs, tasks))
    _check_links(programs)
    # A cycle among the queues is also one in program order, so it is looked for first.
    _run(tasks, raisers, "in the fused kernel's queues", lambda t: (t.rank, type(t.action)))
    order = _run(tasks, raisers, "when actions run one by one", lambda t: t.rank)
    _check_rendezvous(tasks)
    if problem.collective == "gather":
        _check_gather(programs, tasks)
    elif problem.regathers:
        _check_regather(programs, tasks)
        _check_reduction(programs, [task for task in order if not isinstance(task.action, Copy)])
    else:
        _check_reduction(programs, order)
    return order


def crossings(programs: Sequence[Program]) -> tuple[int, int]:
    """The elements that go from host to host, and the fewest that could.

    Each other host must get an element once in a gather, and give its sum once in a scatter.
    """
    problem = programs[0].problem
    passes = 2 if problem.regathers or problem.collective == "all-reduce" else 1
    fewest = passes * max(problem.hosts, default=0) * problem.whole.area
    sent = sum(c.box.area for program in programs for c in program.arrivals if problem.crosses(c))
    return sent, fewest


def check_crossings(programs: Sequence[Program]) -> None:
    sent, fewest = crossings(programs)
    if sent > fewest:
        raise BrokenProgram(f"{sent} elements cross between hosts, where {fewest} would do")


def _contains(outer: Box, inner: Box) -> bool:
    return (
        outer.top <= inner.top <= inner.bottom <= outer.bottom
        and outer.left <= inner.left <= inner.right <= outer.right
    )


def check_cover(target: Box, boxes: Iterable[Box], who: object, what: str) -> None:
    """Requires that the boxes cover each element of the target once, and nothing else."""
    # How often an element is covered is the sum of the signed corners above and to the left of it.
    corners: dict[tuple[int, int], int] = defaultdict(int)
    for (top, bottom, left, right), sign in [(target, -1), *((box, 1) for box in boxes)]:
        corners[top, left] += sign
        corners[top, right] -= sign
        corners[bottom, left] -= sign
        corners[bottom, right] += sign
    if any(corners.values()):
        row, column = first = min(corner for corner, excess in corners.items() if excess)
        due = int(_contains(target, Box(row, row + 1, column, column + 1)))
        count = due + corners[first]
        raise BrokenProgram(f"{who}: {what} cover element {first} {count} times instead of {due}")


def _check_memory(program: Program) -> None:
    who = f"rank {program.rank}"
    for flag, chunk in enumerate(program.arrivals):
        if chunk.flag != flag:
            raise BrokenProgram(f"{who}: arrivals[{flag}] is {describe(chunk)}")
        if not chunk.box.area:
            raise BrokenProgram(f"{who}: {describe(chunk)} is empty, so no tile raises its flag")
    if program.staged and program.staged.flag is not None:
        raise BrokenProgram(
            f"{who}: staging raises no flag, but {describe(program.staged)} has one"
        )

    layers: dict[tuple[Buffer, int], list[Chunk]] = defaultdict(list)
    for chunk in (*program.arrivals, *([program.staged] if program.staged else [])):
        if chunk.rank != program.rank:
            raise BrokenProgram(f"{who}: lists {describe(chunk)} of another rank's memory")
        if not (_contains(chunk.buffer.box, chunk.box) and 0 <= chunk.layer < chunk.buffer.layers):
            raise BrokenProgram(f"{who}: {describe(chunk)} lies outside its buffer")
        layers[chunk.buffer, chunk.layer].append(chunk)
    for chunks in layers.values():
        for one, other in itertools.combinations(chunks, 2):
            if (one.box & other.box).area:
                raise BrokenProgram(f"{who}: {describe(one)} overlaps {describe(other)}")

    end = 0
    for buffer in sorted({buffer for buffer, _ in layers if buffer.spacing}):
        where = f"{who}: the buffer of {buffer.box} at {buffer.offset}"
        stop = buffer.offset + buffer.layers * buffer.spacing
        if buffer.offset < 0 or stop > program.elements:
            raise BrokenProgram(f"{where} lies outside the {program.elements} shared elements")
        if buffer.offset < end:
            raise BrokenProgram(f"{where} overlaps the one that ends at {end}")
        if buffer.offset % PITCH_MULTIPLE:
            raise BrokenProgram(f"{where} is not aligned to {PITCH_MULTIPLE} elements")
        end = stop


def _find_writers(programs: Sequence[Program], tasks: list[Task]) -> dict[Chunk, int]:
    """Checks both ends of every flag. Returns the index of the task that writes each arrival."""
    arrivals = {chunk for program in programs for chunk in program.arrivals}
    writers: dict[Chunk, int] = {}
    for index, task in enumerate(tasks):
        if task.action.box.rows <= 0 or task.action.box.columns <= 0:
            raise BrokenProgram(f"{task}: is empty")
        for chunk in task.action.reads:
            if chunk.rank != task.rank:
                raise BrokenProgram(f"{task}: reads {describe(chunk)}, which is not local")
            if chunk not in arrivals and chunk != programs[task.rank].staged:
                raise BrokenProgram(f"{task}: reads {describe(chunk)}, which never arrives")
        for chunk in task.action.writes:
            if chunk not in arrivals:
                raise BrokenProgram(f"{task}: writes {describe(chunk)}, which is no arrival")
            if chunk.sender != task.rank:
                raise BrokenProgram(f"{task}: writes {describe(chunk)} of sender {chunk.sender}")
            if chunk in writers:
                raise BrokenProgram(f"{task}: writes {describe(chunk)} a second time")
            writers[chunk] = index
    if unwritten := arrivals - writers.keys():
        chunk = min(unwritten)
        raise BrokenProgram(f"rank {chunk.sender}: never writes {describe(chunk)}")
    return writers


def _find_raisers(programs: Sequence[Program], writers: dict[Chunk, int]) -> dict[Chunk, int]:
    """The task after which each flag rises: the writer, or the last one of the writer's batch."""
    raisers = dict(writers)
    for program in programs:
        for batch in program.batches(program.departures):
            raisers.update(dict.fromkeys(batch, writers[batch[-1]]))
    return raisers


def _check_links(programs: Sequence[Program]) -> None:
    taken: dict[tuple[int, str, int], Chunk] = {}
    for program in programs:
        for chunk in program.departures:
            for rank, verb in ((chunk.rank, "receives"), (chunk.sender, "sends")):
                other = taken.setdefault((rank, verb, chunk.step), chunk)
                if other != chunk:
                    both = f"both {describe(other)} and {describe(chunk)}"
                    raise BrokenProgram(f"rank {rank}: {verb} {both} at step {chunk.step}")


def _run(
    tasks: list[Task], raisers: dict[Chunk, int], how: str, queue_of: Callable[[Task], object]
) -> list[Task]:
    """An order in which all tasks finish, if each waits for its reads and its turn in its queue."""
    awaited: dict[int, list[int]] = {}
    latest: dict[object, int] = {}
    for index, task in enumerate(tasks):
        awaited[index] = [raisers[chunk] for chunk in task.action.reads if chunk.flag is not None]
        if (queue := queue_of(task)) in latest:
            awaited[index].append(latest[queue])
        latest[queue] = index
    try:
        return [tasks[index] for index in graphlib.TopologicalSorter(awaited).static_order()]
    except graphlib.CycleError as error:
        cycle = " waits for ".join(str(tasks[index]) for index in reversed(error.args[1]))
        raise BrokenProgram(f"deadlock {how}: {cycle}") from None


def _check_rendezvous(tasks: list[Task]) -> None:
    """Over NCCL a rank goes through the steps in order, and a step's send and receive are one.

    Chunks within a host count too: a rank that waits for one has posted every earlier step.
    """
    latest: dict[int, tuple[Chunk, str]] = {}  # each rank's highest step so far
    for task in tasks:
        for verb, chunks in (("reading", task.action.reads), ("sending", task.action.writes)):
            for chunk in (chunk for chunk in chunks if chunk.travels and chunk.flag is not None):
                before, did = latest.get(task.rank, (None, ""))
                if before is None or chunk.step > before.step:
                    latest[task.rank] = chunk, verb
                elif verb == "sending":
                    raise BrokenProgram(
                        f"deadlock over NCCL: {task} sends {describe(chunk)} at step {chunk.step}, "
                        f"after {did} {describe(before)} of step {before.step}"
                    )


def _check_copies(programs: Sequence[Program], tasks: list[Task]) -> list[Chunk]:
    """Boxes are global, so a chunk has its owner's data if it was copied from a staged block,
    or from a chunk that was.

    Returns what each rank stages.
    """
    problem = programs[0].problem
    shards = []
    for rank, program in enumerate(programs):
        if program.staged is None or program.staged.box != problem.block(rank):
            raise BrokenProgram(f"rank {rank}: must stage its own block {problem.block(rank)}")
        shards.append(program.staged)
    for task in tasks:
        (box, reads, _), staged = task.action, shards[task.rank]
        if isinstance(task.action, Copy):
            if len(reads) == 1 and reads != (staged,) and problem.hosts:
                _check_relay(task, problem, staged)
            elif reads != (staged,) or not _contains(staged.box, box):
                raise BrokenProgram(f"{task}: must read from the staged shard {staged.box}")
            _check_same_box(task)
    return shards


def _check_relay(task: Task, problem: Problem, staged: Chunk) -> None:
    """A stream of copies can wait for NCCL's event, but not for a flag."""
    box, (source,), writes = task.action
    if source.buffer != staged.buffer or not _contains(source.box, box):
        raise BrokenProgram(f"{task}: must relay a gathered chunk that holds its box")
    if not problem.crosses(source) or any(map(problem.crosses, writes)):
        raise BrokenProgram(f"{task}: may only relay from another host to its own")


def _check_regather(programs: Sequence[Program], tasks: list[Task]) -> None:
    """No action reads the second matrix: the backends take layer 0 of the staged buffer whole."""
    whole, staged = programs[0].problem.whole, _check_copies(programs, tasks)
    for task in tasks:
        _, reads, writes = task.action
        is_copy = isinstance(task.action, Copy)
        for chunk in writes if is_copy else reads + writes:
            if (chunk.buffer == staged[chunk.rank].buffer) != is_copy:
                rule = "must write to" if is_copy else "must keep out of"
                raise BrokenProgram(f"{task}: {rule} the staged buffer, but has {describe(chunk)}")
            # The backends send all copies first, and NCCL needs its steps in order.
            if chunk.travels and (chunk.step < 0) != is_copy:
                raise BrokenProgram(
                    f"{task}: {describe(chunk)} travels at step {chunk.step}, "
                    "but copies, and only they, come before step 0"
                )
    for program, own in zip(programs, staged, strict=True):
        who, chunks = f"rank {program.rank}", (own, *program.shards)
        if own.buffer.box != whole or any(chunk.layer for chunk in chunks):
            raise BrokenProgram(f"{who}: must gather into layer 0 of a buffer of {whole}")
        check_cover(whole, (chunk.box for chunk in chunks), who, "its shards")


def _check_gather(programs: Sequence[Program], tasks: list[Task]) -> None:
    whole, shards = programs[0].problem.whole, _check_copies(programs, tasks)
    for task in tasks:
        (box, reads, writes), staged = task.action, shards[task.rank]
        if isinstance(task.action, Copy):
            continue
        if isinstance(task.action, Sum) or writes:
            raise BrokenProgram(f"{task}: a gather has no sums, and only its copies write chunks")
        if (box.left, box.right) != (whole.left, whole.right):
            raise BrokenProgram(f"{task}: must span all of K")
        if any((c.buffer, c.layer) != (staged.buffer, staged.layer) for c in reads):
            raise BrokenProgram(f"{task}: must read the one buffer that tiles lie over")
        check_cover(box, (chunk.box for chunk in reads), task, "its reads")
        if any(one.step > other.step for one, other in itertools.pairwise(reads)):
            raise BrokenProgram(f"{task}: must list its reads in the order of their arrival")
    _check_products(programs)


def _check_same_box(task: Task) -> None:
    for chunk in task.action.writes:
        if chunk.box != task.action.box:
            raise BrokenProgram(f"{task}: writes {describe(chunk)}, which is not its box")


def _check_products(programs: Sequence[Program]) -> None:
    for program in programs:
        boxes = (action.box for action in program.actions if isinstance(action, Product))
        check_cover(program.problem.whole, boxes, f"rank {program.rank}", "its products")


def _check_reduction(programs: Sequence[Program], order: list[Task]) -> None:
    problem = programs[0].problem
    for program in programs:
        if program.staged and not problem.regathers:
            raise BrokenProgram(f"rank {program.rank}: only a gather or a regather stages a shard")
    _check_products(programs)
    contents: dict[Chunk, Patches] = {}
    results: list[Patches] = [[] for _ in programs]
    for task in order:
        box, reads, writes = task.action
        if isinstance(task.action, Sum):
            total = _add_layers(task, contents)
            contents.update(dict.fromkeys(writes, total))
            if not writes:
                _check_complete(task, total, problem.ranks)
                results[task.rank] += total
        elif isinstance(task.action, Copy) or reads:
            raise BrokenProgram(f"{task}: a reduction has no copies, and only its sums read chunks")
        else:
            for chunk in writes:
                if not _contains(box, chunk.box):
                    raise BrokenProgram(f"{task}: writes {describe(chunk)} outside its box")
                contents[chunk] = [(chunk.box, task.rank)]
    for rank, result in enumerate(results):
        boxes = (box for box, _ in result)
        check_cover(problem.result(rank), boxes, f"rank {rank}", "its final sums")
        if problem.collective == "all-reduce":
            _check_same_bits(rank, result, results[0])
    for chunk, patches in contents.items():
        _check_terms(chunk, patches, problem)


def _add_layers(task: Task, contents: dict[Chunk, Patches]) -> Patches:
    box, reads, writes = task.action
    if [buffer.box for buffer in {chunk.buffer for chunk in reads}] != [box]:
        raise BrokenProgram(f"{task}: its reads must lie in one buffer that has its box")
    _check_same_box(task)
    for chunk in writes:
        # A sum is stored as one run of vectors, with the padding of its rows.
        if (chunk.buffer.box.left, chunk.buffer.box.right) != (box.left, box.right):
            raise BrokenProgram(f"{task}: {describe(chunk)} must have its pitch and whole rows")
    layers: list[Patches] = [[] for _ in range(reads[0].buffer.layers)]
    for chunk in reads:
        layers[chunk.layer] += contents[chunk]
    sums: list[tuple[Box, tuple[Term, ...]]] = [(box, ())]
    for index, layer in enumerate(layers):
        check_cover(box, (patch for patch, _ in layer), task, f"its reads in layer {index}")
        sums = [
            (common, (*terms, term))
            for region, terms in sums
            for patch, term in layer
            if (common := region & patch).area
        ]
    relays = bool(writes) and len(layers) == 1  # what was rounded once is not changed again
    return [(region, terms[0] if relays else terms) for region, terms in sums]


def _partials(term: Term) -> list[int]:
    return [term] if isinstance(term, int) else [rank for part in term for rank in _partials(part)]


def _check_complete(task: Task, total: Patches, ranks: int) -> None:
    for box, term in total:
        counts = Counter(_partials(term))
        for rank in range(ranks):
            if counts[rank] != 1:
                raise BrokenProgram(f"{task}: {box} has rank {rank}'s partial {counts[rank]} times")


def _check_terms(chunk: Chunk, patches: Patches, problem: Problem) -> None:
    """A rig without peers makes up a chunk's contents from its sender and `terms` alone."""
    claimed = sorted((chunk.sender - back) % problem.ranks for back in range(chunk.terms))
    hosts = [
        own for own in problem.ranks_by_host if chunk.sender in own and len(own) == chunk.terms
    ]
    for box, term in patches:
        if (held := sorted(_partials(term))) not in (claimed, *hosts):
            raise BrokenProgram(
                f"rank {chunk.sender}: {describe(chunk)} has terms={chunk.terms}, "
                f"which means the partials of ranks {claimed}, but {box} holds those of {held}"
            )


def _check_same_bits(rank: int, result: Patches, reference: Patches) -> None:
    for box, term in sorted(set(result) - set(reference), key=lambda patch: patch[0]):
        for other_box, other in reference:
            if term != other and (common := box & other_box).area:
                raise BrokenProgram(f"rank {rank}: adds {common} as {term}, but rank 0 as {other}")
