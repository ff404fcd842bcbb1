"""A study as rows: for `results.csv`, for the report and for the terminal."""

import csv
import dataclasses
import io
from collections.abc import Sequence

from .analysis import Curve, Sample, samples_of
from .results import Study

Record = dict[str, str | int | float | None]

VERSION = 1  # programs read columns by name, so only renaming or redefining one changes it
COLUMNS = (
    *("name", "op", "m", "n", "k", "dtype", "schedule", "scaling", "ranks", "source", "status"),
    *("base_m", "local_m", "local_n", "local_k", "chosen_schedule"),
    *("time_us", "spread", "tflops", "efficiency", "gemm_us", "transfer_us"),
    *("sequential_us", "chunked_us", "speedup_sequential", "speedup_chunked"),
    *("hardware", "backend", "transport", "hosts", "error", "version"),
)
# The report's headings, with what they show of a row of `results.csv`.
_LABELS = {
    "layer": "{name}",
    "op": "{op}",
    "MxNxK": "{m}x{n}x{k}",
    "local": "{local_m}x{local_n}x{local_k}",
    **{key: f"{{{key}}}" for key in ("dtype", "schedule", "scaling", "ranks", "source", "error")},
}
_CURVE_LABELS = ("layer", "op", "MxNxK", "dtype", "schedule", "scaling")
_FIGURES = {
    "time, µs": ("time_us", "{:.1f}"),
    "spread": ("spread", "{:.1%}"),
    "TFLOP/s": ("tflops", "{:.5g}"),
    "efficiency": ("efficiency", "{:.0%}"),
    "GEMM, µs": ("gemm_us", "{:.1f}"),
    "transfer, µs": ("transfer_us", "{:.1f}"),
    "over no overlap": ("speedup_sequential", "{:.2f}x"),
    "over chunked": ("speedup_chunked", "{:.2f}x"),
}
POINT_FIGURES = ("MxNxK", "local", "ranks", *_FIGURES)
ADVICE_FIGURES = ("MxNxK", "recommended", "efficiency", "fastest", "link-bound from")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some spreadsheets take the wide forms too


def _figures(sample: Sample) -> Record:
    outcome = sample.outcome
    times = {name: outcome.seconds.get(name) for name in ("transfer", "sequential", "chunked")}
    times |= {"time": outcome.time, "gemm": sample.gemm}
    return {
        **{f"{name}_us": seconds and seconds * 1e6 for name, seconds in times.items()},
        **{f"speedup_{name}": sample.speed_up(name) for name in ("sequential", "chunked")},
        "spread": outcome.spreads.get("distgemm"),
        "tflops": sample.tflops,
        "efficiency": sample.efficiency,
    }


def records_of(study: Study, curves: list[Curve]) -> list[Record]:
    samples = {sample.point: sample for sample in samples_of(curves)}
    records = []
    for point in study.points:
        record: Record = {column: getattr(point, column, None) for column in COLUMNS}
        record |= zip(("local_m", "local_n", "local_k"), point.case.local(), strict=True)
        record |= {"m": point.case.m, "base_m": point.m, "status": "pending", "version": VERSION}
        if outcome := study.outcome_of(point):
            machine = study.machine if point.projected else None
            record |= {
                "source": outcome.source,
                "status": "failed" if outcome.error else "ok",
                "chosen_schedule": outcome.schedule,
                "hardware": machine.name if machine else study.environment.get("hardware"),
                "backend": outcome.backend,
                "transport": outcome.transport,
                "hosts": None if outcome.error else outcome.hosts,
                "error": outcome.error,
            }
        records.append(record | (_figures(samples[point]) if point in samples else {}))
    return records


def _cell(value: str | float | None) -> str | float | None:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"  # or a spreadsheet would run it
    return float(f"{value:.6g}") if isinstance(value, float) else value


def as_csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(record[column]) for column in COLUMNS] for record in records)
    return text.getvalue()


def point_row(record: Record) -> dict[str, str]:
    chosen = record["chosen_schedule"] not in (None, record["schedule"])
    texts = {key: value or "" for key, value in record.items()}
    forms = _LABELS | {"schedule": "{schedule}" + ": {chosen_schedule}" * chosen}
    return {heading: form.format_map(texts) for heading, form in forms.items()} | {
        heading: "" if record[column] is None else form.format(record[column])
        for heading, (column, form) in _FIGURES.items()
    }


def setting(study: Study) -> list[dict[str, str]]:
    given = (study.environment | dataclasses.asdict(study.method)) if study.measured else {}
    for key, value in dataclasses.asdict(study.machine).items() if study.machine else ():
        given[f"projected machine: {key}"] = value
    pairs = ((key, value) for key, value in given.items() if value not in (None, ""))
    return [{"setting": key, "value": str(value)} for key, value in pairs]


def advice(study: Study, curves: list[Curve]) -> list[dict[str, str]]:
    """A row for each curve. Columns that would say the same usual thing throughout are left out."""
    rows = []
    for curve in curves:
        best, bound = curve.recommended(study.min_efficiency), curve.link_bound
        sources = dict.fromkeys(sample.outcome.source for sample in curve.samples)
        row = {name: _LABELS[name].format_map(vars(curve.point)) for name in _CURVE_LABELS}
        row["recommended"] = str(best.point.ranks) if best else "-"
        row["efficiency"] = f"{best.efficiency:.0%}" if best else "-"
        row["fastest"] = str(curve.fastest.point.ranks)
        row["link-bound from"] = str(bound.point.ranks) if bound else "-"
        rows.append(row | {"source": " / ".join(sources)})
    usual = {"layer": "", "dtype": "bfloat16", "schedule": "auto", "scaling": "strong"}
    idle = {name for name, text in usual.items() if all(row[name] == text for row in rows)}
    return [{name: text for name, text in row.items() if name not in idle} for row in rows]


def explain_advice(study: Study) -> str:
    threshold = study.min_efficiency
    return (
        f"The recommended rank count is the fastest whose efficiency is at least {threshold:.0%}, "
        "relative to the fewest ranks that have a result. A shape is link-bound where its "
        "transfer alone takes longer than its GEMM alone."
    )
