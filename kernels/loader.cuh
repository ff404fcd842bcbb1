// The loader: one thread that fills the stages, and in a gather waits for chunks as it needs them.
#pragma once
#include "prefetch.cuh"
#include "trace.cuh"

DG_INLINE void await_chunk(const Tables& tables, const Wait& wait) {
    const u64 start = trace_clock();
    wait_for_flag(tables.control, wait);
    trace_wait(true, 1u << lane(), kAwaitingChunk, start, wait.flag, wait.sender);
    fence_async_global();
}

DG_INLINE void load_block(const TileWalk& walk, const TileLoads& loads, Shared& shared, u32 stage,
                          int block) {
    Tile tile = walk.tile;
    int k = block * kTileK;
    if constexpr (kGrouping == kGroupsOfDepth) {
        // These maps see K through a window that the batch coordinate moves. The last block starts
        // before its window, so that it gets zeros instead of the next group's K.
        tile.batch = walk.start + k;
        k = min(0, walk.end - tile.batch - kTileK);
    }
    loads.fill(shared.stages[stage], shared.stage_filled[stage], tile, k);
}

DG_INLINE void run_loader(const GemmArguments& arguments, Shared& shared) {
    const Seat seat = Seat::mine();
    TileWalk walk{arguments};
    if constexpr (kGrouping != kUngrouped) follow_previous_kernel(false);  // it may write offsets
    bool has_tile = walk.reach(first_tile(), seat);
    if constexpr (kGrouping == kUngrouped) follow_previous_kernel(kRole == kGather);
    if constexpr (kRole == kGather && kForm != kSparse) prefetch_during_wait(walk, seat);

    ChunkGate gate{arguments.tables, shared.pending};
    Cursor cursor;
    for (int index = first_tile(); has_tile;
         has_tile = walk.reach(index += cluster_count(), seat)) {
        const int positions = walk.steps() * kSplits;
        const TileLoads loads(arguments, walk.tile, seat);
        if constexpr (kRole == kGather) gate.start(listed_tile(arguments, index, seat));
#pragma unroll 1
        for (int position = seat.split; position < positions; position += kSplits) {
            const int block = walk.block_at(position);
            if constexpr (kRole == kGather)
                gate.reach(kLeaves > 1 ? block : position,
                           [&](const Wait& wait) { await_chunk(arguments.tables, wait); });
            shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
            if constexpr (kGrouping != kUngrouped) shared.steps[cursor.stage] = positions;
            if (position + kSplits >= positions)
                shared.tiles[cursor.stage] = walk.tile_for_consumers();
            load_block(walk, loads, shared, cursor.stage, block);
            if constexpr (kLooksAhead) shared.loaded = position;
            cursor.advance();
        }
    }
    if constexpr (kRole == kGather) admit_next_kernel();
    if constexpr (kRole == kScatter) shared.all_loaded = 1;
    if constexpr (kGrouping != kUngrouped) {
        shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
        shared.steps[cursor.stage] = 0;
        shared.stage_filled[cursor.stage].arrive();
    }
}
