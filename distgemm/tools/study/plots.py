"""Draws a study: a figure for each question, with a panel for each layer."""

import collections
import io
import itertools
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator

from .analysis import Curve, Sample, samples_of
from .folder import PLOT_MARK
from .points import Point
from .results import Study

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

_PANELS_PER_FIGURE, _MOST_FIGURES = 12, 3
_MOST_PANELS = _PANELS_PER_FIGURE * _MOST_FIGURES
_MOST_LABELS, _MOST_TICKS = 16, 9
_GREY = "#6b7280"
_HUES = ("Blues", "Oranges", "Greens", "Purples", "Reds", "Greys", "RdPu", "YlOrBr")
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # names may contain $
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e5e7eb",
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "legend.frameon": False,
}
# Line and marker both differ, so that the sources stay apart in black and white.
_STYLES: dict[str, dict[str, Any]] = {
    "measured": {"linestyle": "-", "marker": "o"},
    "rig": {"linestyle": "-.", "marker": "s"},
    "projected": {"linestyle": "--", "marker": "o", "markerfacecolor": "white"},
    "projected across hosts": {"linestyle": ":", "marker": "^", "markerfacecolor": "white"},
}


class Picture(NamedTuple):
    file: str
    title: str
    remark: str
    png: bytes


class _Colour(NamedTuple):
    """What a colour stands for: an M or a rank count, and a schedule."""

    schedule: str
    size: int


class _Mark(NamedTuple):
    x: int
    y: float | None
    colour: _Colour
    sample: Sample


class _Plot(NamedTuple):
    name: str
    title: str
    caption: str
    x: str
    y: str
    colour: str  # a format for the size that colours stand for
    marks: list[_Mark]
    level: float | None = None  # of a line across each panel
    logarithmic: bool = True
    ticks: tuple[int, ...] = ()  # the only heights that there can be


def _plots(study: Study, curves: list[Curve]) -> Iterator[_Plot]:
    samples, threshold = list(samples_of(curves)), study.min_efficiency

    def by_ranks(value: Callable[[Sample], float | None]) -> list[_Mark]:
        return [
            _Mark(s.point.ranks, value(s), _Colour(s.point.schedule, s.point.m), s) for s in samples
        ]

    yield _Plot(
        "throughput",
        "Throughput against ranks",
        "All ranks together. With perfect scaling it doubles when they do.",
        *("ranks", "TFLOP/s", "M = {}"),
        by_ranks(lambda sample: sample.tflops),
    )
    yield _Plot(
        "efficiency",
        "Efficiency against ranks",
        "Each rank's throughput, as a share of that with the fewest ranks. "
        f"The grey line is at {threshold:.0%}.",
        *("ranks", "efficiency, %", "M = {}"),
        by_ranks(lambda sample: 100 * sample.efficiency),
        100 * threshold,
        logarithmic=False,
    )
    caveat = " (projected on one host as a copy to each peer, which NCCL beats with many ranks)"
    sequential = f"the transfer{caveat * bool(study.projected)} and the GEMM, one after the other"
    for baseline, label, meaning in [
        ("sequential", "no overlap", sequential),
        ("chunked", "chunked", "a library GEMM for each shard, overlapped with the copies"),
    ]:
        yield _Plot(
            f"speed-up-{baseline}",
            f"Speed-up over {label} against M",
            f"The baseline is {meaning}. Above the grey line distgemm is faster.",
            *("M", "speed-up", "{} ranks"),
            [
                _Mark(s.point.m, s.speed_up(baseline), _Colour(s.point.schedule, s.point.ranks), s)
                for s in samples
            ],
            1,
            logarithmic=False,
        )
    yield _Plot(
        "link-bound",
        "Where each shape turns link-bound",
        "Above the grey line the transfer takes longer than the GEMM, so overlap cannot hide it.",
        *("ranks", "transfer alone / GEMM alone", "M = {}"),
        by_ranks(lambda sample: sample.link_load),
        1,
    )
    chosen = filter(None, (curve.recommended(threshold) for curve in curves))
    yield _Plot(
        "recommended",
        "Recommended rank count against M",
        f"The fastest rank count whose efficiency is at least {threshold:.0%}.",
        *("M", "ranks", ""),
        [_Mark(s.point.m, s.point.ranks, _Colour(s.point.schedule, 0), s) for s in chosen],
        ticks=tuple({sample.point.ranks for sample in samples}),
    )


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _panel_of(point: Point) -> tuple[str, str]:
    """Its two titles."""
    shape = f"N = {point.n}, K = {point.k}"
    details = [shape] * bool(point.name) + [point.op]
    details += [point.dtype] * (point.dtype != "bfloat16")
    weak = "\nweak scaling: M is for each rank" * (point.scaling == "weak")
    return point.name or shape, textwrap.fill(", ".join(details), 52) + weak


def _spaced(items: list[_Item], most: int) -> list[_Item]:
    """At most so many, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def _mark_axis(axis: Axis, values: Iterable[float], most: int) -> None:
    """Ticks at the values, but not so close on a logarithmic axis that their labels touch."""
    descending = sorted(set(values), reverse=True)
    ticks, gap = descending[:1], (descending[0] / descending[-1]) ** (1 / (most + 2))
    for value in descending[1:]:
        if ticks[-1] / value >= gap:
            ticks.append(value)
    axis.set_major_locator(FixedLocator(ticks))


def _style(source: str) -> dict[str, Any]:
    return _STYLES.get(source, _STYLES["rig"])


def _draw_panel(axes: Axes, plot: _Plot, marks: list[_Mark], colours: dict[_Colour, Any]) -> None:
    if plot.level is not None:
        axes.axhline(plot.level, color=_GREY, linewidth=1)
    lines = _grouped(marks, lambda mark: (mark.colour, mark.sample.point.projected))
    for (colour, _), line in lines.items():
        before: list[_Mark] = []
        line.sort(key=lambda mark: mark.x)
        for source, alike in itertools.groupby(line, lambda mark: mark.sample.outcome.source):
            # A stretch starts at the last one's end, but leaves that point its own marker.
            stretch = [*before, *alike]
            xs, ys = [mark.x for mark in stretch], [mark.y or 0 for mark in stretch]
            own = slice(len(before), None)
            axes.plot(xs, ys, color=colours[colour], markevery=own, **_style(source))
            before = stretch[-1:]


def _scale(axes: Axes, plot: _Plot, marks: list[_Mark]) -> None:
    """Makes room for the marks, which may be those of all panels."""
    xs, ys = [mark.x for mark in marks], [mark.y or 0 for mark in marks]
    ys += [plot.level] if plot.level else plot.ticks
    axes.set_xscale("log")
    axes.set_xlim(min(xs) / 1.2, max(xs) * 1.2)
    _mark_axis(axes.xaxis, xs, _MOST_TICKS if plot.x == "ranks" else 5)
    if plot.logarithmic:
        axes.set_yscale("log")
        low, high = axes.set_ylim(min(min(ys), max(ys) / 4) / 1.3, max(ys) * 1.3)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    if plot.ticks:
        _mark_axis(axes.yaxis, plot.ticks, _MOST_TICKS)
    if plot.name == "efficiency":
        axes.set_ylim(0, 1.08 * max(ys))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.10g}"))
        axis.set_minor_locator(NullLocator())


def _colours(marks: list[_Mark]) -> dict[_Colour, Any]:
    """Sizes lie along a gradient. With several schedules, each has shades of its own hue."""
    schedules = _grouped(sorted({mark.colour for mark in marks}), lambda key: key.schedule)
    colours: dict[_Colour, Any] = {}
    for keys, hue in zip(schedules.values(), itertools.cycle(_HUES)):
        name, first, last = (hue, 0.4, 0.9) if len(schedules) > 1 else ("plasma", 0, 0.8)
        shades = np.linspace(first, last, len(keys)) if len(keys) > 1 else [(first + last) / 2]
        colours |= dict(zip(keys, map(matplotlib.colormaps[name], shades), strict=True))
    return colours


def _legend(plot: _Plot, colours: dict[_Colour, Any], sources: Iterable[str]) -> list[Line2D]:
    handles = []
    for key in _spaced(list(colours), _MOST_LABELS):
        words = [plot.colour.format(key.size), key.schedule * (key.schedule != "auto")]
        if label := ", ".join(filter(None, words)) or "auto" * (len(colours) > 1):
            handles.append(Line2D([], [], color=colours[key], linewidth=3, label=label))
    return handles + [Line2D([], [], color="black", label=s, **_style(s)) for s in sources]


def _frame(title: str, notes: list[str], keys: list[Line2D], width: float, room: float) -> Figure:
    """A figure with its heading and legend, and so much `room` between them. Sizes are inches."""
    lines = [line for note in notes for line in textwrap.wrap(note, int(width * 14))]
    longest = max(len(str(key.get_label())) for key in keys)
    across = max(1, int(width / (0.75 + 0.065 * longest)))
    heading = 0.5 + 0.17 * len(lines)
    height = heading + room + 0.3 + 0.2 * -(-len(keys) // across)
    figure = Figure((width, height), dpi=130)
    figure.set_layout_engine("constrained", h_pad=0.08, rect=(0, 0, 1, 1 - heading / height))
    figure.text(0.1 / width, 1 - 0.1 / height, title, size=13, weight="bold", va="top")
    figure.text(0.1 / width, 1 - 0.38 / height, "\n".join(lines), va="top", linespacing=1.35)
    # A legend fills its columns first, and is read along its rows.
    keys = [key for column in range(across) for key in keys[column::across]]
    figure.legend(handles=keys, loc="outside lower center", ncols=across, handlelength=2.8)
    return figure


def _draw(plot: _Plot, panels: dict[tuple[str, str], list[_Mark]], notes: dict[str, str]) -> Figure:
    marks = [mark for panel in panels.values() for mark in panel]
    present = {mark.sample.outcome.source for mark in marks}
    notes = {source: note for source, note in notes.items() if source in present}
    columns = min(len(panels), 2 if len(panels) in (2, 4, 8) else 3)
    rows, width = -(-len(panels) // columns), max(7.5, 4.3 * columns)
    colours, lines = _colours(marks), [plot.caption, *notes.values()]
    figure = _frame(plot.title, lines, _legend(plot, colours, notes), width, 2.9 * rows)
    for index, ((name, details), panel) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        # Paths into a model differ at their ends.
        short = name if len(name) <= 48 else f"{name[:20]}...{name[-25:]}"
        axes.set_title(f"{short}\n{details}", loc="left")
        axes.set_xlabel(plot.x if index + columns >= len(panels) else "")
        axes.set_ylabel("" if index % columns else plot.y)
        _draw_panel(axes, plot, panel, colours)
        _scale(axes, plot, panel if plot.y == "speed-up" else marks)
    return figure


def _png(plot: _Plot, panels: dict[tuple[str, str], list[_Mark]], notes: dict[str, str]) -> bytes:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have such a name whole
        image = io.BytesIO()
        _draw(plot, panels, notes).savefig(image, format="png", metadata={"Software": PLOT_MARK})
    return image.getvalue()


def draw(study: Study, curves: list[Curve]) -> Iterator[Picture]:
    for plot in _plots(study, curves):
        marks = (mark for mark in plot.marks if mark.y is not None)
        panels = list(_grouped(marks, lambda mark: _panel_of(mark.sample.point)).items())
        starts = range(0, min(len(panels), _MOST_PANELS), _PANELS_PER_FIGURE)
        for number, start in enumerate(starts, 1):
            png = _png(plot, dict(panels[start : start + _PANELS_PER_FIGURE]), study.notes())
            cut = number == _MOST_FIGURES and len(panels) > _MOST_PANELS
            remark = f"Only the first {_MOST_PANELS} of {len(panels)} layers are drawn." * cut
            yield Picture(f"{plot.name}{f'-{number}' * (number > 1)}.png", plot.title, remark, png)
