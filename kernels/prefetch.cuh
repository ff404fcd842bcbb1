// Brings the operands of a CTA's first tile into L2 before the loader asks for them.
#pragma once
#include "loads.cuh"
#include "tiles.cuh"

constexpr auto prefetch_box = [](const TensorMap& map, int, Coordinates at, bool wanted) {
    if (wanted) tma_prefetch(map, at);
};

// The weights need not wait for a gather's chunks.
DG_INLINE void prefetch_during_wait(const TileWalk& walk, Seat seat) {
    const GemmArguments& arguments = walk.arguments;
    const ListedTile listed = listed_tile(arguments, first_tile(), seat);
    const Wait* first = arguments.tables.waits + listed.first;
    if (listed.count == 0 || first->position > 0) return;
    if (peek(arguments.tables.control->word(first->flag)) != 0) return;
    const TileLoads loads(arguments, walk.tile, seat);
    const int positions = min(arguments.k_blocks, arguments.prefetched_steps * kSplits);
#pragma unroll 1
    for (int position = seat.split; position < positions; position += kSplits)
        loads.for_each_b_box(walk.tile, walk.block_at(position) * kTileK, prefetch_box);
}

// The clusters that read the same part of an operand take turns at it. `pace(position)` comes
// before each step. The kernel before may still be writing, but L2 is where those writes go too.
template <class Pace>
DG_INLINE void prefetch_steps(const GemmArguments& arguments, int first, int end, Pace pace) {
    const Seat seat = Seat::mine();
    TileWalk walk{arguments};
    if (first >= end || !walk.reach(first_tile(), seat)) return;
    const Tile tile = walk.tile;
    const TileLoads loads(arguments, tile, seat);
    auto is_mine = [](u32 step, u32 place, u32 readers) {
        return readers > 0 && step % readers == place % readers;
    };
#pragma unroll 1
    for (int step = first, position; step < end; ++step) {
        if ((position = step * kSplits + seat.split) >= arguments.k_blocks) return;
        const int k = walk.block_at(position) * kTileK;
        const bool a = is_mine(step, tile.column / (kOutputColumns * kClusterN), arguments.a_readers);
        const bool b = is_mine(step, tile.row / (kTileM * kClusterM), arguments.b_readers);
        if (a || b) pace(position);
        if (a) loads.for_each_a_box(tile, k, prefetch_box);
        if (b) loads.for_each_b_box(tile, k, prefetch_box);
    }
}

DG_INLINE void prefetch_during_launch(const GemmArguments& arguments) {
    prefetch_steps(arguments, 0, arguments.prefetched_steps, [](int) {});
}

// With few tiles for each operand, nearly every load would otherwise wait for memory.
DG_INLINE void run_prefetcher(const GemmArguments& arguments, Shared& shared) {
    if (arguments.lookahead == 0) return;
    prefetch_steps(arguments, arguments.prefetched_steps, arguments.k_blocks, [&](int position) {
        while (position > shared.loaded + arguments.lookahead * kSplits) __nanosleep(100);
    });
}
