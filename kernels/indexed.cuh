// An operand whose rows are picked by an index, as an expert picks its tokens. TMA cannot do that,
// so two warps copy them, 16 bytes a lane, into the swizzled layout that TMA would give.
//
// The index runs along the grouped dimension. Either way a stage's operand is slabs of 64 rows of
// 128 bytes: with groups of rows each slab has other rows, and with groups of K other columns.
#pragma once
#include "flags.cuh"
#include "tiles.cuh"

constexpr bool kIndexesDepth = kGrouping == kGroupsOfDepth;
constexpr int kSlabs = (kIndexed == kIndexedB ? kTileN : kTileM) / 64, kSlabBytes = 64 * 128;

// A lane copies one vector of every eighth row. The eight lanes that share those rows each look
// one of them up. A row outside the group is -1, and becomes zeros.
struct RowIndices {
    static constexpr int kCount = kIndexesDepth ? 1 : kSlabs;
    int own[kCount];

    // A group's last block of K ends where the group does, as in `load_block`.
    DG_INLINE RowIndices(const TileWalk& walk, int block, int first_row) {
        const int first = kIndexesDepth ? walk.start + block * kTileK : walk.tile.row;
        const int top = kIndexesDepth ? min(first, walk.end - kTileK) : first;
#pragma unroll
        for (int slab = 0; slab < kCount; ++slab) {
            const int place = top + 64 * slab + first_row + lane() % 8 * 8;
            own[slab] = place >= first && place < walk.end ? walk.arguments.indices[place] : -1;
        }
    }

    // `target` and `first_byte` are those of this lane's first vector.
    DG_INLINE void copy(const Matrix& source, u32 target, int first_byte) const {
        const u8* first = source.data + first_byte;
        asm("" : "+l"(first));  // so that each address takes one instruction
        // Past the matrix's width no row is wanted, and -1 never is.
        u32 wanted[kSlabs / kCount];
#pragma unroll
        for (int columns = 0; columns < kSlabs / kCount; ++columns)
            wanted[columns] =
                first_byte + 128 * columns < source.columns * (128 / kTileK) ? ~0u : 0;
#pragma unroll
        for (int rows = 0; rows < kCount; ++rows)
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 row = __shfl_sync(kWholeWarp, own[rows], i, 8);
                const u8* start = first + u64(row) * u32(source.row_stride);
#pragma unroll
                for (int columns = 0; columns < kSlabs / kCount; ++columns)
                    load_vector_async(target + (rows + columns) * kSlabBytes + i * 1024,
                                      start + 128 * columns, row >= wanted[columns]);
            }
    }
};

// `warp` is 0 or 1.
DG_INLINE void run_row_loader(const GemmArguments& arguments, Shared& shared, int warp) {
    const ClusterCoord cta = ClusterCoord::mine();
    const int first_row = 4 * warp + lane() / 8, vector = lane() % 8;
    const u8* operand = kIndexed == kIndexedB ? shared.stages[0].b : shared.stages[0].a;
    const u32 target = shared_address(operand) + 128 * first_row + 16 * (vector ^ first_row);
    TileWalk walk{arguments};
    Cursor cursor;
    for (int index = first_tile(); walk.reach(index, cta); index += cluster_count()) {
        const int left = kIndexed == kIndexedB ? walk.tile.column : walk.tile.row;
        RowIndices next(walk, 0, first_row);
#pragma unroll 1
        for (int step = 0; step < walk.steps(); ++step, cursor.advance()) {
            const RowIndices rows = next;
            if constexpr (kIndexesDepth) next = RowIndices(walk, step + 1, first_row);
            shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);
            rows.copy(arguments.indexed, target + cursor.stage * u32(sizeof(Stage)),
                      16 * vector + (kIndexesDepth ? 2 * left : 128 * walk.block_at(step)));
            shared.stage_filled[cursor.stage].arrive_after_words();
        }
    }
    shared.stage_emptied[cursor.stage].wait(cursor.parity ^ 1);  // the stage that ends the groups
    shared.stage_filled[cursor.stage].arrive();
    wait_for_async_loads();
}
