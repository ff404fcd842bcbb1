"""Prints measurements as tables, and saves them as JSON."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ... import files
from ..terminal import microseconds, table
from .case import COMPILED, ORDINARY, RIGS

if TYPE_CHECKING:  # it imports torch, which reading results does without
    from .measure import Measurement

RESULTS_VERSION = 1

_LEGEND = {
    "local": "the GEMM that one rank computes",
    "time": "distgemm's, for one call",
    "TFLOP/s": "of one rank",
    "GEMM": "the local GEMM alone",
    "transfer": "the communication alone",
    "no overlap": "a baseline, the collective and torch's GEMM one after the other",
    "chunked": "a baseline, torch's GEMM for each shard while the next one travels",
    "symmetric": "a baseline, the best of torch's symmetric-memory operations",
    "/ floor": "time over the longer of GEMM and transfer, so 1 is perfect overlap",
    "torch": "the baseline, torch's best form",
    "compiled": "torch's GEMM, and then the activation from torch.compile",
    "dense": "torch with a dense weight",
    "speed-up": "the best baseline over time, so above 1 distgemm is faster",
    "/ ordinary": "time over that of the same call without invariant",
    "error": "the norm of the difference from fp64, over the result's",
    "ordinary error": "the same without invariant",
    "check": "every element against a more precise product",
}
# The stored name of the first baseline is also that of a schedule.
_ALONE_AND_BASELINES = {"transfer": "transfer", "no overlap": "sequential", "chunked": "chunked"}


def _row(measurement: Measurement) -> dict[str, str]:
    case, seconds = measurement.case, measurement.seconds
    batches = f"x{case.batches}" if case.batches > 1 else ""
    row = {"MxNxK": f"{case.m}x{case.n}x{case.k}{batches}"}
    if case.activation:
        row["activation"] = case.activation
    if case.groups:
        row["groups"] = str(case.groups)
    if "transfer" in seconds:
        row |= {"local": "x".join(map(str, case.local())), "schedule": str(measurement.schedule)}
    row |= {
        "time": microseconds(measurement.ours),
        "TFLOP/s": f"{case.flops / measurement.ours / 1e12:.4g}",
    }
    if "transfer" in seconds:
        row["GEMM"] = microseconds(measurement.gemm)
        row |= {
            name: microseconds(seconds[key])
            for name, key in _ALONE_AND_BASELINES.items()
            if key in seconds
        }
        if symmetric := [each for name, each in seconds.items() if name.startswith("torch")]:
            row["symmetric"] = microseconds(min(symmetric))
        row["/ floor"] = f"{measurement.ours / measurement.floor:.3f}"
    else:
        row["torch"] = microseconds(measurement.rival)
        if COMPILED in seconds:
            row["compiled"] = microseconds(seconds[COMPILED])
        if case.sparse:
            row["dense"] = microseconds(seconds["dense"])
    row["speed-up"] = f"{measurement.rival / measurement.ours:.3f}"
    if case.invariant:
        row["/ ordinary"] = f"{measurement.ours / seconds[ORDINARY]:.3f}"
        row["error"] = f"{measurement.errors['distgemm']:.2e}"
        row["ordinary error"] = f"{measurement.errors[ORDINARY]:.2e}"
    row["check"] = f"{measurement.wrong_elements} WRONG" if measurement.wrong_elements else "ok"
    return row


def _notes(measurements: Sequence[Measurement]) -> Iterator[str]:
    for note in dict.fromkeys(note for each in measurements for note in each.notes):
        shapes = [_row(each)["MxNxK"] for each in measurements if note in each.notes]
        yield note if len(shapes) == len(measurements) else f"at {', '.join(shapes)}, {note}"


def print_tables(measurements: Sequence[Measurement], setting: dict[str, object]) -> None:
    ranks = f"{setting['ranks']} rank{'s' if setting['ranks'] != 1 else ''}"
    print(f"Hardware: {setting['hardware']}; {ranks} over {setting['transport']}")
    print(f"Rig: {setting['rig']}. {RIGS.get(str(setting['rig']), '')}".strip())
    shown = {heading for measurement in measurements for heading in _row(measurement)}
    print("", *(f"  {name}: {text}" for name, text in _LEGEND.items() if name in shown), sep="\n")
    for op, same in itertools.groupby(measurements, lambda measurement: measurement.case.op):
        group = list(same)
        print(
            f"\n{op}, {group[0].case.operands}, backend {group[0].backend}; times in microseconds"
        )
        rows = [_row(measurement) for measurement in group]
        blank = dict.fromkeys(max(rows, key=len), "")
        print(table([blank | row for row in rows], shown - {"schedule", "activation"}))
        for note in _notes(group):
            print(f"Note: {note}")
        if len(group) > 1:
            speed_ups = [measurement.rival / measurement.ours for measurement in group]
            mean = statistics.geometric_mean(speed_ups)
            print(f"speed-up: geometric mean {mean:.3f}, lowest {min(speed_ups):.3f}")
    sys.stdout.flush()  # a launcher may kill this rank as soon as another has exited


def save_json(path: Path, measurements: Sequence[Measurement], setting: dict[str, object]) -> None:
    results = [
        {**dataclasses.asdict(measurement), "local": measurement.case.local()}
        for measurement in measurements
    ]
    document = {"version": RESULTS_VERSION, **setting, "results": results}
    with files.blaming("the results", path):
        files.replace(path, files.json_bytes(document))
