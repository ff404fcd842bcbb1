"""Lays a program out for the fused kernel: its tiles in order, their waits and routes, its sums."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..comm.mapped import MappedRound
from ..cuda import arguments
from ..cuda.matrices import TensorMap
from ..gemms.hopper.choice import cluster_count, cluster_tile
from ..gemms.hopper.config import TILE_K, KernelConfig
from ..gemms.hopper.local import band_of
from ..schedules.program import Box, Chunk, Sum
from ..schedules.tiles import lay_tiles
from ..spec.dtypes import name_of

# As in kernels/pusher.cuh.
_PUSHING_WARPS, _VECTORS_PER_PASS = 3, 128  # one warp fewer with scales to load
_MOST_PASSES = 4


class Tables:
    def __init__(self, round: MappedRound, config: KernelConfig, sms: int) -> None:
        self._round, self._config = round, config
        self._clusters = cluster_count(config.tiling, sms)
        self._tiles: list[tuple[int, ...]] = []
        self._waits: list[tuple[int, int, int]] = []
        self._routes: list[int] = []
        self._destinations: list[arguments.Destination] = []
        self._sums: list[arguments.Sum] = []
        self._pushes: list[arguments.Push] = []
        self._pushed_pieces = self._claimed_pushes = 0
        self.words = len(round.program.arrivals)  # flags first, then counters
        self.pieces = 0  # of the largest sum
        self._backwards = True

    @property
    def cluster_tiles(self) -> int:
        tiling = self._config.tiling
        return len(self._tiles) // (tiling.cluster_m * tiling.cluster_n)

    def _new_word(self) -> int:
        self.words += 1
        return self.words - 1

    def _cta_tiles(
        self, rows: Sequence[int], columns: Sequence[int]
    ) -> Iterator[tuple[int, int, int, int]]:
        """Sweeps a rectangle of cluster tiles in bands. Yields each CTA's place and its seat."""
        tiling = self._config.tiling
        band = band_of(len(rows), *cluster_tile(self._config), self._clusters)
        seats = list(itertools.product(range(tiling.cluster_n), range(tiling.cluster_m)))
        for first in range(0, len(rows), band):
            self._backwards = not self._backwards
            for column in columns[::-1] if self._backwards else columns:
                for row in rows[first : first + band]:
                    for n, m in seats:
                        yield row, column, m, n

    def lay_gather(self, extents: Sequence[int], gathers_b: bool, lead_bytes: int) -> None:
        """`extents` are the rows of `a` if `b` is gathered, and otherwise each panel's columns.

        Each gathered row has `lead_bytes` of scales before its values.
        """
        config, program = self._config, self._round.program
        tiling, (height, width) = config.tiling, cluster_tile(config)
        along, across = (width, height) if gathers_b else (height, width)
        fixed = [(panel, at) for panel, n in enumerate(extents) for at in range(0, n, across)]
        for group in lay_tiles(program, along, program.problem.whole.columns):
            gated = [
                (row * along, self._add_waits(chunks, lead_bytes // 2))
                for (row, _), chunks in group.items()
            ]
            if not gated:
                continue
            places = range(len(gated)), range(len(fixed))
            for row, column, m, n in self._cta_tiles(*(places[::-1] if gathers_b else places)):
                if gathers_b:
                    (left, waits), (panel, top) = gated[column], fixed[row]
                else:
                    (top, waits), (panel, left) = gated[row], fixed[column]
                top, left = top + m * tiling.tile_m, left + n * config.output_columns
                self._tiles.append((top, left, panel, *waits))

    def _add_waits(self, chunks: list[Chunk], lead: int) -> tuple[int, int, int]:
        """K starts where the first chunk does, and wraps round. Scales count as its first block."""

        def blocks_before(column: int) -> int:
            return max(0, -(-(column - lead) // TILE_K))

        blocks = max(1, blocks_before(self._round.program.problem.whole.columns))
        origin = blocks_before(chunks[0].box.left) % blocks
        waits = []
        for chunk in chunks:
            if chunk.flag is not None:
                needed = range(
                    max(0, chunk.box.left - lead) // TILE_K, blocks_before(chunk.box.right)
                )
                position = 0 if origin in needed else (needed.start - origin) % blocks
                waits.append((chunk.flag, chunk.sender, position))
        self._waits += sorted(waits, key=lambda wait: wait[2])
        return origin, len(self._waits) - len(waits), len(waits)

    def lay_pushes(self) -> None:
        copies = self._round.program.copies
        vectors = sum(chunk.box.area for chunk in copies) * self._round.dtype.itemsize // 16
        # Every piece costs a fence, but all spare warps should have one.
        warps = (
            _PUSHING_WARPS
            * min(self._clusters, self.cluster_tiles)
            * self._config.tiling.cluster_size
        )
        passes = min(_MOST_PASSES, max(1, vectors // (warps * _VECTORS_PER_PASS)))
        self._claimed_pushes = self._new_word()
        for chunk in copies:
            counter, pushes = (
                self._new_word(),
                self._round.pushes_of(chunk, passes * _VECTORS_PER_PASS),
            )
            for push in pushes:
                push.first_piece, push.pieces = (
                    self._pushed_pieces,
                    -(-push.vectors // push.piece_vectors),
                )
                self._pushed_pieces += push.pieces
            for push in pushes:
                push.counter, push.parts = counter, self._pushed_pieces - pushes[0].first_piece
            self._pushes += pushes

    def lay_reduction(self) -> None:
        config, program = self._config, self._round.program
        tiling, (height, width) = config.tiling, cluster_tile(config)
        indices: dict[Chunk, int] = {}
        for group in lay_tiles(program, height, width):
            if not group:
                continue
            rows, columns = (sorted(set(side)) for side in zip(*group, strict=True))
            for row, column, m, n in self._cta_tiles(rows, columns):
                if (row, column) not in group:
                    continue
                top, left = row * height + m * tiling.tile_m, column * width + n * tiling.tile_n
                tile, first = (
                    Box(top, top + tiling.tile_m, left, left + tiling.tile_n),
                    len(self._routes),
                )
                for chunk in group[row, column]:
                    if (tile & chunk.box).area:
                        if chunk not in indices:
                            indices[chunk] = self._add_destination(chunk, by_tma=True)
                        self._routes.append(indices[chunk])
                        self._destinations[indices[chunk]].parts += tiling.splits
                self._tiles.append((top, left, 0, -1, first, len(self._routes) - first))
        for action in program.actions:
            if isinstance(action, Sum):
                self._add_sum(action)

    def _add_destination(self, chunk: Chunk, *, by_tma: bool) -> int:
        transport, dtype, box = self._round.transport, self._round.dtype, chunk.box
        size, pitch = dtype.itemsize, chunk.buffer.pitch
        destination = arguments.Destination(row=box.top, column=box.left, counter=self._new_word())
        destination.flag = transport.flag_of(chunk)
        # Storing into the padding of a row is harmless, and keeps its end aligned.
        destination.matrix = arguments.Matrix(
            transport.address_of(chunk, size), pitch * size, size, 0, box.rows, pitch
        )
        destination.matrix.type = arguments.TYPES.index(name_of(dtype))
        if by_tma and box.left * size % 16 == 0:
            destination.has_map = True
            TensorMap(destination.map, destination.matrix, 1, 16, self._config.box_row_bytes)
        self._destinations.append(destination)
        return len(self._destinations) - 1

    def _add_sum(self, action: Sum) -> None:
        program = self._round.program
        entry = self._round.describe_sum(action.reads[0].buffer)
        rows, columns = action.box.slices(program.problem.result(program.rank))
        entry.row, entry.column, entry.claimed = rows.start, columns.start, self._new_word()
        entry.first_wait, entry.waits = len(self._waits), len(action.reads)
        entry.first_destination, entry.destinations = len(self._destinations), len(action.writes)
        self._sums.append(entry)
        self._waits += [(c.flag, c.sender, 0) for c in action.reads if c.flag is not None]
        for chunk in action.writes:
            self._destinations[self._add_destination(chunk, by_tma=False)].parts = entry.pieces
        self.pieces = max(self.pieces, entry.pieces)

    def upload(self) -> arguments.Tables:
        parts = {
            "destinations": b"".join(map(bytes, self._destinations)),
            "sums": b"".join(map(bytes, self._sums)),
            "pushes": b"".join(map(bytes, self._pushes)),
            "tiles": np.array(self._tiles, np.int32).tobytes(),
            "waits": np.array(self._waits, np.int32).tobytes(),
            "routes": np.array(self._routes, np.int32).tobytes(),
        }
        address = self._round.upload(b"".join(parts.values()))
        tables = arguments.Tables(
            control=self._round.transport.window.base,
            sum_count=len(self._sums),
            pushed_pieces=self._pushed_pieces,
            claimed_pushes=self._claimed_pushes,
        )
        for name, content in parts.items():
            setattr(tables, name, address)
            address += len(content)
        return tables
