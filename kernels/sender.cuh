// A scatter's way out. Consumers stage a whole tile and go on; the sender warp stores it into its
// owners' memory, waits for it to land and raises their flags.
#pragma once
#include "boxes.cuh"
#include "tiles.cuh"
#include "trace.cuh"

DG_INLINE void hand_to_sender(Accumulators& accumulators, Shared& shared, int team, int team_warp,
                              bool owned, u32 parity) {
    const u64 start = trace_clock();
    shared.tile_sent[team].wait(parity ^ 1);
    trace_wait(team_warp == 0 && lane() == 0, kWholeWarp, kAwaitingSender, start, 0, 0);
    if (owned) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot)
            stage_box(shared.boxes[team * kTeamWarps + team_warp][slot], slot % kBoxesPerStrip,
                      [&](int i) { return accumulators[slot / kBoxesPerStrip][i]; });
        fence_async_shared();
    }
    __syncwarp();
    if (lane() == 0) shared.tile_staged[team].arrive();
}

DG_INLINE void send_tile(const Destination& destination, const Shared& shared,
                         const ListedTile& tile, int team, Seat seat) {
#pragma unroll 1
    for (int warp = seat.split; warp < kTeamWarps; warp += kSplits)
#pragma unroll 1
        for (int slot = 0; slot < kSlots; ++slot)
            store_box(destination, destination.matrix.rows,
                      shared.boxes[team * kTeamWarps + warp][slot],
                      tile.row + strip_row(warp, slot / kBoxesPerStrip),
                      tile.column + first_column(warp) + box_start(slot % kBoxesPerStrip), 0);
}

DG_INLINE void run_sender(const GemmArguments& arguments, Shared& shared) {
    const Tables& tables = arguments.tables;
    const Seat seat = Seat::mine();
    int turn = 0;
    for (int index = first_tile(); index < arguments.tiles; index += cluster_count(), ++turn) {
        const ListedTile tile = listed_tile(arguments, index, seat);
        const int team = turn % kTeams;
        auto destination = [&](int route) -> const Destination& {
            return tables.destinations[tables.routes[tile.first + route]];
        };
        for (int route = 0; lane() == 0 && route < tile.count; ++route)
            if (destination(route).has_map) acquire_map(destination(route).map);
        __syncwarp();
        shared.tile_staged[team].wait(turn / kTeams % 2);
        trace_start(true, index, kSending);
        if (index + cluster_count() >= arguments.tiles) shared.all_sent = 1;
        for (int route = 0; route < tile.count; ++route)
            send_tile(destination(route), shared, tile, team, seat);
        __syncwarp();
        if (lane() == 0) {
            commit_stores();
            wait_stores_read<0>();
            shared.tile_sent[team].arrive();
            wait_stores_landed();
            fence_async_global();
            fence_system();  // by the thread that issued the stores, as NVSHMEM does
        }
        __syncwarp();
        for (int route = lane(); route < tile.count; route += 32)
            count_written(tables.control, destination(route), 1);
        trace_end(true, index, kSending, tile.row, tile.column);
    }
    shared.all_sent = 1;
}
