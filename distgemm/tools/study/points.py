"""A study's points: each layer under each operation, schedule, dtype, scaling and rank count."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from ...schedules import SCHEDULES
from ..bench.case import COLLECTIVES, CUTLASS_SCHEDULES, Case
from .layers import Layer, check_count

SCALINGS = ("strong", "weak")
_USUAL_OPS = ("all_gather_gemm", "gemm_reduce_scatter")


@dataclasses.dataclass(frozen=True)
class Point:
    """`m` is the layer's own, which weak scaling multiplies by the rank count."""

    name: str
    op: str
    m: int
    n: int
    k: int
    dtype: str
    schedule: str
    scaling: str
    ranks: int
    projected: bool
    groups: int = 0  # of experts
    top_k: int = 0

    @functools.cached_property
    def case(self) -> Case:
        """What runs. Points that have the same case share its outcome."""
        m = self.m * (self.ranks if self.scaling == "weak" else 1)
        if self.op == "experts":
            routing = {"groups": self.groups, "top_k": self.top_k}
            return Case(self.op, m, self.n, self.k, self.ranks, dtype=self.dtype, **routing)  # type: ignore[arg-type]
        if self.ranks == 1:
            return Case("gemm", m, self.n, self.k, dtype=self.dtype)
        _, schedule, columns = CUTLASS_SCHEDULES.get(self.schedule, ("", self.schedule, False))
        return Case(self.op, m, self.n, self.k, self.ranks, 1, self.dtype, schedule, columns)


def _has(op: str, schedule: str) -> bool:
    if schedule in CUTLASS_SCHEDULES:
        return CUTLASS_SCHEDULES[schedule][0] == op
    return schedule == "auto" or (op in COLLECTIVES and schedule in SCHEDULES[COLLECTIVES[op]])


def _ops_for(layer: Layer, schedule: str, asked: Sequence[str]) -> list[str]:
    possible = [op for op in layer.ops if _has(op, schedule)]
    if asked:
        return [op for op in asked if op in possible]
    return [op for op in possible if op in _USUAL_OPS] or possible


def points_of(
    layers: Sequence[Layer],
    *,
    ops: Sequence[str],
    schedules: Sequence[str],
    dtypes: Sequence[str],
    scalings: Sequence[str],
    measured: Sequence[int],
    projected: Sequence[int],
    routing: tuple[int, int] = (0, 0),
) -> list[Point]:
    """Without `ops`, a layer gets those of a sequence-parallel model, if it can.

    `routing` is the number of experts and how many a token chooses. Each layer is then a mixture.
    """
    if any(routing) or "experts" in ops:
        if list(ops) not in ([], ["experts"]) or projected:
            raise ValueError("experts are studied alone, with no other --op and no --project")
        name, ops = "{} experts, top {}".format(*routing), ("experts",)
        layers = [layer._replace(name=layer.name or name, ops=ops) for layer in layers]
    calls = [
        (layer, op, schedule)
        for layer, schedule in itertools.product(layers, schedules)
        for op in _ops_for(layer, schedule, ops)
    ]
    for schedule in schedules:
        if not any(_has(op, schedule) for op in ops or COLLECTIVES):
            raise ValueError(f"--schedule {schedule} does not belong to --op {', '.join(ops)}")
    for flag, wanted, position in (("--op", ops, 1), ("--schedule", schedules, 2)):
        if unused := [name for name in wanted if all(call[position] != name for call in calls)]:
            raise ValueError(f"{flag} {unused[0]} suits none of these shapes and flags")
    counts = [(ranks, False) for ranks in measured] + [(ranks, True) for ranks in projected]
    count = len(calls) * len(dtypes) * len(scalings) * len(counts)
    check_count(count, f"points, from {len(layers)} shapes on {len(counts)} rank counts")
    points = (
        Point(layer.name, op, layer.m, layer.n, layer.k, dtype, schedule, scaling, *count, *routing)
        for scaling, dtype, (layer, op, schedule), count in itertools.product(
            scalings, dtypes, calls, counts
        )
    )
    return list(dict.fromkeys(points))
