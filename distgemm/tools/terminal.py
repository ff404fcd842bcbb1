"""Tables and progress bars. rich is imported on use, so that `distgemm run` starts without it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

_RULE_UNDER_HEADINGS = "    \n    \n -- \n" + "    \n" * 5


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}" if seconds < 1e-3 else f"{seconds * 1e6:.0f}"


def table(rows: Sequence[Mapping[str, str]], figures: Collection[str] = ()) -> str:
    """The rows' keys are the headings. No cell is wrapped, cut or read as markup."""
    from rich.box import Box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, justify="right" if name in figures else "left") for name in rows[0])
    grid = Table(*columns, box=Box(_RULE_UNDER_HEADINGS), show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*row.values())
    console = Console(width=1 << 20, height=1, markup=False, emoji=False, color_system=None)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(map(str.rstrip, capture.get().splitlines()))


def progress(
    items: Iterable[_Item], title: str, total: int | None = None, *, quiet: bool = False
) -> Iterable[_Item]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    quiet = quiet or not console.is_terminal
    return track(items, title, total, console=console, transient=True, disable=quiet)
