// The loader fills the stages, and in a gather waits for chunks as it needs them. It is one thread,
// or with scales to load, a warp.
#pragma once
#include "loads.cuh"
#include "tiles.cuh"
#include "trace.cuh"

// Walks through a tile's waits, which are sorted by position.
struct ChunkGate {
    const Tables& tables;
    u64 passed = 0;  // the first 64 flags are polled only until they have been seen up
    int next, end, due;

    DG_INLINE void start(const ListedTile& tile) {
        next = tile.first, end = next + tile.count, due = 0;
    }

    DG_INLINE void reach(int position) {
        if (position < due) return;
        for (; next < end; ++next) {
            const Wait wait = tables.waits[next];
            due = wait.position;
            if (position < due) return;
            const u64 bit = wait.flag < 64 ? 1ull << wait.flag : 0;
            if (passed & bit) continue;
            const u64 start = trace_clock();
            wait_for_flag(tables.control, wait);
            trace_wait(!kHasScales || lane() == 0, kHasScales ? kWholeWarp : 1u << lane(),
                       kAwaitingChunk, start, wait.flag, wait.sender);
            fence_async_global();
            passed |= bit;
        }
        due = 0x7fffffff;
    }
};

DG_INLINE bool leads_loader() { return !kHasScales || elect_one(); }

// The weights need not wait for a gather's chunks.
DG_INLINE void prefetch_weights(const GemmArguments& arguments, const Tile& tile, Seat seat) {
    const ListedTile listed = listed_tile(arguments, first_tile(), seat);
    const Wait* first = arguments.tables.waits + listed.first;
    const bool held_up = listed.count > 0 && first->position == 0 &&
                         peek(arguments.tables.control->word(first->flag)) == 0;
    const int ahead = held_up ? min(arguments.k_blocks, arguments.prefetched_steps * kSplits) : 0;
#pragma unroll 1
    for (int block = seat.split; block < ahead; block += kSplits)
        for_each_b_box(arguments, tile, block * kTileK, seat,
                       [](const TensorMap& map, int, Coordinates at) { tma_prefetch(map, at); });
}

DG_INLINE void load_block(const TileWalk& walk, Shared& shared, u32 stage, int block, Seat seat) {
    Tile tile = walk.tile;
    int k = block * kTileK;
    if constexpr (kGrouping == kGroupsOfDepth) {
        // These maps see K through a window that the batch coordinate moves. The last block starts
        // before its window, so that it gets zeros instead of the next group's K.
        tile.batch = walk.start + k;
        k = min(0, walk.end - tile.batch - kTileK);
    }
    fill_stage(walk.arguments, shared.stages[stage], shared.stage_filled[stage], tile, k, seat);
}

DG_INLINE void run_loader(const GemmArguments& arguments, Shared& shared) {
    const Seat seat = Seat::mine();
    TileWalk walk{arguments};
    if constexpr (kGrouping != kUngrouped) follow_previous_kernel();  // it may write the offsets
    bool has_tile = walk.reach(first_tile(), seat);
    if constexpr (kGrouping == kUngrouped) follow_previous_kernel();
    if constexpr (kRole == kGather && kForm != kSparse)
        if (leads_loader()) prefetch_weights(arguments, walk.tile, seat);

    ChunkGate gate{arguments.tables};
    Cursor cursor, previous_end;
    bool backwards = false;
    for (int index = first_tile(); has_tile;) {
        const int positions = walk.steps() * kSplits;
        const int blocks = kGrouping == kGroupsOfDepth ? positions : arguments.k_blocks;
        int first_block = -1;
        if constexpr (kRole == kGather) {
            const ListedTile listed = listed_tile(arguments, index, seat);
            gate.start(listed);
            first_block = listed.first_k_block;
        }
#pragma unroll 1
        for (int position = seat.split; position < positions; position += kSplits) {
            if constexpr (kRole == kGather) gate.reach(position);
            int block = first_block >= 0 ? first_block + position
                        : backwards      ? blocks - 1 - position
                                         : position;
            if (block >= blocks) block -= blocks;
            // A short split loads zeros from past the end.
            if (position >= blocks || walk.is_padding()) block = blocks;
            const bool last = position + kSplits >= positions;
            shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
            if (kForm == kScaled && last) {
                // There is room for one tile's scales, which a short K could overtake.
                if (walk.steps() < kStages && index != first_tile())
                    shared.stage_emptied[previous_end.stage].wait(previous_end.parity);
                previous_end = cursor;
            }
            if (kForm == kBlockScaled || (kForm == kScaled && last))
                load_scales(arguments, shared.scales_of(cursor.stage),
                            shared.stage_filled[cursor.stage], walk.tile, block);
            if (leads_loader()) {
                if (kGrouping != kUngrouped) shared.steps[cursor.stage] = positions;
                if (last) shared.tiles[cursor.stage] = walk.tile_for_consumers();
                load_block(walk, shared, cursor.stage, block, seat);
            }
            cursor.advance();
        }
        index += cluster_count();
        has_tile = walk.reach(index, seat);
        // The next wave starts at the end of K that is still in L2.
        backwards = !backwards;
    }
    if (kGrouping != kUngrouped && leads_loader()) {
        shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
        shared.steps[cursor.stage] = 0;
        shared.stage_filled[cursor.stage].arrive();
    }
}
