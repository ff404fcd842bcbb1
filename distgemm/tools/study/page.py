"""A study as one HTML file that needs nothing else. All text goes through `_tag`'s escaping."""

import base64
import dataclasses
import html
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from . import tables
from .analysis import Curve
from .provenance import notes_on
from .results import Study
from .tables import Record

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff;
       max-width: 1180px; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #e5e7eb; }
img { display: block; max-width: 100%; margin: 2rem 0; }
summary { cursor: pointer; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 7px; text-align: left; white-space: nowrap; }
th { border-bottom: 1px solid #9ca3af; white-space: normal; vertical-align: bottom; }
tbody tr:nth-child(even) { background: #f9fafb; }
.figure { text-align: right; }
.prose { white-space: normal; overflow-wrap: anywhere; min-width: 9rem; }
.recommended { font-weight: 700; }
.note { padding: .4rem .8rem; margin: .5rem 0; border-left: 4px solid; }
.measured { color: #166534; background: #f0fdf4; }
.rig { color: #92400e; background: #fffbeb; }
.projected { color: #3730a3; background: #eef2ff; }
.problem { color: #991b1b; background: #fef2f2; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

# The headings of the table of all points, with their columns in `results.csv` and formats.
_FIGURES = {
    "time, µs": ("time_us", "{:.1f}"),
    "spread": ("spread", "{:.1%}"),
    "TFLOP/s": ("tflops", "{:.5g}"),
    "efficiency": ("efficiency", "{:.0%}"),
    "GEMM, µs": ("gemm_us", "{:.1f}"),
    "transfer, µs": ("transfer_us", "{:.1f}"),
    "over sequential": ("speedup_sequential", "{:.2f}x"),
    "over chunked": ("speedup_chunked", "{:.2f}x"),
}


class Picture(NamedTuple):
    file: str
    title: str
    remark: str
    png: bytes


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    if name in ("img", "meta"):
        return _Markup(f"<{name}{listed}>\n")
    inner = "".join(each if isinstance(each, _Markup) else html.escape(each) for each in children)
    return _Markup(f"<{name}{listed}>{inner}</{name}>" + "\n" * (name not in ("td", "th")))


def _colour_of(source: str) -> str:
    return next((kind for kind in ("projected", "rig", "measured") if kind in source), "")


def _table(rows: Sequence[Mapping[str, str]], figures: Collection[str] = ()) -> _Markup:
    """Columns that are empty throughout are left out."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]

    def cell(kind: str, heading: str, text: str) -> _Markup:
        classes = [
            "figure" * (heading in figures),
            "prose" * (heading in ("layer", "error", "value")),
            "recommended" * (heading == "recommended"),
            _colour_of(text) * (heading == "source"),
        ]
        return _tag(kind, text, class_=" ".join(filter(None, classes)))

    head = _tag("thead", _tag("tr", *(cell("th", each, each) for each in headings)))
    body = (_tag("tr", *(cell("td", each, row[each]) for each in headings)) for row in rows)
    return _tag("div", _tag("table", head, _tag("tbody", *body)), class_="scroll")


def _identity(record: Record) -> dict[str, str]:
    def text(template: str) -> str:
        return template.format_map({key: value or "" for key, value in record.items()})

    chosen = record["chosen_schedule"] not in (None, record["schedule"])
    return {
        "layer": text("{name}"),
        "op": text("{op}"),
        "MxNxK": text("{m}x{n}x{k}"),
        "local": text("{local_m}x{local_n}x{local_k}"),
        "dtype": text("{dtype}"),
        "schedule": text("{schedule}: {chosen_schedule}" if chosen else "{schedule}"),
        **{column: text(f"{{{column}}}") for column in ("scaling", "ranks", "source")},
    }


def _point_row(record: Record) -> dict[str, str]:
    return _identity(record) | {
        heading: "" if record[column] is None else form.format(record[column])
        for heading, (column, form) in _FIGURES.items()
    }


def _setting(study: Study) -> Iterable[tuple[str, object]]:
    if study.measured:
        yield from study.environment.items()
        yield from dataclasses.asdict(study.method).items()
    if study.machine:
        for key, value in dataclasses.asdict(study.machine).items():
            yield f"projected machine: {key}", value


def _sections(
    study: Study, curves: list[Curve], records: list[Record], pictures: list[Picture] | None
) -> Iterable[_Markup]:
    done = [record for record in records if record["status"] == "ok"]
    failed = [record for record in records if record["status"] == "failed"]
    yield _tag("h1", "distgemm scaling study")
    yield _tag("p", f"{len(done)} of {len(records)} points have results. Shapes are global.")
    for source, note in notes_on(study).items():
        yield _tag("p", note, class_=f"note {_colour_of(source)}")
    if failed:
        yield _tag("h2", "Points that failed")
        yield _table([_identity(each) | {"error": str(each["error"])} for each in failed])
    if done:
        yield _tag("h2", "How many ranks to use")
        yield _tag("p", tables.explain_advice(study))
        yield _table(tables.advice(study, curves), tables.ADVICE_FIGURES)
        yield _tag("h2", "Plots")
        if pictures is None:
            yield _tag("p", "Plots need matplotlib, which is not installed.", class_="note problem")
        for picture in pictures or ():
            data = base64.b64encode(picture.png).decode()
            yield _tag("img", alt=picture.title, src=f"data:image/png;base64,{data}")
            if picture.remark:
                yield _tag("p", picture.remark, class_="note problem")
        yield _tag("h2", "All points")
        table = _table([_point_row(each) for each in done], ("MxNxK", "local", "ranks", *_FIGURES))
        yield _tag("details", _tag("summary", f"{len(done)} rows, also in results.csv"), table)
    yield _tag("h2", "Setting")
    given = [(key, value) for key, value in _setting(study) if value not in (None, "")]
    yield _table([{"setting": key, "value": str(value)} for key, value in given])


def render(
    study: Study, curves: list[Curve], records: list[Record], pictures: list[Picture] | None
) -> str:
    """`pictures` is None if they cannot be drawn."""
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _Markup('<meta name="viewport" content="width=device-width, initial-scale=1">\n'),
        _tag("title", "distgemm scaling study"),
        _tag("style", _Markup(_STYLE)),
    )
    body = _tag("body", *_sections(study, curves, records, pictures))
    return "<!DOCTYPE html>\n" + _tag("html", head, body, lang="en")
