// The scales of FP8 operands, which may have any strides. A warp of their own loads them: a tile's
// at once, or if they come in blocks, each stage's with it. Rows beyond the last group may have
// garbage for scales, so they get zeros.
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

// A tile's neighbouring scales, if they lie so that one bulk copy can take a stage's.
struct ScaleRun {
    const u8* start;
    u32 bytes = 0;

    DG_INLINE ScaleRun(bool wanted, const u8* first, int count, i64 stride, i64 block_stride)
        : start(first) {
        if (wanted && count > 0 && stride == 4 && (u64(first) | block_stride | 4 * count) % 16 == 0)
            bytes = 4 * count;
    }

    DG_INLINE void load(float* target, i64 offset, Barrier& filled) const {
        constexpr u64 kEvictNormally = 1ull << 60;  // as in distgemm/gemms/hopper/launch.py
        if (lane() != 0) return;
        filled.expect(bytes);
        bulk_load<false>(shared_address(target), start + offset, bytes, filled, kEvictNormally, 0);
    }
};

// Each load by a warp slows the tensor cores down by a percent or two, so there are few of them.
DG_INLINE void load_block_scales(const TileWalk& walk, Shared& shared, Cursor& cursor,
                                 ClusterCoord cta) {
    const GemmArguments& arguments = walk.arguments;
    const Tile& tile = walk.tile;
    const Matrix &a = arguments.a_scale, &b = column_scales(arguments, tile, 0);
    const bool pads = walk.is_padding(), in_bulk = kRole != kGather && !pads;
    const ScaleRun rows(in_bulk && kIndexed == kUnindexed, a.at(tile.row, 0, tile.batch),
                        min(kTileM, a.rows - tile.row), a.row_stride, a.column_stride);
    // Rows past the end may keep stale scales. Columns may not, as an FP8 result's scale sees them.
    const ScaleRun columns(in_bulk && kNarrowBlocks && !kGated && tile.column + kTileN <= b.columns,
                           b.at(0, tile.column, tile.batch), kTileN, b.column_stride, b.row_stride);
    const u8* row_words[kTileM / 32];
#pragma unroll
    for (int i = 0; i < kTileM / 32; ++i)
        row_words[i] = row_scale(arguments, tile, 32 * i + lane());
    auto block_of = [&](int step) {
        return min(u32(walk.block_at(step * kSplits + cta.split)), u32(arguments.k_blocks - 1));
    };

    auto column_word = [&](int index, u32 block) {
        return column_scale(arguments, tile, index) +
               block * column_scales(arguments, tile, index).row_stride;
    };

    // `store_wide(columns)` writes a wide block's scales.
    auto fill_stage = [&](u32 block, auto store_wide) {
        Scales& scales = shared.scales[cursor.stage];
        Barrier& filled = shared.stage_filled[cursor.stage];
        shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
        if (rows.bytes) {
            rows.load(scales.rows, block * a.column_stride, filled);
        } else {
#pragma unroll
            for (int i = 0; i < kTileM / 32; ++i)
                load_word_async(&scales.rows[32 * i + lane()],
                                row_words[i] + block * a.column_stride, pads);
        }
        if constexpr (kWideBlocks) {
            store_wide(scales.columns);
        } else if (columns.bytes) {
            columns.load(scales.columns, block * b.row_stride, filled);
        } else {
#pragma unroll 2
            for (int i = lane(); i < kColumnScales; i += 32)
                load_word_async(&scales.columns[i], column_word(i, block), pads);
        }
        if (!rows.bytes || (kNarrowBlocks && !columns.bytes)) filled.expect_words();
        filled.arrive();
        cursor.advance();
    };

    // Wide blocks have few scales, so one load fetches those of a batch of steps, a batch ahead.
    constexpr int kBatch = kWideBlocks ? 32 / kColumnScales : 1;
    auto fetch = [&](int first) {
        int own = lane();
        asm volatile("" : "+r"(own));  // or what follows from it would hold registers throughout
        const u8* word = column_word(own % kColumnScales, block_of(first + own / kColumnScales));
        return kWideBlocks && !pads ? __ldcg(reinterpret_cast<const float*>(word)) : 0;
    };
    float next = fetch(0);
#pragma unroll 1
    for (int first = 0; first < walk.steps(); first += kBatch) {
        const float fetched = next;
        next = fetch(first + kBatch);
#pragma unroll 1
        for (int step = first; step < min(first + kBatch, walk.steps()); ++step)
            fill_stage(block_of(step), [&](float* scales) {
                const u32 index = lane() - (step - first) * kColumnScales;
                if (index < kColumnScales) scales[index] = fetched;
            });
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
