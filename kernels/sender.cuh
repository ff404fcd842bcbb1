// A scatter's way out. Consumers stage boxes and go on; the sender warp stores them into their
// owners' memory, waits for the tile to land and raises their flags.
#pragma once
#include "boxes.cuh"
#include "tiles.cuh"
#include "trace.cuh"

// One of a tile's destinations, for the boxes of one warp. Each lane looks after one of these.
struct Route {
    const Destination* destination = nullptr;
    int top = 0, left = 0;  // of the warp's first box, within the destination
    int rows = 0, columns = 0;
    bool has_map = false;

    static DG_INLINE int warp_of(int index) {
        return ClusterCoord::mine().split + index % kOwnedWarps * kSplits;
    }

    DG_INLINE void find(const Tables& tables, const ListedTile& tile, int index) {
        rows = 0;
        if (index >= tile.count * kOwnedWarps) return;
        destination = tables.destinations + tables.routes[tile.first + index / kOwnedWarps];
        top = tile.row + strip_row(warp_of(index), 0) - destination->row;
        left = tile.column + first_column(warp_of(index)) - destination->column;
        rows = destination->matrix.rows, columns = destination->matrix.columns;
        has_map = destination->has_map;
    }

    // The whole warp calls this. Lane 0 holds the bulk group.
    template <class Slot>
    DG_INLINE void send(int box, int first_index, Slot slot_of_warp) const {
        const int y = top + box / kBoxesPerStrip * 64, x = left + box_start(box % kBoxesPerStrip);
        const bool overlaps = rows > 0 && y > -16 && x > -kBoxColumns && y < rows && x < columns;
        const u32 by_tma = __ballot_sync(kWholeWarp, has_map && (x | y) >= 0);
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kWholeWarp, overlaps); lanes; lanes &= lanes - 1) {
            const int owner = __ffs(lanes) - 1;
            const auto& target = *reinterpret_cast<const Destination*>(
                __shfl_sync(kWholeWarp, u64(destination), owner));
            const int row = __shfl_sync(kWholeWarp, y, owner);
            const int column = __shfl_sync(kWholeWarp, x, owner);
            const u8* staged = slot_of_warp(warp_of(first_index + owner));
            if (!(by_tma >> owner & 1))
                copy_box(target.matrix, target.matrix.rows, staged, row, column, 0);
            else if (lane() == 0)
                tma_store(target.map, {column, row, 0}, shared_address(staged));
        }
    }
};

DG_INLINE void run_sender(const GemmArguments& arguments, Shared& shared) {
    const Tables& tables = arguments.tables;
    SlotCursor cursor;
    for (int index = first_tile(); index < arguments.tiles; index += cluster_count()) {
        const ListedTile tile = listed_tile(arguments, index, ClusterCoord::mine());
        auto destination = [&](int route) -> const Destination& {
            return tables.destinations[tables.routes[tile.first + route]];
        };
        const int routes = tile.count * kOwnedWarps;
        Route route;
        route.find(tables, tile, lane());
#pragma unroll 1
        for (int i = 0; lane() == 0 && i < tile.count; ++i)
            if (destination(i).has_map) acquire_map(destination(i).map);
        __syncwarp();
#pragma unroll 1
        for (int box = 0; box < kStrips * kBoxesPerStrip; ++box, cursor.advance()) {
            if (cursor.starts_batch()) shared.boxes_staged[cursor.batch()].wait(cursor.parity);
            if (box == 0) trace_start(true, index, kSending);
#pragma unroll 1
            for (int first = 0; first < routes; first += 32) {
                if (routes > 32) route.find(tables, tile, first + lane());
                route.send(box, first, [&](int warp) { return shared.boxes[warp][cursor.slot]; });
            }
            __syncwarp();
            if (cursor.ends_batch() && lane() == 0) {
                commit_stores();
                wait_stores_read<0>();
                shared.boxes_sent[cursor.batch()].arrive();
            }
        }
        if (lane() == 0) {
            wait_stores_landed();
            fence_async_global();
            fence_system();  // by the thread that issued the stores, as NVSHMEM does
        }
        __syncwarp();
#pragma unroll 1
        for (int i = lane(); i < tile.count; i += 32)
            count_written(tables.control, destination(i), 1);
        trace_end(true, index, kSending, tile.row, tile.column);
    }
}
