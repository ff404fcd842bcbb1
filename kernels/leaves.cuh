// The invariant order of additions. The global K is cut into eight leaves, each multiplied from
// zero, and one tree adds them: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). A CTA has a subtree.
// Split K and the sums between ranks continue the same tree.
#pragma once
#include "config.cuh"

constexpr int kOwnLeaves = kLeaves > kSplits ? kLeaves / kSplits : 1;
constexpr int kLeafValues = kStripColumns / 2;

// With eight ranks a leaf travels as bf16, so it is rounded to that with any number of them.
DG_INLINE void round_leaf(float (&values)[kLeafValues]) {
#pragma unroll
    for (int i = 0; kRoundsLeaves && i < kLeafValues; i += 2) {
        const Vector<kBf16, 2> pair{{pack<kBf16>(values[i], values[i + 1])}};
        values[i] = pair.get(0), values[i + 1] = pair.get(1);
    }
}

// `multiply(leaf)` leaves that leaf's product in `values`.
template <int count, class Multiply>
DG_INLINE void add_leaves(float (&values)[kLeafValues], int first, Multiply multiply) {
    if constexpr (count == 1) {
        multiply(first);
        round_leaf(values);
    } else if constexpr (count == 8) {
        volatile float left[kLeafValues];  // in local memory, because it waits for half a tile
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
            add_leaves<4>(values, 4 * half, multiply);
#pragma unroll
            for (int i = 0; half == 0 && i < kLeafValues; ++i) left[i] = values[i];
        }
#pragma unroll
        for (int i = 0; i < kLeafValues; ++i) values[i] += left[i];
    } else {
        using Left = Vector<count == 2 && kRoundsLeaves ? kBf16 : kFp32, kLeafValues>;
        add_leaves<count / 2>(values, first, multiply);
        Left left = Left::rounded(values);
#pragma unroll
        for (u32& word : left.words) asm volatile("" : "+r"(word));  // or it would stay unpacked
        add_leaves<count / 2>(values, first + count / 2, multiply);
#pragma unroll
        for (int i = 0; i < kLeafValues; ++i) values[i] += left.get(i);
    }
}
