"""The road from a spec to its kernels: check it once, agree, bind it once, and run its steps."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ..comm.failure import Cause
from ..comm.transport import Round, Transport
from ..cuda import sm_limit
from ..cuda.arguments import MAX_PANELS
from ..errors import DistGemmError
from ..gemms.families import FAMILIES, local_family, refuse_unless_taken
from ..gemms.hopper.config import Form, Grouping, Variant
from ..schedules import nccl
from ..schedules.cost import Link
from ..spec import signature
from ..spec.dtypes import DTYPES
from ..spec.frame import Frame, locate
from ..spec.matrices import Matrices
from ..spec.scaled_rows import copy_shard
from ..spec.spec import Layout, Spec
from . import planner
from .call import Agreed, Call, Site
from .executors import EXECUTORS, Binding
from .task import Plan, Setting, Task

_CALLS_KEPT = 2048
_BOUNDS_KEPT = 512  # for each group. Each holds its tables, and at most one graph of copies.

Tensors = Sequence[torch.Tensor]


class Bound:
    """A call that is ready to run on any tensors with its layouts."""

    plan: Plan | None = None
    round: Round | None = None
    sizes: Sequence[int] = ()
    large_results: list[int] | None = None
    current: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __init__(self, frame: Frame, results: Tensors, device: torch.device) -> None:
        self._allocators = [
            functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in frame.allocations
        ]
        self._steps, self._results = frame.steps, [locate(result)[0] for result in results]

    def __call__(self, tensors: Tensors) -> list[torch.Tensor]:
        slots: Any = [*tensors]
        for allocate in self._allocators:
            slots.append(allocate())
        for step in self._steps:
            step(slots)
        return [slots[slot] for slot in self._results]


@functools.lru_cache(maxsize=_CALLS_KEPT)
def _parse(kind: type[Call], spec: Spec, layouts: tuple[Any, ...], site: tuple[Any, ...]) -> Call:
    return kind(spec, [*map(Layout._make, layouts)], Site(*site))


def check(kind: type[Call], spec: Spec, tensors: Tensors, site: tuple[Any, ...]) -> Call:
    """Validates a call, unless one like it has been."""
    try:
        layouts = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    except RuntimeError:
        for name, tensor in zip(spec.roles.split(","), tensors, strict=True):
            if tensor.layout is not torch.strided:
                raise TypeError(f"{name} must be dense, but has layout {tensor.layout}") from None
        raise
    try:
        return _parse(kind, spec, tuple(layouts), site)
    except TypeError:  # perhaps an option has no hash, and then its check names it
        _parse.__wrapped__(kind, spec, tuple(layouts), site)
        raise


def run_locally(
    kind: type[Call], spec: Spec, tensors: Tensors, backend: str | None = None, sms: int = 0
) -> list[torch.Tensor]:
    """By default on the best backend for the tensors' device, and on all its SMs."""
    call = check(kind, spec, tensors, (None, 0, 1, sms or sm_limit.limit, False, backend))
    aliased = call.aliased(tensors) if call.writes else ()
    bound: Bound = call.bound.get(aliased) or call.bound.setdefault(aliased, _bind(call, aliased))
    with bound.current():
        return bound(tensors)


def _bind(call: Call, aliased: tuple[bool, ...]) -> Bound:
    gpu, sms, capability, current = None, 0, None, Bound.current
    if call.device.type == "cuda":
        from ..cuda.driver import get_device

        gpu = get_device(call.device.index)
        sms, capability, current = (
            min(gpu.sms, call.site.sms or gpu.sms),
            gpu.capability,
            gpu.current,
        )
    named = call.site.backend
    family = FAMILIES[named] if named else local_family(call.dtype, capability)
    frame = call.frame.fork()
    with current():
        execute = functools.partial(family.bind, gpu, sms, frame)
        bound = Bound(frame, call.bind(frame, None, aliased, execute), call.device)
    bound.current = current
    return bound


forget_calls = _parse.cache_clear


class Runtime:
    """`backend` is the best that all ranks have; if the user `named` it, nothing else will do."""

    def __init__(
        self, transport: Transport, link: Link, backend: str, *, named: bool, remark: str = ""
    ) -> None:
        self.transport, self.agreement, self.link = transport, transport.agreement, link
        self.backend, self.named, self.remark = backend, named, remark
        self.network: Link | None = None  # between hosts, if `link` is only within one
        self.shares_gpus = False
        # By collective: the rows from which `distgemm doctor` has seen the Ampere kernel win.
        self.ampere_rows: Mapping[str, int] = {}
        self.last_plan: Plan | None = None
        self.last_sizes: Sequence[int] = ()  # of the shards that the latest call gathered
        self._cache = collections.OrderedDict[Hashable, Bound]()  # least recently used first
        self._place = transport.device, transport.rank, transport.size
        self._shares_turns, self._overlapped = transport.size > 1, False

    def check(
        self, kind: type[Call], spec: Spec, tensors: Tensors
    ) -> tuple[Call, tuple[bool, ...]]:
        """Raises on every rank. The device must be current."""
        transport = self.transport
        capturing = self._shares_turns and transport.is_capturing()
        try:
            call = check(kind, spec, tensors, (*self._place, transport.sms, capturing, None))
            return call, call.aliased(tensors) if call.writes else ()
        except (TypeError, ValueError) as error:
            self.reject(error)

    def run(self, kind: type[Call], spec: Spec, tensors: Tensors) -> list[torch.Tensor]:
        transport, among_others = self.transport, self._shares_turns
        if among_others and not transport.turn.acquire(False):
            self._refuse_overlap()
        try:
            with transport.current():
                call, aliased = self.check(kind, spec, tensors)
                if among_others:
                    messages = self.agreement.exchange(call.message, spec.operation)
                else:
                    messages = (call.message,)
                if (bound := self._cache.get(key := (call, messages, aliased))) is None:
                    bound = self._keep(key, self._bind(call, messages, aliased))
                else:
                    self._cache.move_to_end(key)
                    if bound.large_results is not None:
                        self._hold(bound.large_results, spec.operation)
                self.last_plan, self.last_sizes = bound.plan, bound.sizes
                try:
                    results = bound(tensors)
                    if self._overlapped:
                        self.agreement.raise_if_failed()
                except BaseException as error:
                    self._poison()
                    for slot in call.writes if isinstance(error, DistGemmError) else ():
                        tensors[slot].detach().fill_(torch.nan)  # or it might look valid
                    raise
                return results
        finally:
            if among_others:
                transport.turn.release()

    def _refuse_overlap(self) -> NoReturn:
        """The other ranks cannot tell which thread's call they have met, so all must stop."""
        self._overlapped = True
        self.agreement.poison(Cause.THREADS_OVERLAP, self.agreement.rank)
        self.agreement.raise_if_failed()
        raise AssertionError("a poisoned group raises")

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """For what meets the other ranks outside `run`."""
        if self._shares_turns and not self.transport.turn.acquire(False):
            self._refuse_overlap()
        try:
            with self.transport.current():
                yield
        finally:
            if self._shares_turns:
                self.transport.turn.release()

    def _poison(self) -> None:
        """Once the ranks have agreed on a call, the others would wait for one that drops out."""
        if self._shares_turns:
            self.agreement.poison(Cause.RAISED, self.agreement.rank)

    @contextlib.contextmanager
    def poisoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._poison()
            raise

    def reject(self, error: TypeError | ValueError) -> NoReturn:
        """Takes this rank's turn, so that the others raise too and the group stays in step."""
        self.agreement.exchange(signature.encode_rejection(error))
        raise error

    def from_every_rank(self, step: str, value: Any) -> tuple[Any, ...]:
        """Each rank's small, plain value. A rank that is in another step is noticed."""
        with self.turn():
            messages = self.agreement.exchange(signature.encode(step, signature.Shared(), value))
        return tuple(signature.compare(messages)[1])

    def backend_for(
        self, dtype: str, grouping: Grouping | None = None, form: Form = "dense"
    ) -> str:
        return self._backend_for(Variant(dtype, grouping=grouping, form=form))[0]

    def _backend_for(self, variant: Variant) -> tuple[str, str]:
        """And why, if it is not the group's own."""
        if self.named:
            refuse_unless_taken(self.backend, variant)
        if FAMILIES[self.backend].lacks(variant):
            return "portable", f"{variant.dtype} needs the portable backend"
        return self.backend, ""

    def _backend_of(self, task: Task) -> tuple[str, str]:
        if not task.extents:
            return self.backend, ""
        fewest = self.ampere_rows.get(task.problem.collective, math.inf)
        rows = task.shape(task.problem.whole).rows
        if rows >= fewest and not FAMILIES["ampere"].lacks(task.variant):
            return "ampere", f"distgemm doctor timed this backend faster from {fewest} rows on"
        return self._backend_for(task.variant)

    def _hold(self, sizes: list[int], operation: str) -> list[torch.Tensor]:
        """Finds out together whether every rank has the memory for its results.

        Once the blocks are dropped, torch's allocator keeps them for the call to take.
        """
        blocks, problem, device = [], None, self.transport.device
        try:
            blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        except RuntimeError as error:
            reason = str(error).partition("\n")[0][:200]
            problem = f"{operation} needs {sum(sizes):,} bytes for its results ({reason})"
        self.agreement.confirm(problem, operation)
        return blocks

    def _plan(self, agreed: Agreed, schedule: str) -> Plan:
        backend, reason = self._backend_of(task := agreed.task)
        remarks = [reason]
        has_inbox = self.transport.inbox_bytes > 0
        setting = Setting(backend, self.transport.name, self.link, agreed.sms, has_inbox)
        setting = setting._replace(
            network=self.network, hosts=self.transport.hosts, shares_gpus=self.shares_gpus
        )
        if schedule == nccl.NAME and not setting.has_nccl:
            raise ValueError(
                f"schedule 'nccl' needs a group that uses NCCL, but this one uses "
                f"{setting.transport}; on GPUs, give init transport='nccl'"
            )
        with self.poisoning_on_error():
            plan = planner.plan(task, setting, schedule)
        return dataclasses.replace(plan, why=self.why(plan.why, *remarks))

    def why(self, *reasons: str) -> str:
        """For a plan. It ends with any reason that the group is not the best there could be."""
        return "; ".join(filter(None, [*reasons, self.remark]))

    @torch.inference_mode(False)  # its views of the group's memory serve calls in any mode
    def _bind(self, call: Call, messages: signature.Messages, aliased: tuple[bool, ...]) -> Bound:
        agreed, transport = call.resolve(messages), self.transport
        agreed = agreed._replace(task=agreed.task.on_hosts(transport.hosts))
        task, large = agreed.task, call.result_bytes(agreed)
        # First, because planning an impossible size takes long. Held, so that the group's memory
        # does not grow into it.
        _held = None if large is None else self._hold(large, call.spec.operation)
        plan = self._plan(agreed, call.spec.schedule)
        travels = task.problem.ranks > 1 and task.problem.whole.area > 0
        if travels:
            transport.reserve(EXECUTORS[plan.executor].workspace(task, plan))
        multiply = functools.partial(FAMILIES[plan.backend].bind, transport.gpu, transport.sms)
        frame, rounds, hoppers = call.frame.fork(), [], self.backend == "hopper"
        binding = Binding(frame, transport, multiply, task, plan, agreed.sms, hoppers)

        def execute(matrices: Matrices) -> None:
            if travels:
                rounds.append(_exchange(binding, matrices))
            else:
                _alone(binding, matrices)

        with self.poisoning_on_error():
            bound = Bound(frame, call.bind(frame, agreed, aliased, execute), call.device)
        bound.plan, bound.round = plan, next(iter(rounds), None)
        bound.sizes, bound.large_results = agreed.sizes, large
        return bound

    def _keep(self, key: Hashable, bound: Bound) -> Bound:
        self._cache[key] = bound
        self._shrink_to(_BOUNDS_KEPT)
        return bound

    def _shrink_to(self, count: int) -> None:
        while len(self._cache) > count:
            if round := self._cache.popitem(last=False)[1].round:
                round.release()

    def forget(self) -> None:
        """Drops what was bound for earlier calls."""
        self._shrink_to(0)

    def close(self) -> None:
        try:
            with self.transport.current():
                self.transport.drain()
                self.forget()
                self.transport.close()
            # Before leaving, or it could be the peers' complaint that this rank has left.
            if not self.agreement.failure_reported:
                self.agreement.raise_if_failed()
        finally:
            self.agreement.close()


def _gathered_of(binding: Binding, matrices: Matrices) -> torch.Tensor:
    if matrices.gathered is not None:
        return matrices.gathered
    whole = binding.task.problem.whole
    return binding.frame.empty((whole.rows, whole.columns), DTYPES[binding.task.sent_type])


def _alone(binding: Binding, matrices: Matrices) -> None:
    """With one rank, or with nothing to send."""
    problem, shard = binding.task.problem, matrices.sent()
    if shard is not None and problem.whole.area and matrices.gathered is not None:
        copy_shard(binding.frame, matrices.gathered, shard)
    if problem.collective == "gather" and not problem.whole.area:
        matrices = matrices.with_gathered(_gathered_of(binding, matrices))
    binding.multiply(binding.frame, matrices)
    matrices.normalise(binding.frame)


def _exchange(binding: Binding, matrices: Matrices) -> Round | None:
    executor = EXECUTORS[binding.plan.executor]
    if binding.task.problem.collective == "gather":
        matrices = matrices.without_empty_outputs()
    if len(matrices.outputs) <= MAX_PANELS:
        return executor.bind(binding, matrices)
    # A round takes only so many of a list of `b`. The others multiply what it has gathered.
    gathered, panels = _gathered_of(binding, matrices), range(len(matrices.bs))
    first = matrices.of_panels(panels[:MAX_PANELS])._replace(gathered=gathered)
    round = executor.bind(binding, first)
    binding.multiply(binding.frame, matrices.of_panels(panels[MAX_PANELS:]).with_gathered(gathered))
    return round
