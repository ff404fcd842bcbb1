// The persistent, warp-specialised Hopper GEMM.
//
// Warpgroup 0 produces. Warp 0 loads, and with FP8 warp 3 loads the scales. In a gather the others
// may push the shard; in a scatter warp 1 sends, and the others add what has arrived. Warps 1
// and 2 load an indexed operand. The other warpgroups consume: they multiply, and write or stage
// the tiles.
#include "epilogue.cuh"
#include "indexed.cuh"
#include "leaves.cuh"
#include "loader.cuh"
#include "mainloop.cuh"
#include "pusher.cuh"
#include "scales.cuh"
#include "sender.cuh"
#include "split_k.cuh"
#include "sums.cuh"
#include "trace.cuh"

DG_INLINE void run_consumer(const GemmArguments& arguments, Shared& shared, int warp) {
    const int team = kTeams > 1 ? warp / kTeamWarps : 0, team_warp = warp % kTeamWarps;
    int steps = k_steps(arguments);
    const ClusterCoord cta = ClusterCoord::mine();
    ResultWriter writer{arguments, shared, shared.boxes[warp], team_warp,
                        has_bad_offsets(arguments)};
    Accumulators accumulators;
    Cursor cursor;
    cursor.skip(team * steps);
    u32 parity = 0;
    for (int index = first_tile() + team * cluster_count();;
         index += kTeams * cluster_count(), parity ^= 1) {
        if constexpr (kGrouping != kUngrouped) {
            shared.stage_filled[cursor.stage].wait(cursor.parity);
            steps = uniform(shared.steps[cursor.stage]);
        }
        if (kGrouping == kUngrouped ? index >= arguments.tiles : steps == 0) break;
        if constexpr (kTeams > 1) shared.turn_granted[team].wait(parity ^ (team == 0));
        Tile tile;
        Bias bias;
        RowWeights weights;
        auto early = [&](int box) { writer.write_held_box(box); };
        auto late = [&](Tile current) {
            if (kTeams > 1 && lane() == 0) shared.turn_granted[(team + 1) % kTeams].arrive();
            tile = current;
            if constexpr (kHasBias) bias.fetch(arguments.epilogue, tile, team_warp);
            if constexpr (kWeighsRows) weights.fetch(arguments, tile, team_warp);
        };
        trace_start(team_warp == 0, index, kMultiplying);
        add_leaves(accumulators[0], shared.boxes[warp][0], [&](int leaf) {
            auto if_last = [&](Tile current) {
                if (leaf == kOwnLeaves - 1) late(current);
            };
            multiply(accumulators, shared, cursor, steps / kOwnLeaves, team_warp, cta, early,
                     if_last);
        });
        trace_end(team_warp == 0, index, kMultiplying, tile.row, tile.column);
        trace_start(team_warp == 0, index, kWriting);
        if constexpr (kForm == kScaled)
            apply_tile_scales(accumulators[0], shared, team_warp, parity);
        if constexpr (kTeams > 1) cursor.skip(steps);
        if constexpr (kSplits > 1) total_splits(accumulators, shared, team_warp, cta, parity);
        if constexpr (kLeaves == 8) round_leaf(accumulators[0]);  // as a two-shot total is
        if (cta.owns(team_warp)) writer.write(accumulators, bias, weights, tile);
        trace_end(team_warp == 0, index, kWriting, tile.row, tile.column);
    }
    writer.finish();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kClusterSize, 1, 1)
    distgemm_gemm(const __grid_constant__ GemmArguments arguments) {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0 && elect_one()) {
        prefetch_maps(arguments.a);
        if constexpr (kForm != kSparse) prefetch_maps(arguments.b[0]);
    }
    if (warp == 1 && elect_one()) shared.init();
    __syncthreads();
    if constexpr (kClusterSize > 1) cluster_sync();
    if (kRole != kGather && kForm != kSparse && kGrouping == kUngrouped && warp == 2 && elect_one())
        prefetch_during_launch(arguments);
    __syncwarp();
    if (warp != 0) follow_previous_kernel(kRole == kGather);  // the loader has work to do first

    if (warp < 4) {
        if constexpr (kConsumers > 1) shrink_registers<kProducerRegisters>();
        if (warp == 0) {
            if (elect_one()) run_loader(arguments, shared);
        } else if (kHasScales && warp == 3) {
            if constexpr (kHasScales) run_scale_loader(arguments, shared);
        } else if constexpr (kIndexed != kUnindexed) {
            if (warp < 3) run_row_loader(arguments, shared, warp - 1);
        } else if constexpr (kRole == kGather) {
            run_pusher(arguments.tables);
        } else if constexpr (kRole == kScatter) {
            if (warp == 1)
                run_sender(arguments, shared);
            else
                work_on_sums<kOutput>(arguments.tables, arguments.epilogue, arguments.d[0].matrix,
                                      SpareWarp{shared.all_loaded});
        }
    } else {
        if constexpr (kConsumers > 1) grow_registers<kConsumerRegisters>();
        run_consumer(arguments, shared, warp - 4);
    }
    // Other CTAs may still be signalling this one's barriers.
    __syncwarp();
    if constexpr (kClusterSize > 1) cluster_sync();
}
