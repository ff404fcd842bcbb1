"""Tokens to the ranks that they chose, and those ranks' results back. Each is one round.

A token keeps the place that a gather would give it, and the places of those that stay away are
left empty. So no rank needs a count, and no routing can overflow a buffer.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from ..comm.transport import Round
from ..runtime.call import Agreed
from ..runtime.group import Group
from ..runtime.task import Plan
from ..schedules import direct, rotate
from ..schedules.program import Chunking, Collective, Problem, Product, Program, Sum
from ..spec import signature
from ..spec.dtypes import name_of
from ..spec.frame import EagerFrame, misalignment
from ..spec.spec import Spec
from .collectives import AllGather
from .reduce import ReduceScatter
from .routing import collect, copy_chosen, padded

# Of all ranks' tokens. NVLink carries so many everywhere in about 11 us, which is less than a round
# takes to meet and to launch a kernel for each peer.
FEW_BYTES = 4 << 20


class _GatherNumbers(AllGather):
    """Of floating-point numbers, which the low-latency kernel can carry."""

    def resolve(self, messages: signature.Messages) -> Agreed:
        agreed = super().resolve(messages)
        return agreed._replace(task=agreed.task._replace(keeps_nans=False))


def _go_everywhere(rows: torch.Tensor, group: Group, sizes: Sequence[int]) -> bool:
    """NCCL sends all rows anyway, and a plain collective takes them to each host only once."""
    size, transport = sum(sizes) * rows.shape[1] * rows.itemsize, group.runtime.transport
    return bool(transport.hosts) or size <= (FEW_BYTES if transport.inbox_bytes else 0)


@functools.lru_cache(maxsize=64)
def _programs(problem: Problem) -> tuple[Program, ...]:
    if problem.collective == "gather":
        return rotate.build(problem, Chunking(batch=problem.ranks - 1))
    return direct.build(problem, Chunking())


@contextlib.contextmanager
def _round(
    collective: Collective, rows: torch.Tensor, group: Group, sizes: Sequence[int]
) -> Iterator[Round]:
    runtime, transport = group.runtime, group.runtime.transport
    step, schedule = ("dispatch", "rotate") if collective == "gather" else ("combine", "direct")
    with runtime.turn():
        shared = signature.Shared(
            dtype=name_of(rows.dtype),
            hidden_size=rows.shape[1],
            sizes=list(sizes),
            capturing=transport.is_capturing(),
        )
        message = signature.encode(f"the experts' {step}", shared, None)
        signature.compare(runtime.agreement.exchange(message, "MixtureOfExperts"))
        programs = _programs(Problem(collective, tuple(sizes), padded(rows.shape[1])))
        transport.reserve(max(program.elements for program in programs) * rows.itemsize)
        why = runtime.why("a token goes to the ranks of its experts")
        runtime.last_plan = Plan(
            schedule, runtime.backend, transport.name, Chunking(), None, math.nan, why
        )
        with runtime.poisoning_on_error():
            yield transport.open(programs[group.rank], rows.dtype)


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    if missing := padded(rows.shape[1]) - rows.shape[1]:
        return F.pad(rows, (0, missing)).contiguous()
    if rows.is_contiguous() and not misalignment(rows):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def dispatch(
    x: torch.Tensor, chosen: torch.Tensor | None, group: Group, sizes: Sequence[int]
) -> torch.Tensor:
    """A row for every rank's token. Only those that chose this rank are sure to be filled.

    `chosen` is `[ranks, all tokens]` and the same on every rank. None means that all are.
    """
    if chosen is None or _go_everywhere(x, group, sizes):
        spec = Spec("all_gather", "x", sizes=tuple(sizes))
        return group.runtime.run(_GatherNumbers, spec, [x])[0]
    with _round("gather", x, group, sizes) as round:
        program, frame, rows = round.program, EagerFrame(x.device), _aligned(x)
        assert program.staged is not None
        own = program.problem.block(group.rank)
        chosen = chosen.contiguous()
        round.begin(frame, rows)
        for chunk in program.departures:
            round.send_chosen(frame, rows, chosen[chunk.rank, own.top : own.bottom], chunk)
        round.wait(frame, program.arrivals)
        result = copy_chosen(round.layers(program.staged.buffer)[0], chosen[group.rank])
        round.finish(frame, [result])
        return result[:, : x.shape[1]].contiguous()


@torch.no_grad()
def combine(
    partial: torch.Tensor, chosen: torch.Tensor | None, group: Group, sizes: Sequence[int]
) -> torch.Tensor:
    """For each of this rank's tokens, the sum of its rows on the ranks that it chose.

    The other rows of `partial` must be zeros.
    """
    if chosen is None or _go_everywhere(partial, group, sizes):
        spec = Spec("reduce_scatter", "x", sizes=tuple(sizes))
        return group.runtime.run(ReduceScatter, spec, [partial])[0]
    with _round("scatter", partial, group, sizes) as round:
        program, frame, rows = round.program, EagerFrame(partial.device), _aligned(partial)
        own = program.problem.block(group.rank)
        chosen = chosen.contiguous()
        result = rows.new_empty((0, rows.shape[1]))
        round.begin(frame, None)
        for action in program.actions:
            part = slice(action.box.top, action.box.bottom)
            if isinstance(action, Product) and (chunk := action.writes[0]).travels:
                round.send_chosen(frame, rows[part], chosen[group.rank, part], chunk)
            elif isinstance(action, Product):
                round.view(chunk).copy_(rows[part])
            elif isinstance(action, Sum):
                places = torch.arange(group.size * own.rows, dtype=torch.int32, device=rows.device)
                places = places.view(group.size, -1).where(chosen[:, part], -1).T.contiguous()
                round.wait(frame, action.reads)
                result = collect(round.layers(action.reads[0].buffer).flatten(0, 1), places)
        round.finish(frame, [result])
        return result[:, : partial.shape[1]].contiguous()
