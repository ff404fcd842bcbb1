"""What follows from a study's times: throughput, efficiency, and how many ranks to use."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from .points import Point
from .results import Outcome, Study


class Sample(NamedTuple):
    """A point that has times. `base` is the throughput of a rank at its curve's fewest ranks."""

    point: Point
    outcome: Outcome
    base: float

    @property
    def tflops(self) -> float:
        """Of all ranks together."""
        return _tflops(self.point, self.outcome)

    @property
    def efficiency(self) -> float:
        return self.tflops / self.point.ranks / self.base

    @property
    def gemm(self) -> float | None:
        seconds = self.outcome.seconds
        alone = [seconds[name] for name in ("our gemm", "library gemm") if name in seconds]
        return min(alone, default=None)

    @property
    def link_load(self) -> float | None:
        """The transfer alone over the GEMM alone. Above 1, no overlap can hide the link."""
        return self.gemm and self.outcome.seconds["transfer"] / self.gemm

    def speed_up(self, baseline: str) -> float | None:
        seconds = self.outcome.seconds.get(baseline)
        return seconds and seconds / self.outcome.time


def _tflops(point: Point, outcome: Outcome) -> float:
    case = point.case
    products = 3 * case.top_k or 1  # each chosen expert has three
    return 2 * products * case.m * case.n * case.k / outcome.time / 1e12


class Curve(NamedTuple):
    """Samples that differ only in their rank count, fewest first."""

    samples: list[Sample]

    @property
    def point(self) -> Point:
        return self.samples[0].point

    @property
    def fastest(self) -> Sample:
        return max(self.samples, key=lambda sample: sample.tflops)

    @property
    def link_bound(self) -> Sample | None:
        return next((sample for sample in self.samples if (sample.link_load or 0) > 1), None)

    def recommended(self, min_efficiency: float) -> Sample | None:
        """The fastest that is efficient enough, if there is a choice to make."""
        telling = [sample for sample in self.samples if sample.outcome.rig != "mps"]
        if len(telling) < 2:
            return None
        efficient = [sample for sample in telling if sample.efficiency >= min_efficiency]
        return max(efficient, key=lambda sample: sample.tflops, default=None)


def curves_of(study: Study) -> list[Curve]:
    """No curve joins projected points to others, so no efficiency compares the two."""
    alike: dict[Point, list[tuple[Point, Outcome]]] = collections.defaultdict(list)
    for point in study.points:
        if (outcome := study.outcome_of(point)) and outcome.error is None:
            alike[dataclasses.replace(point, ranks=0)].append((point, outcome))
    curves = []
    for pairs in alike.values():
        pairs.sort(key=lambda pair: pair[0].ranks)
        base = _tflops(*pairs[0]) / pairs[0][0].ranks
        curves.append(Curve([Sample(point, outcome, base) for point, outcome in pairs]))
    return curves


def samples_of(curves: list[Curve]) -> Iterator[Sample]:
    return (sample for curve in curves for sample in curve.samples)
