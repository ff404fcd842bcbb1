"""Prints the tables of `tune` and `explain`."""

from collections.abc import Collection, Mapping, Sequence

import typer


def print_table(rows: Sequence[Mapping[str, str]], figures: Collection[str] = ()) -> None:
    """The rows' keys are the headings. Nothing is wrapped or cut, so that lines can be searched."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    headings = {name: name for name in widths}
    rule = {name: "-" * width for name, width in widths.items()}
    for row in (headings, rule, *rows):
        cells = (
            row[name].rjust(width) if name in figures else row[name].ljust(width)
            for name, width in widths.items()
        )
        typer.echo("  ".join(cells).rstrip())
