"""`bench --trace`: one more call of a case, which records what each rank did and when."""

import dataclasses
import json
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from ...comm.host import HostRound
from ...runtime.group import Group
from ...runtime.stepwise import Steps
from ...schedules.program import Chunk, Product
from ...spec.dtypes import DTYPES
from . import timeline
from .case import Case
from .distributed import Baselines, Operation
from .timeline import Event, Timeline, share_of_whole


def trace(case: Case, group: Group, setting: dict[str, object], path: Path) -> list[float | None]:
    """All ranks call. Returns the share of the time that each spent waiting."""
    runtime = group.runtime
    subject = Operation(case, group, Baselines(group, DTYPES[case.result_dtype], None))
    if on_rig := hasattr(runtime.transport, "peers"):
        runtime.transport.peers = subject

    def call() -> object:
        return subject.ours(*subject.arguments)

    runtime.forget()
    try:
        if group.device.type == "cpu":
            own = _trace_on_cpu(call)
        else:
            from .kernel_trace import trace_on_gpu

            own = trace_on_gpu(group, call)
    finally:
        runtime.forget()  # what has been instrumented must not be timed
    messages = runtime.agreement.world.exchange(
        zlib.compress(json.dumps(own).encode()), runtime.agreement.timeout
    )
    decoded = (
        json.loads(zlib.decompress(message)) for message in messages[: 1 if on_rig else None]
    )
    everyone = [Timeline([Event(*fields) for fields in events], share) for events, share in decoded]
    if group.rank == 0:
        described = {**setting, "case": dataclasses.asdict(case), "plan": str(group.last_plan)}
        timeline.save(path, everyone, described)
    return [each.waiting_share for each in everyone]


def _trace_on_cpu(call: Callable[[], object]) -> Timeline:
    events: list[Event] = []
    starts: list[int] = []

    def recording(owner: type, method: str, category: str, name: Callable[..., str]) -> Any:
        """Puts the steps that the method adds between two that read the clock."""
        original = getattr(owner, method)

        def end(text: str) -> None:
            events.append(Event("host", category, text, starts.pop(), time.monotonic_ns()))

        def recorded(self: Any, *arguments: Any) -> None:
            frame = self.frame if owner is Steps else arguments[0]
            if text := name(arguments[-1]):
                frame.call(lambda: starts.append(time.monotonic_ns()))
            original(self, *arguments)
            if text:
                frame.call(end, text)

        return mock.patch.object(owner, method, recorded)

    def awaited(chunks: Sequence[Chunk]) -> str:
        remote = ", ".join(f"{c.box} from rank {c.sender}" for c in chunks if c.travels)
        return remote and f"wait for {remote}"

    def computed(action: Any) -> str:
        return f"{'multiply' if isinstance(action, Product) else 'add'} {action.box}"

    with (
        recording(HostRound, "send", "chunk", lambda c: f"send {c.box} to rank {c.rank}"),
        recording(HostRound, "wait", "wait", awaited),
        recording(Steps, "bind_action", "tile", computed),
    ):
        call()
    events.clear()  # a first call is slow
    call()
    return Timeline(events, share_of_whole(events, "wait") if events else 0.0)
