"""Measures one case, and checks its results."""

import dataclasses
import marshal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...gemms.hopper.config import form_of
from ...runtime.group import Group
from ...spec.dtypes import DTYPES
from . import local
from .case import ORDINARY, Case
from .data import Data
from .distributed import BASELINES, Baselines, Operation
from .mlp import Mlp
from .timing import Effort, Timing, compare

if TYPE_CHECKING:
    from ...comm.communicator import Communicator

# NCCL rounds at every hop, and cuBLAS may add split-K parts in 16 bits.
_BASELINE_LEEWAY = 16
_GEMMS = ("our gemm", "library gemm")


@dataclasses.dataclass(frozen=True)
class Measurement:
    case: Case
    seconds: dict[str, float]  # by contender
    spreads: dict[str, float]
    wrong_elements: int  # on all ranks together
    backend: str
    schedule: str | None = None
    plan: str | None = None
    predicted_seconds: float | None = None
    notes: tuple[str, ...] = ()  # on what the rivals did, where it is not the obvious
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # against fp64, if invariant

    @property
    def ours(self) -> float:
        return self.seconds["distgemm"]

    @property
    def rival(self) -> float:
        """The better baseline, or for a local GEMM torch's best form."""
        return min(
            t for name, t in self.seconds.items() if name in BASELINES or name.startswith("torch")
        )

    @property
    def gemm(self) -> float:
        return min(t for name, t in self.seconds.items() if name.startswith(_GEMMS))

    @property
    def floor(self) -> float:
        return max(self.gemm, self.seconds["transfer"])


def measure(
    case: Case, group: Group, effort: Effort, communicator: "Communicator | None" = None
) -> Measurement:
    """All ranks call, and all get the same measurement."""
    runtime = group.runtime
    if case.op == "gemm":
        data = Data(case, group.device, group.rank)
        form = form_of(case.dtype, False, case.sparse)
        backend = runtime.backend_for(case.dtype, "rows" if case.groups else None, form)
        contenders = local.contenders(data, backend if runtime.named else None)
        timings = compare(contenders, group.device, effort, runtime.agreement)
        local_one = _checked(case, data.count_wrong, group, timings, backend)
        errors = _errors(data, group, timings)
        return dataclasses.replace(local_one, notes=tuple(data.notes), errors=errors)
    if case.op == "experts":
        return _of_experts(case, group, effort)
    baselines = Baselines(group, DTYPES[case.result_dtype], communicator)
    try:
        subject = (
            Mlp(case, group, baselines) if case.op == "mlp" else Operation(case, group, baselines)
        )
        if hasattr(runtime.transport, "peers"):  # a rig
            runtime.transport.peers = subject
        timings = compare(subject.contenders(), group.device, effort, runtime.agreement)
        if case.invariant and isinstance(subject, Operation):
            subject.ours(*subject.arguments)  # or the last plan would be the ordinary call's
        group.synchronize()
    finally:
        baselines.release()
    checker = subject if isinstance(subject, Mlp) else subject.of_baselines
    _check_baselines(checker.count_wrong, group, timings)
    plan = group.last_plan
    assert plan is not None
    measurement = _checked(case, subject.count_wrong, group, timings, plan.backend)
    if isinstance(subject, Mlp):  # which has several plans
        return dataclasses.replace(measurement, schedule="auto")
    return dataclasses.replace(
        measurement,
        schedule=plan.schedule,
        plan=str(plan),
        predicted_seconds=plan.predicted_seconds,
        notes=tuple(dict.fromkeys(subject.notes)),
        errors=_errors(subject, group, timings),
    )


def _errors(data: Data, group: Group, timings: dict[str, Timing]) -> dict[str, float]:
    """The largest of any rank."""
    if not data.case.invariant:
        return {}
    own = data.errors({name: timings[name].result for name in ("distgemm", ORDINARY)})
    ranks = [*map(marshal.loads, group.runtime.agreement.exchange(marshal.dumps(own)))]
    return {name: max(errors[name] for errors in ranks) for name in own}


def _of_experts(case: Case, group: Group, effort: Effort) -> Measurement:
    from .experts import Mixture  # which imports DTensor, and would slow every other start

    subject, runtime = Mixture(case, group), group.runtime
    timings = compare(subject.contenders(), group.device, effort, runtime.agreement)
    group.synchronize()
    _check_baselines(subject.count_wrong, group, timings)
    measurement = _checked(case, subject.count_wrong, group, timings, runtime.backend)
    return dataclasses.replace(measurement, schedule="auto", notes=tuple(subject.notes))


def _check_baselines(
    count_wrong: Callable[[Any, float], int], group: Group, timings: dict[str, Timing]
) -> None:
    for name in (name for name in timings if name in BASELINES or name.startswith("torch")):
        wrong = count_wrong(timings[name].result, _BASELINE_LEEWAY)
        group.runtime.agreement.confirm(
            f"the {name} baseline got {wrong} elements wrong" if wrong else None
        )


def _checked(
    case: Case,
    count_wrong: Callable[[Any], int],
    group: Group,
    timings: dict[str, Timing],
    backend: str,
) -> Measurement:
    counts = group.runtime.agreement.exchange(
        marshal.dumps(count_wrong(timings["distgemm"].result))
    )
    return Measurement(
        case,
        {name: timing.seconds for name, timing in timings.items()},
        {name: timing.spread for name, timing in timings.items()},
        sum(map(marshal.loads, counts)),
        backend,
    )
