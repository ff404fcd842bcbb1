"""`distgemm compare`."""

import collections
import math
from pathlib import Path
from typing import Annotated

import typer

from ...files import clean_name
from ..study import comparison
from ..study.comparison import Change
from ..study.folder import differences
from ..terminal import microseconds, table

_RESULTS = "A study's folder or results.json, or a file from bench --json."


def _row(change: Change) -> dict[str, str]:
    old, new = ("failed" if o.error else microseconds(o.time) for o in (change.old, change.new))
    return {
        "point": str(change.case),
        "source": change.new.source,
        "old, us": old,
        "new, us": new,
        "change": f"{change.ratio - 1:+.1%}" if change.timed else "",
        "noise": f"{change.noise:.1%}" if change.timed else "",
        "verdict": change.verdict,
    }


def compare(
    old: Annotated[Path, typer.Argument(help=_RESULTS)],
    new: Annotated[Path, typer.Argument(help=_RESULTS)],
    threshold: Annotated[
        float, typer.Option(metavar="PERCENT", help="A smaller change never counts.")
    ] = 3,
    everything: Annotated[bool, typer.Option("--all", help="List unchanged points too.")] = False,
) -> None:
    """Flag changes beyond the noise. The status is 1 if a point is slower or now fails."""
    if not 0 <= threshold < math.inf:
        raise ValueError(f"--threshold must be zero or more percent, not {threshold}")
    before, after = comparison.read(old), comparison.read(new)
    changes = comparison.changes(before, after, threshold / 100)
    shared = {key: value for key, value in before.setting.items() if key in after.setting}
    for difference in differences(shared, {key: after.setting[key] for key in shared}):
        typer.echo(f"Note: {clean_name(difference)}.")
    if listed := [change for change in changes if everything or change.verdict != "same"]:
        typer.echo(table(list(map(_row, listed)), ("old, us", "new, us", "change", "noise")))
    counts = collections.Counter(change.verdict for change in changes)
    counts["only in OLD"] = len(before.outcomes) - len(changes)
    counts["only in NEW"] = len(after.outcomes) - len(changes)
    typer.echo(f"Points: {', '.join(f'{n} {verdict}' for verdict, n in counts.items() if n)}.")
    if counts["slower"] or counts["now fails"]:
        raise typer.Exit(1)
