"""Takes a group's agreed calls to a backend, and remembers what it prepared for them."""

import dataclasses
import marshal
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch

from ..comm.agreement import Agreement
from ..comm.failure import Cause
from ..comm.transport import Round, Transport
from ..cuda.arguments import MAX_PANELS
from ..gemms import library
from ..gemms.local import hopper_multiply, in_launches, run_locally
from ..schedules import build_programs
from ..schedules.cost import Link
from ..schedules.program import Program
from ..spec.dtypes import DTYPES
from ..spec.epilogue import Epilogue
from ..spec.scaled_rows import copy_shard
from ..spec.work import Multiply, Tensors, Work, layouts_of
from . import planner
from .planner import Plan, Setting, Task
from .recent import Recent
from .stepwise import Stepwise

_PLANS_KEPT = 1024
_EXECUTORS_KEPT = 256  # each holds at most one graph of copies


class Executor(Protocol):
    needs_only_addresses: bool  # of work that is laid out like its last

    @property
    def round(self) -> Round: ...

    def __call__(self, call: int, work: Work) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """With nothing to exchange there is no program."""

    task: Task
    plan: Plan
    program: Program | None


def room_for_gathered(task: Task, device: torch.device) -> torch.Tensor:
    """For all shards, as they are sent."""
    whole = task.problem.whole
    return torch.empty((whole.rows, whole.columns), dtype=DTYPES[task.sent_type], device=device)


class _PoisonOnError:
    """Once the ranks have agreed on a call, the others would wait for one that drops out."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is not None and self._agreement.size > 1:
            self._agreement.poison(Cause.RAISED, self._agreement.rank)


class Runtime:
    """`backend` is the best that all ranks have; if the user `named` it, nothing else will do."""

    def __init__(
        self, transport: Transport, link: Link, backend: str, *, named: bool, remark: str = ""
    ) -> None:
        self.transport, self.agreement, self.link = transport, transport.agreement, link
        self.backend, self._named, self._remark = backend, named, remark
        self.poison_on_error = _PoisonOnError(self.agreement)
        self.last_plan: Plan | None = None
        self._prepared: Recent[object, Prepared] = Recent(_PLANS_KEPT)
        self._executors: Recent[object, Executor] = Recent(_EXECUTORS_KEPT, self._release)
        self._rounds: Recent[object, Round] = Recent(_EXECUTORS_KEPT, lambda old: old.release())
        self.repeats: Recent[object, Any] = Recent(_EXECUTORS_KEPT)  # the operations' short cuts

    def _release(self, executor: Executor) -> None:
        self.repeats.clear()  # any of them may lead to it
        executor.round.release()

    @property
    def sms(self) -> int:
        return self.transport.sms

    def reject(self, error: TypeError | ValueError) -> NoReturn:
        """Raises on every rank, whichever step or operation the others are waiting in."""
        from ..ops import signature

        signature.reject(self.agreement, "setting up", error)

    def from_every_rank(self, step: str, value: Any) -> tuple[Any, ...]:
        """Each rank's small, plain value. A rank that is in another step is noticed."""
        from ..ops import signature

        message = marshal.dumps((step, {}, ((value,), (), (), [], 0, False)), 2)
        ranks = signature.compare(self.agreement.exchange(message))[1]
        return tuple(rank.a_shape[0] for rank in ranks)

    def backend_for(self, dtype: str) -> str:
        if self.backend != "hopper" or dtype != "float32":
            return self.backend
        if self._named:
            raise TypeError("a has dtype float32, which the hopper backend does not take")
        return "portable"

    def prepare(self, task: Task, schedule: str, sms: int) -> Prepared:
        """Plans the call and makes room for it. Raises on every rank or on none."""
        key = task, schedule, sms
        if prepared := self._prepared.get(key):
            return prepared
        backend, remarks = self.backend_for(task.variant.dtype), [self._remark]
        if backend != self.backend:
            remarks.append("float32 needs the portable backend")
        setting = Setting(backend, self.transport.name, self.link, sms)
        with self.poison_on_error:
            plan = planner.plan(task, setting, schedule)
        plan = dataclasses.replace(plan, why="; ".join(filter(None, [plan.why, *remarks])))
        return self._prepared.put(key, self.follow(task, plan))

    def follow(self, task: Task, plan: Plan) -> Prepared:
        problem = task.problem
        if problem.ranks == 1 or problem.whole.area == 0:
            return Prepared(task, plan, None)
        programs = build_programs(problem, plan.schedule, plan.chunking)
        self.transport.reserve(max(program.elements for program in programs) * task.element_size)
        return Prepared(task, plan, programs[self.transport.rank])

    def open(self, programs: Sequence[Program], dtype: torch.dtype) -> Round:
        """A round for an operation that runs the actions itself. All ranks must call."""
        self.transport.reserve(max(program.elements for program in programs) * dtype.itemsize)
        program = programs[self.transport.rank]
        key = program, dtype, self.sms
        with self.poison_on_error, self.transport.current():
            return self._rounds.get(key) or self._rounds.put(
                key, self.transport.open(program, dtype)
            )

    def run(self, prepared: Prepared, work: Work) -> Multiply | None:
        """May return a quicker form for these layouts, which reads only the tensors' addresses."""
        self.last_plan = prepared.plan
        with self.transport.current():
            if prepared.program is None:
                self._run_alone(prepared, work)
                return None
            if prepared.task.problem.collective == "gather":
                work = work.without_empty_outputs()
            if len(work.bs) > MAX_PANELS:
                self._gather_for_many(prepared, work)
                return None
            key, executor = self._execute(prepared, work)
        if not executor.needs_only_addresses or work.gathered is not None:
            return None
        gathers, gathers_b = work.shard is not None, work.gathers_b

        def again(a: torch.Tensor, bs: Tensors, outputs: Tensors, epilogue: Epilogue) -> None:
            self.last_plan = prepared.plan
            self._executors.get(key)  # it has been used, so it is not the next to go
            shard = None if not gathers else bs[0] if gathers_b else a
            with self.transport.current():
                executor(self.agreement.call, Work(a, bs, outputs, epilogue, shard, gathers_b))

        return again

    def multiply_on(self, backend: str) -> Multiply:
        if backend != "hopper":
            return library.multiply
        return hopper_multiply(self.transport.gpu, self.sms)

    def _run_alone(self, prepared: Prepared, work: Work) -> None:
        problem, shard = prepared.task.problem, work.sent()
        if shard is not None and problem.whole.area and work.gathered is not None:
            copy_shard(work.gathered, shard)
        if problem.collective == "gather" and not problem.whole.area:
            work = work.with_gathered(room_for_gathered(prepared.task, work.a.device))
        run_locally(self.multiply_on(prepared.plan.backend), work)

    def _gather_for_many(self, prepared: Prepared, work: Work) -> None:
        gathered = work.gathered
        if gathered is None:
            gathered = room_for_gathered(prepared.task, work.a.device)
        first, *rest = in_launches(work)
        self._execute(prepared, first._replace(gathered=gathered))
        for part in rest:
            run_locally(self.multiply_on(prepared.plan.backend), part.with_gathered(gathered))

    def _execute(self, prepared: Prepared, work: Work) -> tuple[object, Executor]:
        key: object = prepared, self.sms
        if prepared.plan.kernel is not None:
            shards = () if work.shard is None else (work.shard,)
            key = (
                key,
                layouts_of(work.a, *work.bs, *work.results(), *shards),
                work.epilogue.layout(),
            )
        executor = self._executors.get(key) or self._executors.put(key, self._build(prepared, work))
        executor(self.agreement.call, work)
        return key, executor

    def _build(self, prepared: Prepared, work: Work) -> Executor:
        assert prepared.program is not None
        round = self.transport.open(prepared.program, DTYPES[prepared.task.sent_type])
        if prepared.plan.kernel is None:
            return Stepwise(round, self.multiply_on(prepared.plan.backend))
        from .fused import fuse

        return fuse(round, prepared.plan.kernel, work)

    def last_executor(self) -> Executor:
        return self._executors.latest()

    def forget(self) -> None:
        """Drops what was prepared for earlier calls."""
        self._prepared.clear()
        self._executors.clear()
        self._rounds.clear()

    def close(self) -> None:
        try:
            with self.transport.current():
                self.transport.drain()
                self.forget()
                self.transport.close()
        finally:
            self.agreement.close()
