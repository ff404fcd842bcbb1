"""Sets out the planner's choice for a call: its rivals, the ranks' shares, and the traffic."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence

from ..gemms.hopper.config import Variant
from ..runtime import planner
from ..runtime.executors import EXECUTORS
from ..runtime.task import Option, Setting, Task
from ..schedules import build_programs, nccl
from ..schedules.checker import crossings
from ..schedules.inbox import HALF_BYTES
from ..schedules.program import SPANS, Chunk, Chunking, Program, split
from .bench.case import Case

Row = dict[str, str]

_MOST_LISTED = 8
_KERNELS = {
    "low-latency": "one whole GEMM and a low-latency kernel",
    "nccl": "one whole GEMM and NCCL's kernel",
}


def task_of(case: Case, sent_type: str) -> Task:
    """What the ranks agree on for such a call."""
    m, n, k = case.local()
    variant = Variant(case.dtype, case.result_dtype, form=case.form)
    if case.collective == "gather":
        return Task(case.problem(), (m if case.columns else n,), variant, case.columns)
    return Task(case.problem(), (k,), variant._replace(output=sent_type))


def in_binary_units(size: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> power:
            return f"{size / (1 << power):.4g} {unit}"
    return f"{size} B"


def in_words(chunking: Chunking) -> str:
    words = ["whole blocks" if chunking.slabs == 1 else f"each block in {chunking.slabs} pieces"]
    if chunking.turns:
        which = "first" if 1 in chunking.turns else "last"
        words = [f"whole blocks, but the {which} to arrive in {chunking.slabs} pieces"]
    words += [f"announced {chunking.batch} at a time"] * (chunking.batch > 1)
    words += ["the later half multiplied at once"] * chunking.joined
    words += [SPANS[chunking.span]] if chunking.span in SPANS else []
    return ", ".join(words + ["sent by the GEMM kernel itself"] * chunking.pushed)


def kernels_of(schedule: str, chunking: Chunking, executor: str) -> str:
    if executor == "stepwise":
        whole = schedule == "sequential" or chunking.span == "all"
        return "one whole GEMM" if whole else "a GEMM for each part"
    return _KERNELS.get(executor, "one kernel for the whole GEMM")


def _listed(numbers: Sequence[int]) -> str:
    """Ascending numbers, with the middle of an even run left out."""
    if len(numbers) > 4 and list(numbers) == list(
        range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0])
    ):
        return f"{numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    if len(numbers) > _MOST_LISTED:
        return f"{', '.join(map(str, numbers[:3]))}, ..., {numbers[-1]}"
    return ", ".join(map(str, numbers))


class Explanation:
    def __init__(self, case: Case, played: Case, sent_type: str, setting: Setting) -> None:
        """The plan is that of `played`, which may have fewer rows."""
        self._case, self._setting = case, setting
        task, planned = (
            task_of(each, sent_type).on_hosts(setting.hosts) for each in (case, played)
        )
        self._task, self.plan = task, planner.plan(planned, setting, case.schedule)
        self._ends = [*itertools.accumulate(task.problem.sizes)]  # of the ranks' blocks
        self._programs: Sequence[Program] = ()
        if self.plan.schedule != nccl.NAME:
            self._programs = build_programs(task.problem, self.plan.schedule, self.plan.chunking)
        # The planner compares schedules on rounded sizes, so its rivals are timed on those too.
        self._compared = planner.similar(planned)

    @property
    def shared_bytes(self) -> int:
        """Of buffers, on each rank."""
        if self.plan.executor == "low-latency":
            return 2 * HALF_BYTES
        if not self._programs:
            return EXECUTORS[self.plan.executor].workspace(self._task, self.plan)
        return max(program.elements for program in self._programs) * self._task.element_size

    def between_hosts(self) -> str | None:
        """What crosses the network in all, where the program says."""
        if not (self._programs and self._setting.hosts):
            return None
        sent, fewest = map(self._size, crossings(self._programs))
        return f"{sent} in all, where the least possible is {fewest}"

    def left_out(self) -> dict[str, str]:
        """The schedules that `auto` does not consider, and why."""
        return planner.left_out(self._compared, self._setting)

    def _best_options(self) -> Iterator[Option]:
        plan = self.plan
        chosen = Option(
            plan.predicted_seconds, plan.schedule, plan.chunking, plan.kernel, plan.executor
        )
        for name in dict.fromkeys(
            [*planner.candidates(self._task, self._setting), self.plan.schedule]
        ):
            found = list(planner.options_for(self._compared, self._setting, name, named=False))
            for executor in dict.fromkeys(option.executor for option in found):
                best = min((each for each in found if each.executor == executor), key=planner.cost)
                is_chosen = (name, executor) == (plan.schedule, plan.executor)
                yield chosen if is_chosen else best

    def alternatives(self) -> list[Row]:
        """The best of each schedule and way of launching, fastest first."""
        plan, left_out = self.plan, self.left_out()
        return [
            {
                "schedule": schedule,
                "predicted": f"{seconds * 1e6:.1f} us",
                "kernels": f"one, with tiles of {kernel}"
                if kernel
                else kernels_of(schedule, chunking, executor),
                "sending": in_words(chunking),
                "verdict": "chosen"
                if (schedule, executor) == (plan.schedule, plan.executor)
                else "only by name" * (schedule in left_out),
            }
            for seconds, schedule, chunking, kernel, executor in sorted(
                self._best_options(), key=lambda option: option.seconds
            )
        ]

    def holdings(self) -> list[Row]:
        """Each rank's parts of A, B and the result D = A @ B."""
        case = self._case

        def row(rank: int) -> Row:
            def part(extent: int) -> str:
                sizes = split(extent, case.ranks)
                return f"{sum(sizes[:rank])}:{sum(sizes[: rank + 1])}"

            m, n, k = part(case.rows), part(case.n), part(case.k)
            if case.collective == "gather":
                holds = f"A[{m}, :], B[:, {n}]"
                gets = f"D[{m}, :]" if case.columns else f"D[:, {n}]"
            else:
                holds = f"A[:, {k}], B[{k}, :]"
                gets = f"D[:, {n}]" if case.columns else f"D[{m}, :]"
            return {
                "rank": str(rank),
                "holds": holds,
                "multiplies": "x".join(map(str, case.local(rank))),
                "gets": "all of D" if case.collective == "all-reduce" else gets,
                "sends": self._size(sum(c.box.area for c in self._programs[rank].departures))
                if self._programs
                else "-",
            }

        if case.ranks <= _MOST_LISTED:
            return [row(rank) for rank in range(case.ranks)]
        return [row(0), row(1), dict.fromkeys(row(0), "..."), row(case.ranks - 1)]

    def traffic(self) -> list[Row]:
        """Who sends what to whom. Steps that differ only in their slab share a row."""
        ranks = self._case.ranks
        alike: dict[tuple[str, str], list[Chunk]] = collections.defaultdict(list)
        departures = (chunk for program in self._programs for chunk in program.departures)
        for chunk in sorted(departures, key=lambda chunk: chunk.step):
            alike[self._receiver(chunk), self._contents(chunk)].append(chunk)
        rows = []
        for (receiver, contents), chunks in alike.items():
            senders = sorted({chunk.sender for chunk in chunks})
            steps = sorted({chunk.step for chunk in chunks})
            largest = self._size(max(chunk.box.area for chunk in chunks))
            rows.append(
                {
                    "step": _listed(steps),
                    "from rank r": "every rank" if len(senders) == ranks else _listed(senders),
                    "to": receiver,
                    "what": contents,
                    "size": largest if len(steps) == 1 else f"{len(steps)} pieces of {largest}",
                }
            )
        return rows

    def _size(self, elements: int) -> str:
        return in_binary_units(elements * self._task.element_size)

    def _receiver(self, chunk: Chunk) -> str:
        problem = self._task.problem
        if problem.hosts:
            return "another host" if problem.crosses(chunk) else "its own host"
        return f"r+{(chunk.rank - chunk.sender) % problem.ranks}"

    def _contents(self, chunk: Chunk) -> str:
        problem = self._task.problem
        if problem.collective == "gather":
            if not (problem.block(chunk.sender) & chunk.box).area:
                return "a shard from another host"
            return f"its shard of {'B' if self._case.columns else 'A'}"
        if self.plan.schedule == "one-shot":
            return "its partial sum of all of D"
        owner = bisect.bisect(self._ends, chunk.box.left if problem.axis else chunk.box.top)
        distance = (owner - chunk.sender) % problem.ranks
        block = f"block r+{distance}" if distance else "block r"
        if problem.hosts:
            block = "a block"
        if chunk.terms == 1:
            return f"its partial sum of {block}"
        if chunk.terms == problem.ranks:
            return f"the total of {block}"
        if self.plan.schedule == "hierarchical":
            return f"its host's sum of {block}"
        return f"{chunk.terms} ranks' running sum of {block}"
