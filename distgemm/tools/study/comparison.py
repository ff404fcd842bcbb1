"""Compares two sets of results, each from `study` or from `bench --json`."""

from pathlib import Path
from typing import Any, NamedTuple

from ... import files
from ..bench.case import Case
from ..bench.report import RESULTS_VERSION
from . import folder, results
from .results import Outcome


class Run(NamedTuple):
    """A case is only compared with itself from the same source."""

    setting: dict[str, object]
    outcomes: dict[tuple[Case, str], Outcome]


class Change(NamedTuple):
    case: Case
    old: Outcome
    new: Outcome
    threshold: float

    @property
    def timed(self) -> bool:
        return self.old.error is None and self.new.error is None

    @property
    def ratio(self) -> float:
        return self.new.time / self.old.time

    @property
    def noise(self) -> float:
        """A spread is the whole range of a time's rounds, so each may be off by half of it."""
        return max(self.threshold, (self.old.spread + self.new.spread) / 2)

    @property
    def verdict(self) -> str:
        if self.new.error is not None:
            return "now fails" if self.old.error is None else "still fails"
        if self.old.error is not None:
            return "fixed"
        if max(self.ratio, 1 / self.ratio) <= 1 + self.noise:
            return "same"
        return "slower" if self.ratio > 1 else "faster"


def _of_study(study: results.Study) -> Run:
    outcomes = [*study.measured.items(), *study.projected.items()]
    machine = {"the projected machine": study.machine.name} if study.machine else {}
    return Run(
        {**study.environment, **machine},
        {(case, outcome.source): outcome for case, outcome in outcomes},
    )


def _of_bench(document: dict[str, Any]) -> Run:
    if "results" not in document:
        raise ValueError("neither distgemm study nor distgemm bench --json wrote it")
    files.check_version(document, RESULTS_VERSION)
    with results.reporting_damage():
        run = Run({key: document[key] for key in ("hardware", "torch")}, {})
        for result in document["results"]:
            outcome = Outcome.of_bench(result, document)
            run.outcomes[Case(**result["case"]), outcome.source] = outcome
    return run


def read(path: Path) -> Run:
    if path.is_dir():
        return _of_study(folder.load(path))
    with files.blaming("the results", path):
        document = files.read_object(path)
        if "format" in document:
            return _of_study(results.from_document(document))
        return _of_bench(document)


def changes(old: Run, new: Run, threshold: float) -> list[Change]:
    found = [
        Change(case, outcome, new.outcomes[case, source], threshold)
        for (case, source), outcome in old.outcomes.items()
        if (case, source) in new.outcomes
    ]
    if not found:
        sources = (" and ".join(sorted({s for _, s in run.outcomes})) for run in (old, new))
        raise ValueError(
            "no point is in both, with the same shape, flags, ranks and source "
            "(old: {}; new: {})".format(*(text or "empty" for text in sources))
        )
    return found
