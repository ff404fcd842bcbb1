// What a consumer warpgroup does with one stage, for each form of the operands.
#pragma once
#include "scales.cuh"
#include "wgmma.cuh"

// Where a stage's operands lie, as descriptors count.
struct StageUnits {
    u32 a, b;

    DG_INLINE StageUnits(const Shared& shared, u32 stage)
        : a((shared_address(shared.stages) & 0x3ffff) / 16 + stage * u32(sizeof(Stage) / 16)),
          b(a + LayoutA::kBytes / 16) {}
};

// It is still under way on return.
DG_INLINE void multiply_dense(Accumulators& accumulators, StageUnits stage, int team_warp,
                              bool accumulate) {
    begin_wgmma();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
            wgmma([&](int i) -> float& { return accumulators[strip][i]; },
                  describe<LayoutA>(stage.a, first_row(team_warp, strip), quarter),
                  describe<LayoutB>(stage.b, 0, quarter), accumulate || quarter > 0);
    commit_wgmma();
}

// The tensor cores keep only about 14 bits of an FP8 sum, so each stage's is added in fp32, while
// they work for the other warpgroup. `meanwhile(first, last)` runs while a piece is multiplied.
template <class Meanwhile>
DG_INLINE void multiply_fp8(float (&totals)[kStripColumns / 2], StageUnits stage,
                            BlockScales scales, int team_warp, bool accumulate,
                            Meanwhile meanwhile) {
    constexpr int kSpan = kTileN / BlockScales::kSpans;
#pragma unroll
    for (int left = 0; left < kTileN; left += kPieceColumns) {
        float partial[kPieceColumns / 2];
        begin_wgmma();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter)
            wgmma([&](int i) -> float& { return partial[i]; },
                  describe<LayoutA>(stage.a, first_row(team_warp, 0), quarter),
                  describe<LayoutB>(stage.b, left, quarter), quarter > 0);
        commit_wgmma();
        float factors[BlockScales::kSpans][2];
#pragma unroll
        for (int span = left / kSpan; span * kSpan < left + kPieceColumns; ++span) {
            factors[span][0] = scales.upper * scales.columns[span];
            factors[span][1] = scales.lower * scales.columns[span];
            if constexpr (kForm == kBlockScaled) pin(factors[span]);
        }
        meanwhile(left == 0, left + kPieceColumns == kTileN);
        wait_for_wgmma<0>();
        pin(partial);
#pragma unroll
        for (int i = 0; i < kPieceColumns / 2; ++i) {
            float& total = totals[left / 2 + i];
            float factor = factors[(left + i / 4 * 8) / kSpan][i / 2 % 2];
            if constexpr (kNarrowBlocks) {
                const float2 pair = scales.pairs[left / 2 + i / 4 * 4];
                factor *= i % 2 ? pair.y : pair.x;
            }
            // Adding zero keeps ptxas from giving a total and its partial sum one register.
            total = fmaf(partial[i], factor, accumulate ? total : 0);
        }
    }
}

// Each instruction multiplies 64 columns of b with all the tile's rows. It reads the positions from
// registers as it goes, so the next stage's cannot be loaded before it is done.
template <class Meanwhile>
DG_INLINE void multiply_sparse(Accumulators& accumulators, const u8* blocks, StageUnits stage,
                               int team_warp, bool accumulate, Meanwhile meanwhile) {
    using Values = OperandLayout<64, true, 64>;
    constexpr int kBlocks = kTransposed ? kStripColumns / 64 : 1;
    auto offset = [&](int block) {
        return tile_offset(team_warp, 64 * block) / 64 * kSparseBlockBytes;
    };
    u32 positions[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
        positions[block] = reinterpret_cast<const u32*>(blocks + offset(block) +
                                                        kSparseValueBytes)[threadIdx.x % 128];
        asm volatile("" : "+r"(positions[block])::"memory");
    }
    begin_wgmma();
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
            auto d = [&](int i) -> float& { return accumulators[i / 32][32 * block + i % 32]; };
            const u64 values = describe<Values>(stage.b + offset(block) / 16, 0, half);
            const u64 rows = describe<LayoutA>(stage.a, 0, 2 * half);
            if (half == 0)
                wgmma<0>(d, values, rows, accumulate, positions[block]);
            else
                wgmma<1>(d, values, rows, true, positions[block]);
        }
    commit_wgmma();
    meanwhile(true, true);
    wait_for_wgmma<0>();
}
