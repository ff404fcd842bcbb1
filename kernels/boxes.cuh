// Output boxes: 16 rows of one swizzle width, staged in shared memory on their way out.
#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

DG_INLINE int box_offset(int row, int byte) {
    const int linear = row * kBoxRowBytes + byte;
    return linear ^ (linear >> 3 & (kBoxRowBytes - 16));
}

// In a transposed product, each of four warps has 16 columns of all their boxes.
DG_INLINE u8* sibling_box(u8* own, int warp) {
    return own + (warp - int(threadIdx.x / 32 % 4)) * int(sizeof(Shared::boxes[0]));
}

DG_INLINE void sync_stagers() { kTransposesBoxes ? sync_warpgroup() : __syncwarp(); }

// Stages a strip's `index`-th box of a 16-bit type. `pair(i)` is this thread's i-th two
// accumulators of the strip, packed.
template <class Pair>
DG_INLINE void stage_pairs(u8* box, int index, Pair pair) {
#pragma unroll
    for (int i = 0; i < kBoxColumns / 4; i += 4) {
        const int first = box_start(index) / 4 + i;
        const u8* target = kTransposesBoxes
                               ? sibling_box(box, i / 4) +
                                     box_offset(lane() / 16 * 8 + lane() % 8,
                                                threadIdx.x / 32 % 4 * 32 + lane() / 8 % 2 * 16)
                               : box + box_offset(lane() % 16, 8 * i + lane() / 16 * 16);
        store_matrices<kTransposesBoxes>(
            shared_address(target),
            {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)});
    }
}

// The same for any type. `value(i)` is the strip's i-th accumulator in this thread.
template <class Value>
DG_INLINE void stage_box(u8* box, int index, Value value) {
    if constexpr (kOutput != kFp32) {
        stage_pairs(box, index,
                    [&](int i) { return pack<kOutput>(value(2 * i), value(2 * i + 1)); });
    } else if constexpr (kTransposed) {
        if (threadIdx.x / 64 % 2 != index % 2) return;  // two warps have a box's 32 columns
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const int row = i / 4 % 2 * 8 + lane() % 4 * 2 + i % 2;
            const int column = threadIdx.x / 32 % 2 * 16 + i / 2 % 2 * 8 + lane() / 4;
            *reinterpret_cast<float*>(sibling_box(box, i / 8) + box_offset(row, 4 * column)) =
                value(index / 2 * 32 + i);
        }
    } else {
#pragma unroll
        for (int i = 0; i < kBoxColumns / 2; i += 2) {
            const int row = lane() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane() % 4 * 2;
            const int first = box_start(index) / 2 + i;
            *reinterpret_cast<float2*>(box + box_offset(row, 4 * column)) = {value(first),
                                                                             value(first + 1)};
        }
    }
}

// This lane's share of the largest magnitude in a staged box's first rows and columns.
DG_INLINE u32 largest_in_box(const u8* box, int rows, int columns) {
    constexpr int kCount = 16 / size_of(kOutput), kPerRow = kBoxRowBytes / 16;
    u32 largest = 0;
#pragma unroll 1
    for (int vector = lane(); vector < min(16, rows) * kPerRow; vector += 32) {
        const auto values = *reinterpret_cast<const Vector<kOutput, kCount>*>(
            box + box_offset(vector / kPerRow, vector % kPerRow * 16));
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            if (vector % kPerRow * kCount + i < columns)
                largest = max(largest, magnitude_bits(values.get(i)));
    }
    return largest;
}

// For what TMA cannot store: odd strides, and boxes that begin before their destination does or
// reach beyond their group.
DG_INLINE void copy_box(const Matrix& matrix, int rows, const u8* box, int top, int left,
                        int batch) {
    constexpr int kSize = size_of(kOutput), kCount = 16 / kSize, kPerRow = kBoxRowBytes / 16;
#pragma unroll 1
    for (int vector = lane(); vector < 16 * kPerRow; vector += 32) {
        const int row = top + vector / kPerRow, column = left + vector % kPerRow * kCount;
        if (row < 0 || row >= rows) continue;
        const u8* source = box + box_offset(vector / kPerRow, vector % kPerRow * 16);
        u8* target = matrix.at(row, column, batch);
        if (column >= 0 && column + kCount <= matrix.columns && matrix.column_stride == kSize &&
            u64(target) % 16 == 0) {
            *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
            continue;
        }
#pragma unroll 1
        for (int i = max(0, -column); i < min(kCount, matrix.columns - column); ++i)
            store_element<kOutput>(target + i * matrix.column_stride,
                                   load_element<kOutput>(source + i * kSize));
    }
}

// A warp stores the part of a staged box that lies in the destination's first `rows`. Lane 0 holds
// the bulk group.
DG_INLINE void store_box(const Destination& destination, int rows, const u8* box, int row,
                         int column, int batch) {
    const Matrix& matrix = destination.matrix;
    const int top = row - destination.row, left = column - destination.column;
    const bool within_group = kGrouping != kGroupsOfRows || top + 16 <= rows;
    if (__builtin_expect(destination.has_map && (top | left) >= 0 && within_group, 1)) {
        if (lane() == 0 && top < rows && left < matrix.columns)
            tma_store(destination.map, {left, top, batch}, shared_address(box));
    } else if (top > -16 && left > -kBoxColumns && top < rows && left < matrix.columns) {
        copy_box(matrix, rows, box, top, left, batch);
    }
}
