"""How many ranks a whole model should span, for prefill and for decode."""

import math
from typing import NamedTuple

from .analysis import Curve, Sample, samples_of
from .layers import Model
from .results import Study

_WEIGHTS_SHARE = 0.8  # of a GPU's memory; activations and the KV cache need the rest


class Answer(NamedTuple):
    headline: str
    basis: str
    rows: list[dict[str, str]]
    figures: tuple[str, ...] = ()


def answers(study: Study, curves: list[Curve]) -> list[Answer]:
    """One from the measured points and one from the projected, which are never mixed."""
    if study.model is None:
        return []
    dtype, found = study.points[0].dtype, []
    for projected in dict.fromkeys(point.projected for point in study.points):
        samples = [
            sample
            for sample in samples_of(curves)
            if (sample.point.projected, sample.point.dtype) == (projected, dtype)
            and sample.point.scaling == "strong"
            and sample.outcome.rig != "mps"
        ]
        found.append(_answer(study, study.model, samples, "projected" if projected else "measured"))
    return found


def _pass_seconds(model: Model, samples: list[Sample], ranks: int, tokens: int) -> float:
    """Each GEMM by its fastest operation and schedule. Infinite if one has no time."""
    times: dict[tuple[str, int, int], float] = {}
    for point, outcome, _ in sorted(samples, key=lambda sample: -sample.outcome.time):
        if (point.ranks, point.m) == (ranks, tokens):
            times[point.name, point.n, point.k] = outcome.time
    return sum(gemm.calls * times.get(gemm[:3], math.inf) for gemm in model.gemms)


def _answer(study: Study, model: Model, samples: list[Sample], kind: str) -> Answer:
    sizes, memory = [point.m for point in study.points], study.gpu_memory_gb
    phases = {"prefill": max(sizes), "decode": min(sizes)}
    element_size = 4 if study.points[0].dtype == "float32" else 2
    rows, seconds, totals = {}, {}, []
    for ranks in sorted({sample.point.ranks for sample in samples}):
        times = {name: _pass_seconds(model, samples, ranks, m) for name, m in phases.items()}
        totals.append(sum(times.values()))
        weights = (model.split_parameters / ranks + model.whole_parameters) * element_size / 1e9
        obstacle = ""
        if model.head_groups % ranks:
            obstacle = "cuts an attention head"
        elif memory and weights > _WEIGHTS_SHARE * memory:
            obstacle = "too little memory"
        elif math.inf in times.values():
            obstacle = "a GEMM has no time"
        else:
            seconds[ranks] = times
        rows[ranks] = {"ranks": str(ranks), "weights, GB": f"{weights:.3g}"}
        for name, time in times.items():
            rows[ranks] |= {f"{name}, ms": f"{time * 1e3:.4g}" if time < math.inf else "-"}
            rows[ranks] |= {f"{name} efficiency": "-"}
        rows[ranks]["ruled out"] = obstacle

    choices = []
    for name, tokens in phases.items() if seconds else ():
        base = min(seconds) * seconds[min(seconds)][name]
        efficiencies = {ranks: base / (ranks * times[name]) for ranks, times in seconds.items()}
        for ranks, efficiency in efficiencies.items():
            rows[ranks][f"{name} efficiency"] = f"{efficiency:.0%}"
        efficient = (ranks for ranks in seconds if efficiencies[ranks] >= study.min_efficiency)
        _, best = min((seconds[ranks][name], ranks) for ranks in efficient)
        choices.append(f"{best} rank{'s' * (best > 1)} for {name} (M = {tokens})")
    sources = " and ".join(dict.fromkeys(sample.outcome.source for sample in samples)) or kind
    headline = f"No rank count here suits the model, by {sources} times."
    if choices:
        headline = f"Use {' and '.join(choices)}, by {sources} times."
    elif not any(math.isfinite(time) for time in totals):
        headline = (
            f"No rank count is recommended, which needs {sources} times of all the model's GEMMs "
            "under strong scaling, and not on the mps rig."
        )
    fit = "Memory is not checked; give --gpu-memory"
    if memory:
        fit = f"A rank's weights may take {_WEIGHTS_SHARE:.0%} of {memory:g} GB"
    basis = (
        f"The model is {model}. Rank counts must divide {model.head_groups}, to keep its heads "
        f"whole. {fit}. Times are for the GEMMs of one forward pass under strong scaling, without "
        f"attention itself. The choice is the fastest that is {study.min_efficiency:.0%} as "
        "efficient as the fewest ranks that are not ruled out."
    )
    listed = list(rows.values())
    return Answer(headline, basis, listed, tuple(*listed[:1])[:-1])
