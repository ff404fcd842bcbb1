"""Lays a program out for the fused kernel: its tiles in order, their waits and routes, its sums.

The tables hold offsets and no addresses, so `table_checker` can prove them without a GPU. They are
made by array operations, from what was gathered once for the program's template.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .program import Buffer, Chunk, Product, Program, Sum
from .resizing import row_edges
from .tiles import TILE_K, Grid

Integers = NDArray[Any]
Columns = dict[str, Integers]  # named as the fields of the kernels' structures

_LOADS_PER_PIECE = 8  # by each lane of a warp, in kernels/sums.cuh
_NOTHING = np.zeros(0, np.int32)


class Tables(NamedTuple):
    """`tiles` are rows of `ListedTile`, and `waits` of `Wait`. Offsets count elements."""

    tiles: Integers
    waits: Integers
    words: int  # flags first, then counters
    routes: Integers = _NOTHING
    written: Sequence[Chunk] = ()  # the template's chunk for each destination
    destinations: Columns | None = None
    sums: Columns | None = None


def band_of(tile_rows: Any, grid: Grid) -> Any:
    """How many rows of tiles to sweep together, so that a wave covers a near-square."""
    ideal = max(1.0, math.sqrt(grid.clusters * grid.width / grid.height))
    return -(-tile_rows // np.maximum(1, np.rint(tile_rows / ideal)).astype(int))


def _sweep(owners: Integers, grid: Grid) -> tuple[Integers, Integers]:
    """Orders cluster tiles: product after product, each in bands that go back and forth."""
    height, width = owners.shape
    rows, columns = np.divmod(np.arange(owners.size), width)
    owners = owners.ravel()
    top, bottom = np.zeros((2, owners.max() + 1), int)
    top[owners[::-1]], bottom[owners] = rows[::-1], rows + 1  # the last assignment stays
    band = np.maximum(1, band_of(bottom - top, grid))
    bands = -((top - bottom) // band)
    stripe = (bands.cumsum() - bands)[owners] + (rows - top[owners]) // band[owners]
    steps = np.where(stripe & 1, width - 1 - columns, columns)
    order = ((stripe * width + steps) * height + rows).argsort()
    return rows[order], columns[order]


def _places(grid: Grid) -> tuple[Integers, Integers]:
    """The row and column of each CTA in its cluster's tile."""
    n, m = np.divmod(np.arange(grid.cluster_m * grid.cluster_n), grid.cluster_m)
    return m, n


def _ranges(counts: Integers) -> tuple[Integers, Integers]:
    """For the ranges of these lengths, end to end: whose each element is, and its value."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def _resized(program: Program, rows: Integers) -> Integers:
    """The template's rows, where the program has them."""
    if program.template is program:
        return rows
    edges = row_edges(program.template.problem), row_edges(program.problem)
    return np.interp(rows, *edges).astype(int)


def _columns(names: str, rows: Sequence[Sequence[int]]) -> Columns:
    columns = np.array(rows, int).reshape(len(rows), len(names.split())).T.copy()
    return dict(zip(names.split(), columns, strict=True))


@functools.lru_cache(maxsize=256)
def _reads(template: Program) -> tuple[Integers, Columns]:
    products = [action for action in template.actions if isinstance(action, Product)]
    reads = [(index, chunk) for index, product in enumerate(products) for chunk in product.reads]
    rows = [(i, *c.box[2:], -1 if c.flag is None else c.flag, c.sender) for i, c in reads]
    edges = np.array([chunk.box[:2] for _, chunk in reads]).T
    return edges, _columns("product left right flag sender", rows)


def lay_gather(
    program: Program, grid: Grid, extents: Sequence[int], *, gathers_b: bool, lead: int
) -> Tables:
    """`extents` are the rows of `a` if `b` is gathered, and otherwise each panel's columns.

    Each gathered row has `lead` elements of scales, which count as its first block of K.
    """
    edges, reads = _reads(program.template)
    top, bottom = _resized(program, edges)
    along, across = (grid.width, grid.height) if gathers_b else (grid.height, grid.width)
    whole = program.problem.whole
    chunk, line = _ranges((bottom - 1) // along - top // along + 1)
    line += top[chunk] // along
    owners = np.zeros(-(-whole.rows // along), int)
    owners[line] = reads["product"][chunk]  # the last that it overlaps, so that it waits least

    # K starts where the first chunk does, in every tile, and wraps round.
    blocks = max(1, -((lead - whole.columns) // TILE_K))
    origin = max(0, -((lead - int(reads["left"][0])) // TILE_K)) % blocks
    first = np.maximum(0, reads["left"] - lead) // TILE_K
    has_origin = (first <= origin) & (origin * TILE_K + lead < reads["right"])
    position = np.where(has_origin, 0, (first - origin) % blocks)
    flagged = reads["flag"][chunk] >= 0
    chunk, line = chunk[flagged], line[flagged]
    chunk = chunk[np.lexsort((position[chunk], line))]
    waits = np.array([reads["flag"], reads["sender"], position], np.int32).T[chunk]
    counts = np.bincount(line, minlength=len(owners))

    panel, start = _ranges(-(-np.array(extents) // across))
    plane = owners.repeat(len(panel)).reshape(len(owners), -1)
    rows, columns = _sweep(plane.T if gathers_b else plane, grid)
    line, fixed = (columns, rows) if gathers_b else (rows, columns)
    m, n = _places(grid)
    tiles = np.empty((6, len(m), len(line)), np.int32)
    tiles[int(gathers_b)], tiles[int(not gathers_b)] = line * along, start[fixed] * across
    tiles[0] += m[:, None] * grid.tile_m
    tiles[1] += n[:, None] * grid.tile_n
    tiles[2], tiles[3] = panel[fixed], origin
    tiles[4], tiles[5] = (counts.cumsum() - counts)[line], counts[line]
    return Tables(tiles.T.reshape(-1, 6), waits, len(program.template.arrivals))


def describe_sum(buffer: Buffer, element_size: int) -> dict[str, int]:
    """The fields of a `Sum` that do not depend on its rows."""
    return {
        "spacing": buffer.spacing * element_size,
        "sources": buffer.layers,
        "columns": buffer.box.columns,
        "vectors_per_row": buffer.pitch * element_size // 16,
        "piece_vectors": 32 * max(1, _LOADS_PER_PIECE // buffer.layers),
    }


def pieces_of(rows: Any, fields: Any) -> Any:
    return -(-rows * fields["vectors_per_row"] // fields["piece_vectors"])


class _Reduction(NamedTuple):
    written: list[Chunk]  # by products, and then by sums
    edges: Integers  # top, bottom and origin: of the chunks, and then of the sums
    chunks: Columns
    sums: Columns
    waits: Integers


@functools.lru_cache(maxsize=256)
def _reduction(template: Program, element_size: int) -> _Reduction:
    products = [action for action in template.actions if isinstance(action, Product)]
    sums = [action for action in template.actions if isinstance(action, Sum)]
    writes = [(index, chunk) for index, each in enumerate(products) for chunk in each.writes]
    writes += [(index, chunk) for index, each in enumerate(sums) for chunk in each.writes]
    rows = [(i, *c.box[2:], c.buffer.pitch, c.offset - _skipped(c)) for i, c in writes]
    edges = [(*chunk.box[:2], chunk.buffer.box.top) for _, chunk in writes]
    result, flags = template.problem.result(template.rank), len(template.arrivals)
    waits: list[tuple[int | None, int, int]] = []
    entries, destination = [], sum(len(product.writes) for product in products)
    for claimed, (box, reads, targets) in enumerate(sums, flags + len(writes)):
        entries.append(
            describe_sum(reads[0].buffer, element_size)
            | {"offset": reads[0].buffer.offset, "column": box.left - result.left}
            | {"first_wait": len(waits), "waits": len(reads), "claimed": claimed}
            | {"first_destination": destination, "destinations": len(targets)}
        )
        edges.append((box.top, box.bottom, result.top))
        waits += [(chunk.flag, chunk.sender, 0) for chunk in reads]
        destination += len(targets)
    names = "offset column first_wait waits claimed first_destination destinations "
    names += "spacing sources columns vectors_per_row piece_vectors"
    return _Reduction(
        [chunk for _, chunk in writes],
        np.array(edges).T,
        _columns("action left right pitch base", rows),
        _columns(names, [[entry[name] for name in names.split()] for entry in entries]),
        np.array(waits, np.int32).reshape(-1, 3),
    )


def _skipped(chunk: Chunk) -> int:
    return (chunk.box.top - chunk.buffer.box.top) * chunk.buffer.pitch


def lay_reduction(program: Program, grid: Grid, element_size: int) -> Tables:
    written, edges, chunks, sums, waits = _reduction(program.template, element_size)
    top, bottom, origin = _resized(program, edges)
    heights, starts = bottom - top, top - origin
    count, whole = len(written), program.problem.whole
    tiled = count - int(sums["destinations"].sum())  # the chunks that products write

    first_row, first_column = top[:tiled] // grid.tile_m, chunks["left"][:tiled] // grid.tile_n
    widths = (chunks["right"][:tiled] - 1) // grid.tile_n - first_column + 1
    areas = ((bottom[:tiled] - 1) // grid.tile_m - first_row + 1) * widths
    chunk, within = _ranges(areas)
    row, column = np.divmod(within, widths[chunk])
    row += first_row[chunk]
    column += first_column[chunk]
    owners = np.empty((-(-whole.rows // grid.height), -(-whole.columns // grid.width)), int)
    cells = row // grid.cluster_m * owners.shape[1] + column // grid.cluster_n
    # The first product that it overlaps, so that no chunk leaves late.
    owners.ravel()[cells[::-1]] = chunks["action"][chunk[::-1]]

    pitch = owners.shape[1] * grid.cluster_n
    keys = row * pitch + column
    counts = np.bincount(keys, minlength=owners.size * grid.cluster_m * grid.cluster_n)
    (rows, columns), (m, n) = _sweep(owners, grid), _places(grid)
    rows = (rows[:, None] * grid.cluster_m + m).ravel()
    columns = (columns[:, None] * grid.cluster_n + n).ravel()
    tiles, listed = np.zeros((len(rows), 6), np.int32), rows * pitch + columns
    tiles[:, 0], tiles[:, 1] = rows * grid.tile_m, columns * grid.tile_n
    tiles[:, 4], tiles[:, 5] = (counts.cumsum() - counts)[listed], counts[listed]

    pieces, flags = pieces_of(heights[count:], sums), len(program.template.arrivals)
    destinations = {
        "row": top[:count],
        "rows": heights[:count],
        "offset": chunks["base"] + starts[:count] * chunks["pitch"],
        "parts": np.concatenate([areas * grid.splits, pieces[chunks["action"][tiled:]]]),
        "counter": np.arange(flags, flags + count),
    }
    routes = chunk[keys.argsort(kind="stable")].astype(np.int32)
    sums = sums | {"row": starts[count:], "rows": heights[count:], "pieces": pieces}
    return Tables(tiles, waits, flags + count + len(pieces), routes, written, destinations, sums)
