// A consumer warpgroup's loop over K.
#pragma once
#include "products.cuh"

DG_INLINE void release_stage(Shared& shared, u32 stage, ClusterCoord cta) {
    if (lane() >= kSharers) return;
    if constexpr (kSharers > 1)
        shared.stage_emptied[stage].arrive_in_cta(cta.split * kSharers + lane());
    else
        shared.stage_emptied[stage].arrive();
}

// Other work hides behind the tensor cores: `early(i)` for each held box during the first steps,
// and `late(tile)` once everything is issued.
template <class Early, class Late>
DG_INLINE void multiply(Accumulators& accumulators, Shared& shared, Cursor& cursor, int steps,
                        int team_warp, ClusterCoord cta, Early early, Late late) {
    u32 previous_stage = 0;
    BlockScales scales;
    auto await_stage = [&] {
        shared.stage_filled[cursor.stage].wait(cursor.parity);
        if constexpr (kIndexed != kUnindexed) fence_async_shared();  // wgmma reads as TMA does
        scales.read(shared, cursor.stage, team_warp);
    };
    auto run_step = [&](int step, bool accumulate) {
        const u32 stage = cursor.stage;
        const StageUnits units(shared, stage);
        if (kForm == kDense || !accumulate) await_stage();
        cursor.advance();
        // The other forms pause after each batch, so they see to the barriers while it runs.
        auto meanwhile = [&](bool first, bool last) {
            if (first && accumulate) release_stage(shared, previous_stage, cta);
            if (last && step + 1 < steps) await_stage();
        };
        if constexpr (kForm == kDense) {
            multiply_dense(accumulators, units, team_warp, accumulate);
            wait_for_wgmma<1>();
            meanwhile(true, false);
        } else if constexpr (kForm == kSparse) {
            multiply_sparse(accumulators, shared.stages[stage].b, units, team_warp, accumulate,
                            meanwhile);
        } else {
            multiply_fp8(accumulators[0], units, scales, team_warp, accumulate, meanwhile);
        }
        previous_stage = stage;
    };
    run_step(0, false);
    // A link takes boxes slowly, so a scatter spreads them over two thirds of the tile.
    const int spacing = kRole == kScatter && kHeldBoxes > 0 ? 2 * steps / (3 * kHeldBoxes) + 1 : 1;
#pragma unroll
    for (int box = 0; box < kHeldBoxes; ++box) {
        early(box);
        if constexpr (kRole == kScatter) {
#pragma unroll 1
            for (int step = box * spacing + 1; step < min(steps, (box + 1) * spacing + 1); ++step)
                run_step(step, true);
        } else if (box + 1 < steps) {
            run_step(box + 1, true);
        }
    }
#pragma unroll 1
    for (int step = kHeldBoxes * spacing + 1; step < steps; ++step) run_step(step, true);
    const Tile tile = shared.tiles[previous_stage];
    late(Tile{uniform(tile.row), uniform(tile.column), uniform(tile.panel), uniform(tile.batch)});
    wait_for_wgmma<0>();
#pragma unroll
    for (auto& strip : accumulators) pin(strip);
    release_stage(shared, previous_stage, cta);
}
