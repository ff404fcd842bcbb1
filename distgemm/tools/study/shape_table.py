"""Reads shapes from a CSV file, as people and spreadsheets save one."""

import contextlib
import csv
import functools
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from ... import files
from ..bench.case import COLLECTIVES
from .layers import LARGEST_SIZE, Layer, check_count

_DELIMITERS = ";|\t,"  # the comma is last, because it also turns up in a heading's words
_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "name", "op")
_TOTALS = ("total", "totals", "grand total")
_SYNONYMS = {"layer": "name", "label": "name"}  # for a table with no column called name


def read_layers(path: Path) -> list[Layer]:
    with files.blaming("the shapes in", path):
        if zipfile.is_zipfile(path):
            raise ValueError("it is a workbook or an archive; save it as CSV")
        text, nearly = files.read_text(path).rstrip("\x1a\0"), ""
        for delimiter in dict.fromkeys(_delimiters(text)):
            rows = _rows(text, delimiter)
            check_count(sum(map(any, rows)) - 1, "rows in it")
            for number, row in enumerate(rows, 1):
                if not (missing := set(_SIZES).difference(map(_heading, row))):
                    if rows[-1]:
                        raise ValueError(f"row {len(rows)} opens a quote that is never closed")
                    return _Table(row, number, delimiter).layers(rows[number:])
                if len(missing) == 1:
                    nearly = nearly or f"; row {number} lacks {missing.pop()}"
        raise ValueError(f"no row has the headings m, n and k{nearly}")


def _delimiters(text: str) -> Iterator[str]:
    """Of the lines that could be the headings. Titles and decimal commas would mislead."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    lines = unicodedata.normalize("NFKC", text[:100_000]).splitlines()
    for line in filter(re.compile(r"(?i)\b[mnk]\b").search, lines[:200]):
        with contextlib.suppress(csv.Error):
            yield sniffer.sniff(line[:1000], _DELIMITERS).delimiter


def _rows(text: str, delimiter: str) -> list[list[str]]:
    """They end with a blank one, unless a quote that is never closed has swallowed it."""
    lines = io.StringIO(f"{text}\n\n", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return list(reader)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


@functools.lru_cache(maxsize=4096)
def _plain(cell: str) -> str:
    """Without the wide digits, odd spaces and invisible marks that pasting brings."""
    normal = unicodedata.normalize("NFKC", cell)
    return " ".join("".join(c for c in normal if unicodedata.category(c) != "Cf").split())


def _heading(cell: str) -> str:
    """`M (tokens)` and `# m` are `m`."""
    return re.sub(r"^# ?| ?[(\[].*[)\]]$", "", _plain(cell)).casefold()


class _Table:
    def __init__(self, header: list[str], number: int, delimiter: str) -> None:
        self._headings = [_heading(cell) for cell in header]
        self._number, self._delimiter = number, delimiter
        self._places = {
            _SYNONYMS[heading]: place
            for place, heading in enumerate(self._headings)
            if heading in _SYNONYMS
        }
        for column in _COLUMNS:
            if self._headings.count(column) > 1:
                raise ValueError(f"row {number} has more than one column {column}")
            if column in self._headings:
                self._places[column] = self._headings.index(column)

    def layers(self, rows: list[list[str]]) -> list[Layer]:
        layers = [
            self._layer(row, number)
            for number, row in enumerate(rows, self._number + 1)
            if not self._is_aside(row)
        ]
        if not layers:
            raise ValueError(f"there is no shape below the headings in row {self._number}")
        return layers

    def _is_aside(self, row: list[str]) -> bool:
        """A blank row, a remark, a total or the headings again. `#DIV/0!` is no remark."""
        first, *others = [*filter(None, map(_plain, row)), ""]
        commented_out = first[1:].isdigit() and self._headings[0] in _SIZES
        return (
            not first
            or first.startswith(("# ", "```"))
            or (first.startswith("#") and (commented_out or not any(others)))
            or first.casefold().rstrip(":") in _TOTALS
            or list(map(_heading, row)) == self._headings
        )

    def _layer(self, row: list[str], number: int) -> Layer:
        if any(map(_plain, row[len(self._headings) :])):
            raise ValueError(
                f"row {number} has more cells than row {self._number} has headings; "
                f"quote a cell that contains {self._delimiter!r}"
            )
        cells = {name: "".join(row[place : place + 1]) for name, place in self._places.items()}
        sizes = []
        for column in _SIZES:
            try:
                sizes.append(_size(_plain(cells[column]), self._delimiter))
            except ValueError as error:
                raise ValueError(f"row {number}, column {column}: {error}") from None
        m, n, k = sizes
        layer = Layer(files.clean_name(cells.get("name", "")), m, n, k)
        if not (op := _plain(cells.get("op", "")).casefold()):
            return layer
        if op not in COLLECTIVES:
            raise ValueError(
                f"row {number}, column op: {cells['op']!r} is not one of {', '.join(COLLECTIVES)}"
            )
        return layer._replace(ops=(op,))


def _size(cell: str, delimiter: str) -> int:
    if not cell:
        raise ValueError("the cell is empty")
    # Where commas separate the cells, a point is a decimal one. Elsewhere either may be.
    marks = ", '\u2019_" if delimiter == "," else ",. '\u2019_"
    text = cell.removeprefix("'").removeprefix("+")
    if delimiter != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{cell!r} could be {text[:-4]} or {text[:-4]}000; write only digits")
    if grouped := re.fullmatch(rf"[1-9]\d{{0,2}}([{marks}])\d{{3}}(\1\d{{3}})*([.,]0+)?", text):
        text = text.replace(grouped[1], "") if grouped[1] not in (grouped[3] or "") else text
    if re.fullmatch(r"\d+([.,]\d*)?([eE]\+?\d{1,2})?", text):
        value = Decimal(text.replace(",", "."))
        # 8.19E+03 is what is left of 8192 in a narrow column.
        if int(value.as_tuple().exponent) > 0:
            raise ValueError(f"{cell!r} may have been rounded; write all its digits")
        if value == int(value) and 1 <= value <= LARGEST_SIZE:
            return int(value)
    raise ValueError(f"{cell!r} is not a whole number from 1 to {LARGEST_SIZE}")
