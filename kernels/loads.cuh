// What goes into one stage.
#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

// Calls `fetch(offset, coordinates)` for the boxes in this CTA's `share` of an operand's tile:
// `extent` rows or columns that `sharers` CTAs need.
template <class Layout, int extent, int sharers, class Fetch>
DG_INLINE void for_each_box(int first, int k, int batch, int share, Fetch fetch) {
    if constexpr (Layout::kKMajor) {
        const int skipped = share * (extent / sharers);
        fetch(skipped * Layout::kRowBytes, Coordinates{k, first + skipped, batch});
    } else {
        const int skipped = share * (kTileK / sharers);
#pragma unroll
        for (int box = 0; box < extent / Layout::kBoxExtent; ++box)
            fetch(box * Layout::kBoxSpacing + skipped * Layout::kRowBytes,
                  Coordinates{first + box * Layout::kBoxExtent, k + skipped, batch});
    }
}

template <class Fetch>
DG_INLINE void for_each_b_box(const GemmArguments& arguments, const Tile& tile, int k, Seat seat,
                              Fetch fetch) {
#pragma unroll
    for (int half = 0; half < (kGated ? 2 : 1); ++half) {
        const int panel = kGated ? half : tile.panel;
        for_each_box<LayoutB, kOutputColumns, kClusterM>(
            tile.column, k, arguments.b_batched >> panel & 1 ? tile.batch : 0, seat.m,
            [&](int offset, Coordinates at) {
                fetch(arguments.b[panel], half * LayoutB::kBytes / 2 + offset, at);
            });
    }
}

// Calls `fetch(offset, source, bytes)` for this CTA's share of each sparse block.
template <class Fetch>
DG_INLINE void for_each_sparse_block(const GemmArguments& arguments, const Tile& tile, int k,
                                     Seat seat, Fetch fetch) {
    constexpr int kShare = kSparseBlockBytes / kClusterM;
#pragma unroll
    for (int offset = 0; offset < kTileN; offset += 64) {
        const Matrix& blocks = arguments.b_sides[kGated ? offset / kOutputColumns : tile.panel];
        const int block = min((tile.column + offset % kOutputColumns) / 64, blocks.rows - 1);
        fetch(offset / 64 * kSparseBlockBytes + seat.m * kShare,
              blocks.at(block, k / 64) + seat.m * kShare, kShare);
    }
}

DG_INLINE void fill_stage(const GemmArguments& arguments, Stage& stage, Barrier& filled,
                          const Tile& tile, int k, Seat seat) {
    constexpr u16 kOneColumn = (1 << kClusterM) - 1, kOneRow = ((1 << kSharers) - 1) / kOneColumn;
    const int first_cta = seat.split * kSharers;
    const u16 sharing_b = kOneColumn << (first_cta + seat.n * kClusterM);
    filled.arrive_expecting(arguments.a_bytes + kBytesOfB);
    for_each_box<LayoutA, kTileM, kClusterN>(
        tile.row, k, arguments.a_batched ? tile.batch : 0, seat.n, [&](int offset, Coordinates at) {
            tma_load<(kClusterN > 1)>(shared_address(stage.a) + offset, arguments.a, at, filled,
                                      arguments.a_policy, kOneRow << (first_cta + seat.m));
        });
    if constexpr (kForm == kSparse)
        for_each_sparse_block(
            arguments, tile, k, seat, [&](int offset, const u8* source, u32 bytes) {
                bulk_load<(kClusterM > 1)>(shared_address(stage.b) + offset, source, bytes, filled,
                                           arguments.b_policy, sharing_b);
            });
    else
        for_each_b_box(arguments, tile, k, seat,
                       [&](const TensorMap& map, int offset, Coordinates at) {
                           tma_load<(kClusterM > 1)>(shared_address(stage.b) + offset, map, at,
                                                     filled, arguments.b_policy, sharing_b);
                       });
}

// A whole warp loads the scales, word by word, so that they may have any strides. It comes before
// `fill_stage`, whose arrival could otherwise complete the phase.
DG_INLINE void load_scales(const GemmArguments& arguments, Scales& scales, Barrier& filled,
                           const Tile& tile, int k_block) {
    const Matrix& of_a = arguments.a_scale;
    k_block = kForm == kBlockScaled ? min(k_block, arguments.k_blocks - 1) : 0;
#pragma unroll
    for (int row = 0; row < kTileM; row += 32)
        load_word_async(&scales.rows[row + lane()],
                        of_a.at(min(tile.row + row + lane(), of_a.rows - 1), k_block, tile.batch));
#pragma unroll 1
    for (int index = lane(); index < kTileN / kColumnsPerScale; index += 32) {
        const int offset = index * kColumnsPerScale;
        const Matrix& of_b = arguments.b_sides[kGated ? offset / kOutputColumns : tile.panel];
        const int column =
            (tile.column + offset % kOutputColumns) / (kForm == kBlockScaled ? kScaleBlock : 1);
        load_word_async(&scales.columns[index],
                        of_b.at(k_block, min(column, of_b.columns - 1), tile.batch));
    }
    filled.await_words();
    __syncwarp();
}
