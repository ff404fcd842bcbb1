// What goes into one stage.
#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

DG_INLINE void prefetch_maps(const Operand& operand) {
    if (operand.rows > operand.last_rows) prefetch_map(operand.maps[0]);
    if (operand.last_rows > 0) prefetch_map(operand.maps[1]);
}

// One CTA's share of an operand's tile: `extent` rows or columns that `sharers` CTAs load. Any
// other CTAs that need them only receive.
//
// TMA is slow to fill rows past a matrix's end with zeros, so a K-major operand's are not loaded.
// Whatever the stage holds in their place only reaches products that are never stored.
template <class Layout, int extent, int sharers>
struct Share {
    static constexpr int kRows = extent / sharers;
    int map;  // its offset within the arguments, or negative if there is nothing to load

    // Returns the bytes that all sharers load together.
    DG_INLINE u32 aim(const Operand& operand, int offset, int start, int share) {
        map = share < sharers ? offset : -1;
        if constexpr (!Layout::kKMajor) return extent * 128;
        int rows = 0;
#pragma unroll
        for (int sharer = 0; sharer < sharers; ++sharer) {
            const int left = operand.rows - start - sharer * kRows;
            const bool whole = left > operand.last_rows;
            rows += whole ? kRows : left > 0 ? operand.last_rows : 0;
            if (sharer == share && !whole) map = left > 0 ? offset + int(sizeof(TensorMap)) : -1;
        }
        return rows * 128;
    }

    // Calls `fetch(map's offset, offset in the tile, coordinates)` for each box.
    template <class Fetch>
    DG_INLINE void for_each_box(int start, int k, int batch, int share, Fetch fetch) const {
        if constexpr (Layout::kKMajor) {
            const int skipped = share * kRows;
            fetch(map, skipped * Layout::kRowBytes, Coordinates{k, start + skipped, batch});
        } else {
            const int skipped = share * (kTileK / sharers);
            constexpr int kBoxes = extent / Layout::kBoxExtent;
#pragma unroll(kRole == kGather && kBoxes > 5 ? 1 : kBoxes)  // or its loader would spill
            for (int box = 0; box < kBoxes; ++box)
                fetch(map, box * Layout::kBoxSpacing + skipped * Layout::kRowBytes,
                      Coordinates{start + box * Layout::kBoxExtent, k + skipped, batch});
        }
    }
};

// Calls `fetch(offset, source, bytes)` for this CTA's share of each sparse block.
template <class Fetch>
DG_INLINE void for_each_sparse_block(const GemmArguments& arguments, const Tile& tile, int k,
                                     ClusterCoord cta, Fetch fetch) {
    constexpr int kShare = kSparseBlockBytes / kClusterM;
#pragma unroll
    for (int offset = 0; offset < kTileN; offset += 64) {
        const Matrix& blocks = arguments.b_sides[kGated ? offset / kOutputColumns : tile.panel];
        const int block = min((tile.column + offset % kOutputColumns) / 64, blocks.rows - 1);
        fetch(offset / 64 * kSparseBlockBytes + cta.m * kShare,
              blocks.at(block, k / 64) + cta.m * kShare, kShare);
    }
}

// What this CTA loads for one tile. It is worked out once, because with small tiles the loader's
// own instructions limit the pace, and kept small, because the loader has few registers.
struct TileLoads {
    const GemmArguments& arguments;
    const ClusterCoord cta;
    Share<LayoutA, kTileM, kClusterN> a;
    Share<LayoutB, kOutputColumns, DG_LOADERS_OF_B> b;  // or the gate, whose shape up has too
    u32 bytes;

    DG_INLINE TileLoads(const GemmArguments& arguments, const Tile& tile, ClusterCoord cta)
        : arguments(arguments), cta(cta) {
        const int panel = kGated ? 0 : tile.panel;
        const u32 of_b =
            b.aim(arguments.b[panel], (1 + panel) * sizeof(Operand), tile.column, cta.m);
        bytes = (kIndexed == kIndexedA ? 0 : a.aim(arguments.a, 0, tile.row, cta.n)) +
                (kIndexed == kIndexedB ? 0
                 : kForm == kSparse    ? kBytesOfB
                                       : of_b << kGated);
    }

    DG_INLINE const TensorMap& map_at(int offset) const {
        return *reinterpret_cast<const TensorMap*>(reinterpret_cast<const u8*>(&arguments.a) +
                                                   u32(offset));
    }

    template <class Fetch>
    DG_INLINE void for_each_a_box(const Tile& tile, int k, Fetch fetch) const {
        if constexpr (kIndexed == kIndexedA) return;
        a.for_each_box(
            tile.row, k, arguments.a_batched ? tile.batch : 0, cta.n,
            [&](int map, int offset, Coordinates at) { fetch(map_at(map), offset, at, map >= 0); });
    }

    template <class Fetch>
    DG_INLINE void for_each_b_box(const Tile& tile, int k, Fetch fetch) const {
#pragma unroll
        for (int half = 0; half < (kIndexed == kIndexedB ? 0 : kGated ? 2 : 1); ++half) {
            const bool batched = arguments.b_batched >> (kGated ? half : tile.panel) & 1;
            b.for_each_box(tile.column, k, batched ? tile.batch : 0, cta.m,
                           [&](int map, int offset, Coordinates at) {
                               fetch(map_at(map + half * sizeof(Operand)),
                                     half * LayoutB::kBytes / 2 + offset, at, map >= 0);
                           });
        }
    }

    DG_INLINE void fill(Stage& stage, Barrier& filled, const Tile& tile, int k) const {
        constexpr u16 kOneColumn = (1 << kClusterM) - 1,
                      kOneRow = ((1 << kSharers) - 1) / kOneColumn;
        const int first_cta = cta.split * kSharers;
        const u16 sharing_b = kOneColumn << (first_cta + cta.n * kClusterM);
        filled.arrive_expecting(bytes);
        for_each_a_box(tile, k, [&](const TensorMap& map, int offset, Coordinates at, bool wanted) {
            tma_load<(kClusterN > 1)>(shared_address(stage.a) + offset, map, at, filled,
                                      arguments.a_policy, kOneRow << (first_cta + cta.m), wanted);
        });
        if constexpr (kForm == kSparse)
            for_each_sparse_block(
                arguments, tile, k, cta, [&](int offset, const u8* source, u32 bytes) {
                    bulk_load<(kClusterM > 1)>(shared_address(stage.b) + offset, source, bytes,
                                               filled, arguments.b_policy, sharing_b);
                });
        else
            for_each_b_box(
                tile, k, [&](const TensorMap& map, int offset, Coordinates at, bool wanted) {
                    tma_load<(kClusterM > 1)>(shared_address(stage.b) + offset, map, at, filled,
                                              arguments.b_policy, sharing_b, wanted);
                });
    }
};
