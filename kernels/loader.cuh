// The loader: one thread that fills the stages, and in a gather waits for chunks as it needs them.
#pragma once
#include "loads.cuh"
#include "tiles.cuh"
#include "trace.cuh"

DG_INLINE void await_chunk(const Tables& tables, const Wait& wait) {
    const u64 start = trace_clock();
    wait_for_flag(tables.control, wait);
    trace_wait(true, 1u << lane(), kAwaitingChunk, start, wait.flag, wait.sender);
    fence_async_global();
}

// Into L2.
DG_INLINE void prefetch_b(const TileWalk& walk, ClusterCoord cta) {
    const TileLoads loads(walk.arguments, walk.tile, cta);
    const int positions = min(walk.arguments.k_blocks, walk.arguments.prefetched_steps * kSplits);
#pragma unroll 1
    for (int position = cta.split; position < positions; position += kSplits)
        loads.for_each_b_box(walk.tile, walk.block_at(position) * kTileK,
                             [](const TensorMap& map, int, Coordinates at, bool wanted) {
                                 if (wanted) tma_prefetch(map, at);
                             });
}

// The kernel before may still be writing b, but L2 is where those writes go too.
DG_INLINE void prefetch_during_launch(const GemmArguments& arguments) {
    const ClusterCoord cta = ClusterCoord::mine();
    TileWalk walk{arguments};
    if (arguments.prefetched_steps > 0 && walk.reach(first_tile(), cta)) prefetch_b(walk, cta);
}

// The weights need not wait for a gather's chunks.
DG_INLINE void prefetch_during_wait(const TileWalk& walk, ClusterCoord cta) {
    const GemmArguments& arguments = walk.arguments;
    const ListedTile listed = listed_tile(arguments, first_tile(), cta);
    const Wait* first = arguments.tables.waits + listed.first;
    if (listed.count > 0 && first->position == 0 &&
        peek(arguments.tables.control->word(first->flag)) == 0)
        prefetch_b(walk, cta);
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
    const ClusterCoord cta = ClusterCoord::mine();
    TileWalk walk{arguments};
    if constexpr (kGrouping != kUngrouped) follow_previous_kernel(false);  // it may write offsets
    bool has_tile = walk.reach(first_tile(), cta);
    if constexpr (kGrouping == kUngrouped) follow_previous_kernel(kRole == kGather);
    if constexpr (kRole == kGather && kForm != kSparse) prefetch_during_wait(walk, cta);

    ChunkGate gate{arguments.tables, shared.pending};
    Cursor cursor;
    for (int index = first_tile(); has_tile; has_tile = walk.reach(index += cluster_count(), cta)) {
        const int positions = walk.steps() * kSplits;
        const TileLoads loads(arguments, walk.tile, cta);
        if constexpr (kRole == kGather) gate.start(listed_tile(arguments, index, cta));
#pragma unroll 1
        for (int position = cta.split; position < positions; position += kSplits) {
            const int block = walk.block_at(position);
            if constexpr (kRole == kGather)
                gate.reach(kLeaves > 1 ? block : position,
                           [&](const Wait& wait) { await_chunk(arguments.tables, wait); });
            shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
            if constexpr (kGrouping != kUngrouped) shared.steps[cursor.stage] = positions;
            if (position + kSplits >= positions)
                shared.tiles[cursor.stage] = walk.tile_for_consumers();
            load_block(walk, loads, shared, cursor.stage, block);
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
