"""Lays a grid of tiles over a program's products. Tiles may span products and chunks."""

from typing import NamedTuple

from .program import Chunk, Product, Program

TILE_K = 64  # of 16 bits. A stage of FP8 has as many bytes.

# Tiles by row and column of the grid. Each has the index of every chunk that it reads or writes,
# and how many of that chunk's elements it covers.
TileGroup = dict[tuple[int, int], list[tuple[int, int]]]


class Grid(NamedTuple):
    """A CTA's tile of the result, the CTAs of a cluster, and how many clusters run at once."""

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    splits: int
    clusters: int

    @property
    def height(self) -> int:
        return self.tile_m * self.cluster_m

    @property
    def width(self) -> int:
        return self.tile_n * self.cluster_n


def _overlaps(start: int, stop: int, tile: int) -> list[tuple[int, int]]:
    """Each tile that a range touches, and by how much."""
    edges = range(start - start % tile, stop, tile)
    return [(edge // tile, min(stop, edge + tile) - max(start, edge)) for edge in edges]


def lay_tiles(program: Program, height: int, width: int) -> tuple[list[Chunk], list[TileGroup]]:
    """The products' chunks, and a group for each product, in order.

    A tile that reads chunks belongs to the last product that it overlaps, so that it waits least.
    One that writes them belongs to the first, so that none leaves late.
    """
    products = [action for action in program.actions if isinstance(action, Product)]
    chunks: list[Chunk] = []
    parts: TileGroup = {}
    owners: dict[tuple[int, int], int] = {}
    for owner, (_, reads, writes) in enumerate(products):
        for index, chunk in enumerate(reads or writes, len(chunks)):
            chunks.append(chunk)
            across = _overlaps(chunk.box.left, chunk.box.right, width)
            for row, rows in _overlaps(chunk.box.top, chunk.box.bottom, height):
                for column, columns in across:
                    if (place := (row, column)) not in parts:
                        parts[place], owners[place] = [(index, rows * columns)], owner
                        continue
                    parts[place].append((index, rows * columns))
                    if reads:
                        owners[place] = owner
    groups: list[TileGroup] = [{} for _ in products]
    for place, owner in owners.items():
        groups[owner][place] = parts[place]
    return chunks, groups
