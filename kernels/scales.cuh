// The scales of FP8 operands. A warp of their own loads them word by word, so that they may have
// any strides.
#pragma once
#include "flags.cuh"
#include "tiles.cuh"

// Where this lane's scales of a tile lie, at the start of K.
struct ScaleSources {
    static constexpr int kColumnScales = kTileN / kColumnsPerScale;
    const u8 *rows[kTileM / 32], *columns[(kColumnScales + 31) / 32];
    i64 column_step;

    DG_INLINE ScaleSources(const GemmArguments& arguments, const Tile& tile) {
        const Matrix& of_a = arguments.a_scale;
#pragma unroll
        for (int i = 0; i < kTileM / 32; ++i)
            rows[i] = of_a.at(min(tile.row + 32 * i + lane(), of_a.rows - 1), 0, tile.batch);
#pragma unroll
        for (int i = 0; 32 * i < kColumnScales; ++i) {
            const int offset = min(32 * i + lane(), kColumnScales - 1) * kColumnsPerScale;
            const Matrix& of_b = arguments.b_sides[kGated ? offset / kOutputColumns : tile.panel];
            const int column = tile.column + offset % kOutputColumns;
            const int index = kForm == kBlockScaled ? column / kScaleBlock : column;
            columns[i] = of_b.at(0, min(index, of_b.columns - 1), tile.batch);
            column_step = of_b.row_stride;
        }
    }

    DG_INLINE void load(Scales& scales, i64 row_step, u32 block) const {
#pragma unroll
        for (int i = 0; i < kTileM / 32; ++i)
            load_word_async(&scales.rows[32 * i + lane()], rows[i] + block * row_step);
#pragma unroll
        for (int i = 0; 32 * i < kColumnScales; ++i)
            if (32 * i + lane() < kColumnScales)
                load_word_async(&scales.columns[32 * i + lane()], columns[i] + block * column_step);
    }
};

DG_INLINE void run_scale_loader(const GemmArguments& arguments, Shared& shared) {
    const Seat seat = Seat::mine();
    Ring<kScaleSlots> slot;
    TileWalk walk{arguments};
    for (int index = first_tile(); walk.reach(index, seat); index += cluster_count()) {
        if constexpr (kRole == kGather) {  // the scales come with the first K
            const ListedTile listed = listed_tile(arguments, index, seat);
            for (int i = lane(); i < listed.count; i += 32)
                if (const Wait wait = arguments.tables.waits[listed.first + i]; wait.position == 0)
                    wait_for_flag(arguments.tables.control, wait);
            __syncwarp();
        }
        auto hand_over = [&](auto load) {
            shared.scales_emptied[slot.stage].wait(slot.parity ^ 1);
            load(shared.scales[slot.stage]);
            shared.scales_filled[slot.stage].arrive_after_words();
            slot.advance();
        };
        if constexpr (kForm == kScaled) {
            hand_over(
                [&](Scales& scales) { ScaleSources(arguments, walk.tile).load(scales, 0, 0); });
            continue;
        }
        const ScaleSources sources(arguments, walk.tile);
#pragma unroll 1
        for (int step = 0; step < walk.steps(); ++step) {
            const int block =
                min(walk.block_at(step * kSplits + seat.split), arguments.k_blocks - 1);
            hand_over([&](Scales& scales) {
                sources.load(scales, arguments.a_scale.column_stride, block);
            });
        }
    }
}

// A consumer warp's end of that.
struct ScaleReader {
    Shared& shared;
    Ring<kScaleSlots> slot;

    template <class Use>
    DG_INLINE void read_next(Use use) {
        shared.scales_filled[slot.stage].wait(slot.parity);
        use(shared.scales[slot.stage]);
        __syncwarp();
        if (lane() == 0) shared.scales_emptied[slot.stage].arrive();
        slot.advance();
    }
};
