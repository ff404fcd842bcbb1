"""Prints measurements as tables, and saves them as JSON."""

from __future__ import annotations

import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from .case import RIGS

if TYPE_CHECKING:  # it imports torch, which reading results does without
    from .measure import Measurement

RESULTS_VERSION = 1


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}" if seconds < 1e-3 else f"{seconds * 1e6:.0f}"


def _row(measurement: Measurement) -> dict[str, str]:
    case, seconds = measurement.case, measurement.seconds
    batches = f"x{case.batches}" if case.batches > 1 else ""
    row = {"MxNxK": f"{case.m}x{case.n}x{case.k}{batches}"}
    if case.groups:
        row["groups"] = str(case.groups)
    if case.op != "gemm":
        row |= {"local": "x".join(map(str, case.local())), "schedule": str(measurement.schedule)}
    row |= {
        "time": microseconds(measurement.ours),
        "TFLOP/s": f"{case.flops / measurement.ours / 1e12:.4g}",
    }
    if case.op != "gemm":
        row["GEMM"] = microseconds(measurement.gemm)
        row |= {name: microseconds(seconds[name]) for name in ("transfer", "sequential", "chunked")}
        row["/ floor"] = f"{measurement.ours / measurement.floor:.3f}"
    else:
        row["torch"] = microseconds(measurement.rival)
        if case.sparse:
            row["dense"] = microseconds(seconds["dense"])
    row["speed-up"] = f"{measurement.rival / measurement.ours:.3f}"
    row["check"] = f"{measurement.wrong_elements} WRONG" if measurement.wrong_elements else "ok"
    return row


def _notes(measurements: Sequence[Measurement]) -> Iterator[str]:
    for note in dict.fromkeys(note for each in measurements for note in each.notes):
        shapes = [_row(each)["MxNxK"] for each in measurements if note in each.notes]
        yield note if len(shapes) == len(measurements) else f"at {', '.join(shapes)}, {note}"


def print_tables(measurements: Sequence[Measurement], setting: dict[str, object]) -> None:
    # Never so narrow that figures are cut short.
    console = Console(markup=False, highlight=False, width=max(Console().width, 150))
    ranks = f"{setting['ranks']} rank{'s' if setting['ranks'] != 1 else ''}"
    console.print(f"Hardware: {setting['hardware']}; {ranks} over {setting['transport']}")
    console.print(f"Rig: {setting['rig']}. {RIGS.get(str(setting['rig']), '')}".strip())
    for op, same in itertools.groupby(measurements, lambda measurement: measurement.case.op):
        group = list(same)
        rows = [_row(measurement) for measurement in group]
        table = Table(box=box.SIMPLE_HEAD, header_style="", pad_edge=False, show_edge=False)
        for heading in rows[0]:
            table.add_column(heading, justify="left" if heading == "schedule" else "right")
        for row in rows:
            table.add_row(*row.values())
        console.print(
            f"\n{op}, {group[0].case.operands}, backend {group[0].backend}; times in microseconds"
        )
        console.print(table)
        for note in _notes(group):
            console.print(f"Note: {note}", soft_wrap=True)
        if len(group) > 1:
            speed_ups = [measurement.rival / measurement.ours for measurement in group]
            mean = statistics.geometric_mean(speed_ups)
            console.print(f"speed-up: geometric mean {mean:.3f}, lowest {min(speed_ups):.3f}")


def save_json(path: Path, measurements: Sequence[Measurement], setting: dict[str, object]) -> None:
    results = [
        {**dataclasses.asdict(measurement), "local": measurement.case.local()}
        for measurement in measurements
    ]
    document = {"version": RESULTS_VERSION, **setting, "results": results}
    path.write_text(json.dumps(document, indent=1) + "\n")
