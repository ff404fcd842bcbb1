// The order of a GEMM's tiles and of their waits, for every family of kernels.
#pragma once
#include "arguments.cuh"

enum Role { kLocal, kGather, kScatter };

// A local GEMM sweeps narrow bands back and forth, so that the tiles in flight form a near-square
// and share their operands in L2. `top` and `left` turn a tile's indices into its row and column.
template <class Tile, class Arguments, class Top, class Left>
DG_INLINE Tile tile_in_bands(const Arguments& arguments, u32 rows, u32 index, Top top, Left left) {
    const u32 columns = arguments.tile_columns;
    const u32 batch = index / (rows * columns), place = index % (rows * columns);
    const u32 band = place / (arguments.band * columns), step = place % (arguments.band * columns);
    const u32 height = min(arguments.band, rows - band * arguments.band);
    const int row = band * arguments.band + step % height;
    const int column = band % 2 ? columns - 1 - step / height : step / height;

    Tile tile{};
    int panel_start = 0;
#pragma unroll
    for (int panel = 0; panel < kMaxPanels - 1; ++panel)
        if (column >= arguments.panel_ends[panel])
            tile.panel = panel + 1, panel_start = arguments.panel_ends[panel];
    tile.row = top(row);
    tile.column = left(column - panel_start);
    tile.batch = batch;
    return tile;
}

// Hopper's loader keeps these in shared memory: it seldom needs them, and has no spare registers.
struct PendingWaits {
    u64 passed;  // the first 64 flags are polled only until they have been seen up
    int next, end;
};

// Walks through a tile's waits, which are sorted by position.
struct ChunkGate {
    const Tables& tables;
    PendingWaits& pending;
    int due;

    DG_INLINE void start(const ListedTile& tile) {
        pending.next = tile.first, pending.end = tile.first + tile.count, due = 0;
    }

    template <class Await>
    DG_INLINE void reach(int position, Await await) {
        if (position < due) return;
        for (; pending.next < pending.end; ++pending.next) {
            const Wait wait = tables.waits[pending.next];
            due = wait.position;
            if (position < due) return;
            if (wait.flag < 64 && pending.passed >> wait.flag & 1) continue;
            await(wait);
            if (wait.flag < 64) pending.passed |= 1ull << wait.flag;
        }
        due = 0x7fffffff;
    }
};
