"""A timeline in the Trace Event format, which Perfetto opens."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ... import files

VERSION = 1


class Event(NamedTuple):
    """Times are in nanoseconds, on a clock that the ranks of a host share."""

    track: str
    category: str
    name: str
    start: int
    end: int


class Timeline(NamedTuple):
    events: list[Event]
    waiting_share: float | None  # unknown if a kernel waits and keeps no log


def percentage(share: float | None) -> str:
    return "not measured" if share is None else f"{share:.1%}"


def share_of_whole(events: Sequence[Event], category: str) -> float:
    """For events of that category that do not overlap."""
    whole = max(event.end for event in events) - min(event.start for event in events)
    return sum(event.end - event.start for event in events if event.category == category) / whole


def save(path: Path, timelines: Sequence[Timeline], description: dict[str, Any]) -> None:
    origin = min(event.start for timeline in timelines for event in timeline.events)
    entries: list[dict[str, Any]] = []
    identifiers = itertools.count(len(timelines) + 1)  # Perfetto wants them unique across ranks
    for rank, timeline in enumerate(timelines):
        process, tracks = {"pid": rank + 1}, {}
        name = f"rank {rank}, waiting {percentage(timeline.waiting_share)}"
        entries.append({"ph": "M", "name": "process_name", **process, "args": {"name": name}})
        for event in timeline.events:
            if event.track not in tracks:
                thread = tracks[event.track] = {**process, "tid": next(identifiers)}
                label = {"name": event.track}
                entries.append({"ph": "M", "name": "thread_name", **thread, "args": label})
            times = {"ts": (event.start - origin) / 1e3, "dur": (event.end - event.start) / 1e3}
            what = {"ph": "X", "cat": event.category, "name": event.name}
            entries.append({**what, **tracks[event.track], **times})
    shares = [timeline.waiting_share for timeline in timelines]
    other = {"version": VERSION, **description, "waiting_share": shares}
    with files.blaming("the trace", path):
        files.replace(path, json.dumps({"traceEvents": entries, "otherData": other}).encode())
