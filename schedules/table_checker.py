"""Proves that a kernel which obeys its tables runs the program that they were laid out from.

It goes through them tile by tile, as the kernel does, and shares no arithmetic with `tables`.
"""

from collections import Counter
from collections.abc import Sequence

from .checker import BrokenProgram, check_cover, describe
from .program import Box, Product, Program, Sum
from .tables import Tables
from .tiles import TILE_K, Grid


def _require(condition: object, program: Program, rule: str) -> None:
    if not condition:
        raise BrokenProgram(f"rank {program.rank}: {rule}")


def _boxes(program: Program, grid: Grid, tables: Tables, panels: Sequence[Box]) -> list[Box]:
    """Each tile's part of its panel. They must cover the panels once."""
    tiles, size = tables.tiles.tolist(), grid.cluster_m * grid.cluster_n
    for index, (row, column, panel, first_block, *_) in enumerate(tiles):
        n, m = divmod(index % size, grid.cluster_m)
        place = [row - m * grid.tile_m, column - n * grid.tile_n, panel]
        _require(place == tiles[index - index % size][:3], program, "a cluster's tiles lie apart")
        _require(first_block == tiles[0][3], program, "tiles add K in different orders")
    boxes = [Box(r, r + grid.tile_m, c, c + grid.tile_n) & panels[p] for r, c, p, *_ in tiles]
    for index, panel in enumerate(panels):
        own = (box for box, tile in zip(boxes, tiles, strict=True) if tile[2] == index)
        check_cover(panel, own, f"rank {program.rank}", "its tiles")
    return boxes


def check_gather(
    program: Program,
    grid: Grid,
    tables: Tables,
    extents: Sequence[int],
    *,
    gathers_b: bool,
    lead: int,
) -> None:
    """No tile may load a block of K before it has waited for every chunk in that block."""
    whole, waits = program.problem.whole, tables.waits.tolist()
    panels = [Box(0, n, 0, whole.rows) if gathers_b else Box(0, whole.rows, 0, n) for n in extents]
    blocks = max(1, -(-(whole.columns - lead) // TILE_K))
    boxes = _boxes(program, grid, tables, panels)
    for box, (*_, origin, first, count) in zip(boxes, tables.tiles.tolist(), strict=True):
        own = waits[first : first + count]
        positions = [position for *_, position in own]
        _require(positions == sorted(positions), program, f"tile {box} has its waits out of order")
        due = {(flag, sender): position for flag, sender, position in reversed(own)}
        top, bottom = box[2:] if gathers_b else box[:2]
        for position in range(blocks):
            start = (origin + position) % blocks * TILE_K + lead
            loaded = Box(top, bottom, 0 if position == origin == 0 else start, start + TILE_K)
            for chunk in program.arrivals:
                late = due.get((chunk.flag, chunk.sender), blocks) > position
                if late and (chunk.box & loaded).area:
                    _require(False, program, f"tile {box} loads {describe(chunk)} too early")
    flags = {(chunk.flag, chunk.sender) for chunk in program.arrivals}
    _require(all((f, s) in flags for f, s, _ in waits), program, "a tile waits for no arrival")


def check_reduction(program: Program, grid: Grid, tables: Tables, element_size: int) -> None:
    """Each chunk must get all its tiles or pieces, and its flag must rise with the last."""
    assert tables.destinations is not None
    assert tables.sums is not None
    chunks = [program.fit(chunk) for chunk in tables.written]
    products = [c for act in program.actions if isinstance(act, Product) for c in act.writes]
    routes, parts = tables.routes.tolist(), Counter[int]()
    boxes = _boxes(program, grid, tables, [program.problem.whole])
    for box, (*_, first, count) in zip(boxes, tables.tiles.tolist(), strict=True):
        own = routes[first : first + count]
        overlapped = sorted(chunk for chunk in products if (chunk.box & box).area)
        _require(sorted(chunks[i] for i in own) == overlapped, program, f"tile {box} goes astray")
        parts.update(dict.fromkeys(own, grid.splits))

    actions = [action for action in program.actions if isinstance(action, Sum)]
    _require(len(actions) == len(tables.sums["row"]), program, "a sum is missing or extra")
    result, waits = program.problem.result(program.rank), tables.waits.tolist()
    for index, (box, reads, writes) in enumerate(actions):
        entry = {name: int(column[index]) for name, column in tables.sums.items()}
        buffer, targets = reads[0].buffer, range(entry["destinations"])
        needed = {
            "offset": buffer.offset,
            "spacing": buffer.spacing * element_size,
            "sources": buffer.layers,
            "vectors_per_row": buffer.pitch * element_size // 16,
            "rows": box.rows,
            "columns": box.columns,
        }
        if not writes:
            needed |= {"row": box.top - result.top, "column": box.left - result.left}
        _require(needed.items() <= entry.items(), program, f"the sum of {box} is misplaced")
        covered = entry["pieces"] * entry["piece_vectors"] >= box.rows * entry["vectors_per_row"]
        _require(covered, program, f"the sum of {box} has too few pieces")
        awaited = waits[entry["first_wait"] :][: entry["waits"]]
        flags = [[chunk.flag, chunk.sender, 0] for chunk in reads]
        _require(awaited == flags, program, f"the sum of {box} waits for other chunks")
        indices = [entry["first_destination"] + target for target in targets]
        _require([chunks[i] for i in indices] == [*writes], program, f"sum {box} goes astray")
        parts.update(dict.fromkeys(indices, entry["pieces"]))

    for index, chunk in enumerate(chunks):
        entry = {name: int(column[index]) for name, column in tables.destinations.items()}
        needed = {"row": chunk.box.top, "rows": chunk.box.rows, "offset": chunk.offset}
        _require(needed.items() <= entry.items(), program, f"{describe(chunk)} is misplaced")
        _require(entry["parts"] == parts[index], program, f"{describe(chunk)} is miscounted")
    words = [*tables.destinations["counter"].tolist(), *tables.sums["claimed"].tolist()]
    free = set(range(len(program.arrivals), tables.words))
    _require(len(set(words) & free) == len(words), program, "a counter has no word of its own")
