"""What a study holds, and its form in `results.json`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ... import files
from ..bench.case import RIGS, Case
from ..machine import Description
from .layers import Model
from .points import Point

VERSION = 1
FORMAT = "distgemm study"


@dataclasses.dataclass(frozen=True)
class Method:
    """The flags that change what a measurement means. Each field is named after its flag."""

    rig: str | None = None
    backend: str | None = None
    iterations: int | None = None
    warmup_iterations: int | None = None
    rounds: int = 5

    def rig_for(self, ranks: int) -> str | None:
        """One rank has no peers to simulate, but must be as small as the scaled rig's others."""
        return self.rig if ranks > 1 or self.rig == "scaled" else None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`kind` is measured, rig or projected. Times are by contender, as in `distgemm bench`."""

    kind: str
    rig: str | None = None
    error: str | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    spreads: dict[str, float] = dataclasses.field(default_factory=dict)
    schedule: str | None = None
    plan: str | None = None
    backend: str | None = None
    transport: str | None = None
    hosts: int = 1

    def __post_init__(self) -> None:
        if self.kind not in ("measured", "rig", "projected"):
            raise ValueError(f"{self.kind!r} is not a kind of point")
        if self.error is None and not all(
            0 < time < math.inf for time in (self.time, *self.seconds.values())
        ):
            raise ValueError(f"times must be positive, not {self.seconds}")

    @classmethod
    def of_run(cls, rig: str | None, **fields: Any) -> "Outcome":
        return cls("measured", **fields) if rig in (None, "none") else cls("rig", rig, **fields)

    @classmethod
    def of_bench(cls, result: dict[str, Any], setting: dict[str, Any], hosts: int = 1) -> "Outcome":
        """From one of `bench`'s results, and the setting that it saves beside them."""
        wrong = result["wrong_elements"]
        return cls.of_run(
            setting["rig"],
            error=f"{wrong} elements of the result were wrong" if wrong else None,
            transport=setting["transport"],
            hosts=hosts,
            **{key: result[key] for key in ("seconds", "spreads", "schedule", "plan", "backend")},
        )

    @property
    def source(self) -> str:
        """How tables and plots tell the kinds apart."""
        if self.kind == "projected" and self.hosts > 1:
            return "projected across hosts"
        return f"{self.rig} rig" if self.rig else self.kind

    @property
    def time(self) -> float:
        return self.seconds["distgemm"]

    @property
    def spread(self) -> float:
        return float(self.spreads.get("distgemm", 0))


@dataclasses.dataclass
class Study:
    points: list[Point]
    method: Method
    min_efficiency: float
    machine: Description | None = None
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    measured: dict[Case, Outcome] = dataclasses.field(default_factory=dict)
    projected: dict[Case, Outcome] = dataclasses.field(default_factory=dict)
    # These two come from the command line each time, and are not stored.
    model: Model | None = None
    gpu_memory_gb: float | None = None

    def notes(self) -> dict[str, str]:
        """Where each kind of point comes from, in the same words for every table and plot."""
        hardware = self.environment.get("hardware", "unknown hardware")
        machine = self.machine.name if self.machine else "unknown"
        notes = {
            "measured": f"Measured on {hardware}.",
            **{
                f"{rig} rig": f"RIG on one {hardware}, not a multi-GPU measurement. {note}"
                for rig, note in RIGS.items()
            },
            "projected": f"PROJECTED by the cost model for {machine}, not measured.",
            "projected across hosts": f"PROJECTED across hosts of {machine}: "
            "nothing validates these.",
        }
        present = {each.source for each in (*self.measured.values(), *self.projected.values())}
        return {source: note for source, note in notes.items() if source in present}

    def outcome_of(self, point: Point) -> Outcome | None:
        return (self.projected if point.projected else self.measured).get(point.case)

    def cases(self, *, projected: bool) -> list[Case]:
        return list(dict.fromkeys(p.case for p in self.points if p.projected == projected))

    def pending(self, ranks: int) -> list[Case]:
        """In the order in which they are measured."""
        cases = self.cases(projected=False)
        return [case for case in cases if case.ranks == ranks and case not in self.measured]


def to_document(study: Study) -> dict[str, Any]:
    def entry(point: Point) -> dict[str, Any]:
        outcome = study.outcome_of(point)
        return dataclasses.asdict(point) | {"outcome": outcome and dataclasses.asdict(outcome)}

    return {
        "format": FORMAT,
        "version": VERSION,
        "environment": study.environment,
        "method": dataclasses.asdict(study.method),
        "machine": study.machine and dataclasses.asdict(study.machine),
        "min_efficiency": study.min_efficiency,
        "points": [entry(point) for point in study.points],
    }


def from_document(document: dict[str, Any]) -> Study:
    if document.get("format") != FORMAT:
        raise ValueError("distgemm study did not write it")
    files.check_version(document, VERSION)
    with reporting_damage():
        study = Study(
            [],
            Method(**document["method"]),
            document["min_efficiency"],
            document["machine"] and Description(**document["machine"]),
            dict(document["environment"]),
        )
        for entry in document["points"]:
            outcome, point = entry.pop("outcome"), Point(**entry)
            study.points.append(point)
            if outcome is not None:
                outcomes = study.projected if point.projected else study.measured
                outcomes[point.case] = Outcome(**outcome)
    return study


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Only programs write results, so a wrong structure needs no finer diagnosis than this."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"it is damaged: {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged: {error}") from None
