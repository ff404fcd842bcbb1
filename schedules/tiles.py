"""Lays a grid of tiles over a program's products. Tiles may span products and chunks."""

from typing import NamedTuple

from .program import Chunk, Product, Program

TILE_K = 64  # of 16 bits. A stage of FP8 has as many bytes.

# Tiles by row and column of the grid, with the chunks that each reads or writes.
TileGroup = dict[tuple[int, int], list[Chunk]]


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


def _touched(start: int, stop: int, tile: int) -> range:
    return range(start // tile, -(-stop // tile))


def lay_tiles(program: Program, height: int, width: int) -> list[TileGroup]:
    """A group for each product, in order.

    A tile that reads chunks belongs to the last product that it overlaps, so that it waits least.
    One that writes them belongs to the first, so that none leaves late.
    """
    products = [action for action in program.actions if isinstance(action, Product)]
    chunks: TileGroup = {}
    owners: dict[tuple[int, int], int] = {}
    for index, product in enumerate(products):
        for chunk in product.reads or product.writes:
            box = chunk.box
            for row in _touched(box.top, box.bottom, height):
                for column in _touched(box.left, box.right, width):
                    chunks.setdefault((row, column), []).append(chunk)
                    if product.reads or (row, column) not in owners:
                        owners[row, column] = index
    groups: list[TileGroup] = [{} for _ in products]
    for place, index in owners.items():
        groups[index][place] = chunks[place]
    return groups
