"""Lays a grid of tiles over a program's products. Tiles may span products and chunks."""

from .program import Chunk, Product, Program

# Tiles by row and column of the grid, with the chunks that each reads or writes.
TileGroup = dict[tuple[int, int], list[Chunk]]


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
