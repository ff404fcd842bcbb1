// What a consumer warpgroup does with one stage, for each form of the operands.
#pragma once
#include "flags.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// It is still under way on return.
DG_INLINE void multiply_dense(Accumulators& accumulators, const Stage& stage, int team_warp,
                              bool accumulate) {
    begin_wgmma();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
            wgmma([&](int i) -> float& { return accumulators[strip][i]; },
                  describe<LayoutA>(shared_address(stage.a), first_row(team_warp, strip), quarter),
                  describe<LayoutB>(shared_address(stage.b), 0, quarter),
                  accumulate || quarter > 0);
    commit_wgmma();
}

// The tensor cores keep only about 14 bits of an FP8 sum, so each stage's is added in fp32.
// Meanwhile they work for the other warpgroup.
DG_INLINE void multiply_fp8(Accumulators& accumulators, const Stage& stage, const Scales& scales,
                            int team_warp, bool accumulate) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int left = 0; left < kTileN; left += kPieceColumns) {
            float partial[kPieceColumns / 2];
            begin_wgmma();
#pragma unroll
            for (int quarter = 0; quarter < 4; ++quarter)
                wgmma([&](int i) -> float& { return partial[i]; },
                      describe<LayoutA>(shared_address(stage.a), first_row(team_warp, strip),
                                        quarter),
                      describe<LayoutB>(shared_address(stage.b), left, quarter), quarter > 0);
            commit_wgmma();

            constexpr int kSpan = kForm == kBlockScaled ? kColumnsPerScale : kTileN;
            float factors[kTileN / kSpan][2];
#pragma unroll
            for (int span = left / kSpan; span * kSpan < left + kPieceColumns; ++span)
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const int row = strip_row(team_warp, strip) + lane() / 4 + 8 * half;
                    factors[span][half] =
                        kForm == kBlockScaled ? scales.rows[row] * scales.columns[span] : 1;
                }
            wait_for_wgmma<0>();
            pin(partial);
#pragma unroll
            for (int i = 0; i < kPieceColumns / 2; ++i) {
                float& total = accumulators[strip][left / 2 + i];
                const float factor = factors[(left + i / 4 * 8) / kSpan][i / 2 % 2];
                total = accumulate ? fmaf(partial[i], factor, total) : partial[i] * factor;
            }
        }
    }
}

// For scales that do not change along K, once the sum is complete.
DG_INLINE void apply_scales(Accumulators& accumulators, const Scales& scales, int team_warp) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
        const float* rows = scales.rows + strip_row(team_warp, strip) + lane() / 4;
        const float upper = rows[0], lower = rows[8];
#pragma unroll
        for (int group = 0; group < kTileN / 8; ++group) {
            const float2 pair =
                reinterpret_cast<const float2*>(scales.columns)[4 * group + lane() % 4];
            float* values = accumulators[strip] + 4 * group;
            values[0] *= upper * pair.x, values[1] *= upper * pair.y;
            values[2] *= lower * pair.x, values[3] *= lower * pair.y;
        }
    }
}

// Each instruction multiplies 64 columns of b with all the tile's rows. The positions lie in
// registers until it is done, so it does not overlap the next stage's.
DG_INLINE void multiply_sparse(Accumulators& accumulators, const Stage& stage, int team_warp,
                               bool accumulate) {
    using Values = OperandLayout<64, true, 64>;
    constexpr int kBlocks = kTransposed ? kStripColumns / 64 : 1;
    auto block_at = [&](int block) {
        const int offset = tile_offset(team_warp, 64 * block);
        return stage.b + offset / 64 * kSparseBlockBytes;
    };
    u32 positions[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
        positions[block] =
            reinterpret_cast<const u32*>(block_at(block) + kSparseValueBytes)[threadIdx.x % 128];
        asm volatile("" : "+r"(positions[block])::"memory");
    }
    begin_wgmma();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
        auto d = [&](int i) -> float& { return accumulators[i / 32][32 * block + i % 32]; };
        const u32 values = shared_address(block_at(block)), rows = shared_address(stage.a);
        wgmma<0>(d, describe<Values>(values, 0, 0), describe<LayoutA>(rows, 0, 0), accumulate,
                 positions[block]);
        wgmma<1>(d, describe<Values>(values, 0, 1), describe<LayoutA>(rows, 0, 2), true,
                 positions[block]);
    }
    commit_wgmma();
    wait_for_wgmma<0>();
}
