// The invariant order of additions. The global K is cut into eight leaves, each multiplied from
// zero, and one tree adds them: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). A CTA has a subtree.
// Split K and the sums between ranks continue the same tree.
#pragma once
#include "pipeline.cuh"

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

// `multiply(leaf)` leaves that leaf's product in `values`. This is one loop, because ptxas would
// give each copy of the multiplication accumulators of its own.
template <class Multiply>
DG_INLINE void add_leaves(float (&values)[kLeafValues], Multiply multiply) {
    if constexpr (kOwnLeaves == 1) {
        multiply(0);
        round_leaf(values);
    } else {
        // Sums of one, two and four leaves that wait for their right neighbour. The last waits for
        // half a tile, so it lies in local memory.
        using Leaf = Vector<kRoundsLeaves ? kBf16 : kFp32, kLeafValues>;
        Leaf one{};
        float two[kLeafValues]{};
        volatile float four[kLeafValues];
        auto each = [](bool wanted, auto body) {
            if (!wanted) return;
#pragma unroll
            for (int i = 0; i < kLeafValues; ++i) body(i);
        };
#pragma unroll 1
        for (int leaf = 0; leaf < kOwnLeaves; ++leaf) {
            if (leaf % 2 == 1) one = Leaf::rounded(values);
            each(kOwnLeaves > 2 && leaf % 4 == 2, [&](int i) { two[i] = values[i]; });
            each(kOwnLeaves > 4 && leaf == 4, [&](int i) { four[i] = values[i]; });
            multiply(leaf);
            if (leaf % 2 == 1) round_leaf(values);  // the others are rounded as they are kept
            each(leaf % 2 == 1, [&](int i) { values[i] += one.get(i); });
            each(kOwnLeaves > 2 && leaf % 4 == 3, [&](int i) { values[i] += two[i]; });
            each(kOwnLeaves > 4 && leaf == 7, [&](int i) { values[i] += four[i]; });
        }
    }
}
