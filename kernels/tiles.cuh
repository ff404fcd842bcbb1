// Which tiles a CTA computes. Cluster c takes tiles c, c + clusters, and so on.
#pragma once
#include "pipeline.cuh"

DG_INLINE int first_tile() { return blockIdx.x / kClusterSize; }
DG_INLINE int cluster_count() { return gridDim.x / kClusterSize; }

DG_INLINE int k_steps(const GemmArguments& arguments) {
    return (arguments.k_blocks + kSplits - 1) / kSplits;
}

DG_INLINE Tile banded_tile(const GemmArguments& arguments, u32 rows, u32 index, ClusterCoord cta) {
    auto top = [&](int row) { return (row * kClusterM + cta.m) * kTileM; };
    auto left = [&](int column) { return (column * kClusterN + cta.n) * kOutputColumns; };
    if constexpr (!kSwapped) return tile_in_bands<Tile>(arguments, rows, index, top, left);
    // The order is that of the result's tiles, in which neighbours share the weights.
    const Tile tile = tile_in_bands<Tile>(arguments, rows, index, left, top);
    return {tile.column, tile.row, 0, tile.batch};
}

// A distributed GEMM follows the host's list, which has the tiles in its program's order.
DG_INLINE ListedTile listed_tile(const GemmArguments& arguments, int index, ClusterCoord cta) {
    return arguments.tables.tiles[index * kSharers + cta.rank() % kSharers];
}

// Whether any offset decreases or overruns. A whole warp calls this.
DG_INLINE bool has_bad_offsets(const GemmArguments& arguments) {
    if constexpr (kGrouping == kUngrouped) return false;
    bool bad = false;
    for (int group = lane(); group < arguments.groups; group += 32) {
        const int start = group ? arguments.offsets[group - 1] : 0, end = arguments.offsets[group];
        bad |= end < start || end > arguments.grouped_extent;
    }
    return __any_sync(kWholeWarp, bad);
}

// A loader's way through its tiles and their K. Every tile adds K in the same order, so that a
// row's bits do not depend on where it stands. With groups, it reads offsets as it comes to them.
struct TileWalk {
    const GemmArguments& arguments;
    Tile tile;
    int first_block = 0;                 // where a gather's K starts, to wrap round
    int group = -1, start = 0, end = 0;  // of the group's rows or K
    int next_group_index = 0;            // of its first tile

    DG_INLINE int tile_rows() const {
        constexpr int kHeight = kTileM * kClusterM;
        return kGrouping == kGroupsOfRows ? (end - start + kHeight - 1) / kHeight
                                          : arguments.tile_rows;
    }

    // Rows beyond the last offset form one more group, whose product is zero.
    DG_INLINE bool is_padding() const {
        return kGrouping == kGroupsOfRows && group == arguments.groups;
    }

    DG_INLINE int steps() const {
        if constexpr (kGrouping == kGroupsOfDepth)
            return max(1, (end - start + kTileK - 1) / kTileK);
        return is_padding() ? kLeaves : k_steps(arguments);
    }

    // A short split and padding get a block beyond either end, which is zeros.
    DG_INLINE int block_at(int position) const {
        const int blocks = kGrouping == kGroupsOfDepth ? steps() : arguments.k_blocks;
        if (is_padding() || (kSplits > 1 && kRole == kGather && position >= blocks)) return blocks;
        if constexpr (kLeaves > 1)  // splits have whole leaves, and not every other block
            return position % kSplits * (blocks / kSplits) + position / kSplits;
        if constexpr (kRole != kGather) return position;
        return first_block + position - (first_block + position >= blocks ? blocks : 0);
    }

    // Returns false if there is no such tile. `index` never decreases.
    DG_INLINE bool reach(int index, ClusterCoord cta) {
        if constexpr (kGrouping != kUngrouped) return reach_in_groups(index, cta);
        if (index >= arguments.tiles) return false;
        if constexpr (kRole == kLocal) {
            tile = banded_tile(arguments, arguments.tile_rows, index, cta);
        } else {
            const ListedTile listed = listed_tile(arguments, index, cta);
            tile = {listed.row, listed.column, listed.panel, 0};
            if constexpr (kRole == kGather) first_block = listed.first_k_block;
        }
        return true;
    }

    DG_INLINE bool reach_in_groups(int index, ClusterCoord cta) {
        while (index >= next_group_index) {
            const bool pads = kGrouping == kGroupsOfRows && !arguments.skips_padding;
            if (++group >= arguments.groups + pads) return false;
            start = end, end = arguments.grouped_extent;
            if (!is_padding()) end = min(max(arguments.offsets[group], start), end);
            next_group_index += tile_rows() * arguments.tile_columns;
        }
        const int within = index - next_group_index + tile_rows() * arguments.tile_columns;
        tile = banded_tile(arguments, tile_rows(), within, cta);
        tile.batch = is_padding() ? 0 : group;
        if constexpr (kGrouping == kGroupsOfRows) tile.row += start;
        return true;
    }

    DG_INLINE Tile tile_for_consumers() const {
        return {tile.row, tile.column, tile.panel, kGrouping == kGroupsOfRows ? end : tile.batch};
    }
};
