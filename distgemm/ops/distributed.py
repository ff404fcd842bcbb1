"""What the distributed operations do alike: agree on the call, then plan and run it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from ..gemms.hopper.config import Variant, form_of
from ..runtime.group import Group
from ..runtime.planner import Task
from ..runtime.runtime import Prepared
from ..schedules import SCHEDULES
from ..schedules.program import Collective
from ..spec.dtypes import name_of
from ..spec.work import Work
from . import signature
from .operands import Operands, Shape, check_choice
from .repeat import Repeat, fingerprint
from .results import Folding, Results
from .room import Room, hold_room, room_for

_SCHEDULE_NAMES = {collective: ("auto", *names) for collective, names in SCHEDULES.items()}


class Agreed(NamedTuple):
    """What follows from all ranks' signatures. Every rank derives the same."""

    task: Task
    sms: int
    shapes: list[list[Shape]]  # of each rank's results
    folding: Folding


def check_group(group: object) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must come from distgemm.init(), not be a {type(group).__name__}")


def shared_part(operands: Operands, collective: Collective, schedule: str) -> dict[str, object]:
    check_choice("schedule", schedule, _SCHEDULE_NAMES[collective])
    return {
        "dtype": name_of(operands.a.dtype),
        "b's dtype": name_of(operands.bs[0].dtype),
        "b being sparse": bool(operands.encoding.compressed),
        "out_dtype": name_of(operands.out_dtype),
        "activation": operands.activation,
        "alpha": operands.alpha,
        "schedule": schedule,
    }


def agreed_variant(shared: Mapping[str, Any], ranks: list[signature.Local], output: str) -> Variant:
    """Of the kernel that the ranks plan for."""
    form = form_of(shared["dtype"], any(rank.blocked for rank in ranks), shared["b being sparse"])
    return Variant(shared["dtype"], output, form=form)


class Call:
    """One call's way through the agreement and the runtime. First try `repeat`."""

    def __init__(self, group: Group, operation: str) -> None:
        check_group(group)
        self.runtime, self._operation = group.runtime, operation
        self._capturing, self._sms = self.runtime.transport.is_capturing(), self.runtime.sms
        self._messages: signature.Messages | None = None
        self._room: Room = None

    def repeat(
        self, a: torch.Tensor, b: object, keywords: Mapping[str, Any], *options: object
    ) -> Any:
        """The result, if all ranks are repeating a call; otherwise None."""
        runtime = self.runtime
        self._key = fingerprint(
            keywords, a, b, self._operation, self._capturing, self._sms, *options
        )
        known = runtime.repeats.get(self._key)
        if known is None:
            return None
        messages, room, repeat = known
        self._messages = runtime.agreement.exchange(
            messages[runtime.agreement.rank], self._operation
        )
        if self._messages != messages:
            return None
        self._hold(room)
        with runtime.poison_on_error:
            return repeat(a, b, keywords)

    def reject(self, error: TypeError | ValueError) -> NoReturn:
        signature.reject(self.runtime.agreement, self._operation, error)

    def agree(self, operands: Operands, shared: dict[str, object]) -> signature.Messages:
        if self._messages is None:
            shared["being captured in a graph"] = self._capturing
            shapes = tuple(operands.a.shape), tuple(operands.bs[0].shape), operands.widths
            local = (*shapes, operands.given, self._sms, operands.encoding.blocked)
            self._messages = signature.agree(self.runtime.agreement, self._operation, shared, local)
        return self._messages

    def prepare(
        self, agreed: Agreed, schedule: str, operands: Operands, keeps_gathered: bool = False
    ) -> Prepared:
        """Finds room for the call and plans it. Raises on every rank or on none."""
        problem, rank = agreed.task.problem, self.runtime.agreement.rank
        gathered = (
            problem.whole.area * agreed.task.element_size if problem.collective == "gather" else 0
        )
        # First, because planning an impossible size takes long. Held, so that the group's memory
        # does not grow into it.
        _held = self._hold(room_for(operands, agreed.shapes, rank, gathered, keeps_gathered))
        return self.runtime.prepare(agreed.task, schedule, agreed.sms)

    def _hold(self, room: Room) -> list[torch.Tensor]:
        """Once a call, like the other ranks, even if this one's repeat was abandoned."""
        if room is None or self._room is not None:
            return []
        self._room = room
        return hold_room(self.runtime.transport, room, self._operation)

    def run(self, prepared: Prepared, operands: Operands, results: Results, work: Work) -> Any:
        launch = self.runtime.run(prepared, work)
        if self._key and launch and (repeat := Repeat.of(launch, operands, results, work)):
            self.runtime.repeats.put(self._key, (self._messages, self._room, repeat))
        return operands.packer()(results.publish())
