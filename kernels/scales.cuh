// The scales of FP8 operands. A warp of their own loads them word by word, so that they may have
// any strides: a tile's at once, or if they come in blocks, each stage's with it. Rows beyond the
// last group may have garbage for scales, so they get zeros.
#pragma once
#include "flags.cuh"
#include "tiles.cuh"

constexpr int kColumnScales = kTileN / kColumnsPerScale;

// Whether b's blocks are 128 columns wide, or each column has its own, as in a weight's gradient.
constexpr bool kWideBlocks = kForm == kBlockScaled && kColumnsPerScale > 1;
constexpr bool kNarrowBlocks = kForm == kBlockScaled && !kWideBlocks;

// Where a tile's `index`-th scales lie, at the start of K.
DG_INLINE const u8* row_scale(const GemmArguments& arguments, const Tile& tile, int index) {
    const Matrix& scales = arguments.a_scale;
    if constexpr (kIndexed == kIndexedA)
        return scales.at(arguments.indices[min(tile.row + index, arguments.grouped_extent - 1)], 0);
    else
        return scales.at(min(tile.row + index, scales.rows - 1), 0, tile.batch);
}

DG_INLINE const Matrix& column_scales(const GemmArguments& arguments, const Tile& tile, int index) {
    return arguments.b_sides[kGated ? index >= kColumnScales / 2 : tile.panel];
}

DG_INLINE const u8* column_scale(const GemmArguments& arguments, const Tile& tile, int index) {
    const Matrix& scales = column_scales(arguments, tile, index);
    const int column = tile.column + index * kColumnsPerScale % kOutputColumns;
    return scales.at(0, min(column / (kWideBlocks ? kScaleBlock : 1), scales.columns - 1),
                     tile.batch);
}

DG_INLINE void load_tile_scales(const TileWalk& walk, Shared& shared, u32 parity) {
    shared.scales_emptied.wait(parity ^ 1);
#pragma unroll 1
    for (int i = lane(); i < kTileM; i += 32)
        load_word_async(&shared.scales[0].rows[i], row_scale(walk.arguments, walk.tile, i),
                        walk.is_padding());
#pragma unroll 1
    for (int i = lane(); i < kColumnScales; i += 32)
        load_word_async(&shared.scales[0].columns[i], column_scale(walk.arguments, walk.tile, i),
                        walk.is_padding());
    shared.scales_filled.arrive_after_words();
}

DG_INLINE void load_block_scales(const TileWalk& walk, Shared& shared, Cursor& cursor,
                                 ClusterCoord cta) {
    const GemmArguments& arguments = walk.arguments;
    const u8* rows[kTileM / 32];
#pragma unroll
    for (int i = 0; i < kTileM / 32; ++i)
        rows[i] = row_scale(arguments, walk.tile, 32 * i + lane());
    const u8* column = column_scale(arguments, walk.tile, lane());
    const i64 column_step = column_scales(arguments, walk.tile, lane()).row_stride;
#pragma unroll 1
    for (int step = 0; step < walk.steps(); ++step, cursor.advance()) {
        const u32 block =
            min(u32(walk.block_at(step * kSplits + cta.split)), u32(arguments.k_blocks - 1));
        Scales& scales = shared.scales[cursor.stage];
        shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
#pragma unroll
        for (int i = 0; i < kTileM / 32; ++i)
            load_word_async(&scales.rows[32 * i + lane()],
                            rows[i] + block * arguments.a_scale.column_stride, walk.is_padding());
        if constexpr (kNarrowBlocks) {
#pragma unroll 2
            for (int i = lane(); i < kColumnScales; i += 32)
                load_word_async(&scales.columns[i],
                                column_scale(arguments, walk.tile, i) +
                                    block * column_scales(arguments, walk.tile, i).row_stride,
                                walk.is_padding());
        } else if (lane() < kColumnScales) {
            load_word_async(&scales.columns[lane()], column + block * column_step,
                            walk.is_padding());
        }
        shared.stage_filled[cursor.stage].arrive_after_words();
    }
}

DG_INLINE void run_scale_loader(const GemmArguments& arguments, Shared& shared) {
    const ClusterCoord cta = ClusterCoord::mine();
    TileWalk walk{arguments};
    Cursor cursor;
    u32 parity = 0;
    for (int index = first_tile(); walk.reach(index, cta); index += cluster_count(), parity ^= 1) {
        if constexpr (kRole == kGather) {  // the scales come with the first K
            const ListedTile listed = listed_tile(arguments, index, cta);
#pragma unroll 1
            for (int i = lane(); i < listed.count; i += 32)
                if (const Wait wait = arguments.tables.waits[listed.first + i]; wait.position == 0)
                    wait_for_flag(arguments.tables.control, wait);
            __syncwarp();
        }
        if constexpr (kForm == kScaled)
            load_tile_scales(walk, shared, parity);
        else
            load_block_scales(walk, shared, cursor, cta);
    }
    if constexpr (kForm == kBlockScaled &&
                  kGrouping != kUngrouped) {  // the stage that ends the groups
        shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
        shared.stage_filled[cursor.stage].arrive();
    }
}

// A consumer thread's scales for one stage. They stay 1 unless they come in blocks.
struct BlockScales {
    static constexpr int kSpans = kWideBlocks ? kColumnScales : 1;
    float upper = 1, lower = 1, columns[kSpans] = {1};
    const float2* pairs;  // narrow blocks' scales are too many for registers, and stay in the stage

    DG_INLINE void read(const Shared& shared, u32 stage, int team_warp) {
        if constexpr (kForm != kBlockScaled) return;
        const Scales& scales = shared.scales[stage];
        const int row = strip_row(team_warp, 0) + lane() / 4;
        upper = scales.rows[row], lower = scales.rows[row + 8];
        pairs = reinterpret_cast<const float2*>(scales.columns) + lane() % 4;
#pragma unroll
        for (int span = 0; kWideBlocks && span < kSpans; ++span)
            columns[span] = scales.columns[span];
    }
};

// A consumer warp applies a tile's scales once its sum is complete.
DG_INLINE void apply_tile_scales(float (&totals)[kStripColumns / 2], Shared& shared, int team_warp,
                                 u32 parity) {
    const Scales& scales = shared.scales[0];
    shared.scales_filled.wait(parity);
    const float* rows = scales.rows + strip_row(team_warp, 0) + lane() / 4;
    const float upper = rows[0], lower = rows[8];
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
        const float2 pair = reinterpret_cast<const float2*>(scales.columns)[4 * group + lane() % 4];
        float* values = totals + 4 * group;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            values[i] = values[i] * (i / 2 ? lower : upper) * (i % 2 ? pair.y : pair.x);
    }
    __syncwarp();
    if (lane() == 0) shared.scales_emptied.arrive();
}
