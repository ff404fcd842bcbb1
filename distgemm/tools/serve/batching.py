"""Joins the requests that wait for one model into a batch.

Nothing is ever held back to fill one: a batch is what came while the ranks were busy.
"""

import asyncio
import collections
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from .catalog import Model
from .link import LinkToRanks, Order
from .metrics import Metrics
from .protocol import unavailable
from .settings import Settings

_ALIGNMENT = 16


@dataclass(slots=True)
class _Job:
    unsent: memoryview  # a request may span several batches
    done: asyncio.Future[list[bytes]]
    parts: list[bytes] = field(default_factory=list)


def memory_needed(settings: Settings, models: Sequence[Model]) -> int:
    widest = max(max(model.input_row_bytes, model.output_row_bytes) for model in models)
    return -(-settings.max_batch_rows * widest // _ALIGNMENT) * _ALIGNMENT


class Batcher:
    def __init__(self, settings: Settings, link: LinkToRanks, metrics: Metrics) -> None:
        self._settings, self._link, self._metrics = settings, link, metrics
        self._queues: dict[Model, collections.deque[_Job]] = {}  # in the order of their turns
        self._has_work = asyncio.Event()
        self._failure: str | None = None

    async def warm_up(self, models: Sequence[Model]) -> None:
        """Has the ranks load every model, and run every size of batch on each kind of model."""
        warm = set()
        for model in models:
            kind = model._replace(number=0, name="")
            for rows in [1] if kind in warm else self._settings.batch_sizes():
                await self._link.multiply(Order(model.number, rows))
            warm.add(kind)

    async def multiply(self, model: Model, data: bytes) -> list[bytes]:
        """The output's rows, in one or more parts."""
        if self._failure is not None:
            raise unavailable(self._failure)
        if not data:
            return []
        job = _Job(memoryview(data), asyncio.get_running_loop().create_future())
        self._queues.setdefault(model, collections.deque()).append(job)
        self._has_work.set()
        return await job.done

    async def run(self) -> None:
        while await self._has_work.wait():
            while self._queues:
                model = next(iter(self._queues))
                await self._run_batch(model, self._queues[model])
                if rest := self._queues.pop(model):
                    self._queues[model] = rest
            self._has_work.clear()

    async def _run_batch(self, model: Model, queue: collections.deque[_Job]) -> None:
        """Jobs stay in the queue until they are answered, so that `fail` finds them."""
        memory, row_bytes = self._link.memory, model.input_row_bytes
        room, filled, shares = self._settings.max_batch_rows * row_bytes, 0, []
        for job in queue:
            share = job.unsent[: room - filled]
            memory[filled : filled + len(share)] = share
            job.unsent = job.unsent[len(share) :]
            shares.append(len(share) // row_bytes)
            if (filled := filled + len(share)) == room:
                break

        start = time.perf_counter()
        await self._link.multiply(Order(model.number, sum(shares)))
        self._metrics.count_batch(model, sum(shares), time.perf_counter() - start)

        offset = 0
        for rows in shares:
            job, end = queue[0], offset + rows * model.output_row_bytes
            job.parts.append(memory[offset:end])
            offset = end
            if not job.unsent:
                queue.popleft().done.set_result(job.parts)

    def fail(self, reason: str) -> None:
        """Refuses all jobs, now and later. `run` must have been cancelled."""
        self._failure = reason
        while self._queues:
            for job in self._queues.popitem()[1]:
                job.done.set_exception(unavailable(reason))
