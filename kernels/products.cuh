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

// The other forms wait for each batch of instructions. Warpgroups issue theirs in turn, so that
// they do not all pause at once.
constexpr bool kTakesTurns = kForm != kDense && kConsumers > 1 && (DG_X & 1);
constexpr int kFirstTurnBarrier = 8;

DG_INLINE void pass_turn(int warpgroup) {
    const int next = warpgroup == kConsumers - 1 ? 0 : warpgroup + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(kFirstTurnBarrier + next) : "memory");
}

DG_INLINE void start_turns(int warpgroup) {
    if (warpgroup == kConsumers - 1) pass_turn(warpgroup);
}

template <class Issue>
DG_INLINE void issue_batch(int team_warp, Issue issue) {
    if constexpr (kTakesTurns)
        asm volatile("bar.sync %0, 256;" ::"r"(kFirstTurnBarrier + team_warp / 4) : "memory");
    begin_wgmma();
    issue(0);
    if constexpr (kTakesTurns && (DG_X & 4)) pass_turn(team_warp / 4);
    issue(1);
    commit_wgmma();
    if constexpr (kTakesTurns && !(DG_X & 4)) pass_turn(team_warp / 4);
}

// The tensor cores keep only about 14 bits of an FP8 sum, so each stage's is added in fp32.
// `meanwhile(first, last)` runs while a batch does.
template <class Meanwhile>
DG_INLINE void multiply_fp8(float (&totals)[kStripColumns / 2], StageUnits stage,
                            ScaleReader& reader, int team_warp, bool accumulate,
                            Meanwhile meanwhile) {
    constexpr int kSpan = kForm == kBlockScaled ? kColumnsPerScale : kTileN;
    float rows[2] = {1, 1}, columns[kTileN / kSpan] = {1};
#pragma unroll
    for (int left = 0; left < kTileN; left += kPieceColumns) {
        float partial[kPieceColumns / 2];
        issue_batch(team_warp, [&](int half) {
#pragma unroll
            for (int quarter = 2 * half; quarter < 2 * half + 2; ++quarter)
                wgmma([&](int i) -> float& { return partial[i]; },
                      describe<LayoutA>(stage.a, first_row(team_warp, 0), quarter),
                      describe<LayoutB>(stage.b, left, quarter), quarter > 0);
        });
        meanwhile(left == 0, left + kPieceColumns == kTileN);
        if (kForm == kBlockScaled && left == 0)
            reader.read_next([&](const Scales& scales) {
                const int row = strip_row(team_warp, 0) + lane() / 4;
                rows[0] = scales.rows[row], rows[1] = scales.rows[row + 8];
#pragma unroll
                for (int span = 0; span < kTileN / kSpan; ++span)
                    columns[span] = scales.columns[span];
            });
        wait_for_wgmma<0>();
        pin(partial);
#pragma unroll
        for (int i = 0; i < kPieceColumns / 2; ++i) {
            float& total = totals[left / 2 + i];
            const float factor = rows[i / 2 % 2] * columns[(left + i / 4 * 8) / kSpan];
            total = fmaf(partial[i], factor, accumulate ? total : 0);
        }
    }
}

// For scales that do not change along K, once the sum is complete.
DG_INLINE void apply_scales(float (&totals)[kStripColumns / 2], const Scales& scales,
                            int team_warp) {
    const float* rows = scales.rows + strip_row(team_warp, 0) + lane() / 4;
    const float upper = rows[0], lower = rows[8];
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
        const float2 pair = reinterpret_cast<const float2*>(scales.columns)[4 * group + lane() % 4];
        float* values = totals + 4 * group;
        values[0] *= upper * pair.x, values[1] *= upper * pair.y;
        values[2] *= lower * pair.x, values[3] *= lower * pair.y;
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
    issue_batch(team_warp, [&](int half) {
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
    });
    meanwhile(true, true);
    wait_for_wgmma<0>();
}
