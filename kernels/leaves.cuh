// The invariant order of additions. The global K is cut into eight leaves, each multiplied from
// zero, and one tree adds them: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). A CTA has a subtree.
// Split K and the sums between ranks continue the same tree.
#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

constexpr int kOwnLeaves = kLeaves > kSplits ? kLeaves / kSplits : 1;
constexpr int kLeafValues = kStripColumns / 2;
static_assert(kOwnLeaves <= 4 ||
                  (kRole != kScatter && kSlots * kBoxBytes >= sizeof(Accumulators) * 32),
              "half of the tree's sum waits in the slots");

// With eight ranks a leaf travels as bf16, so it is rounded to that with any number of them.
DG_INLINE void round_leaf(float (&values)[kLeafValues]) {
#pragma unroll
    for (int i = 0; kRoundsLeaves && i < kLeafValues; ++i)
        values[i] = __uint_as_float(pack<kBf16>(0, values[i]));
}

// `multiply(leaf)` leaves that leaf's product in `values`. This is one loop, because ptxas would
// give each copy of the multiplication accumulators of its own.
template <class Multiply>
DG_INLINE void add_leaves(float (&values)[kLeafValues], u8* slots, Multiply multiply) {
    if constexpr (kOwnLeaves == 1) {
        multiply(0);
        round_leaf(values);
    } else {
        // Sums of one, two and four leaves that wait for their right neighbour. The last waits for
        // half a tile, and lies in the warp's slots, whose boxes have left by then.
        using Leaf = Vector<kRoundsLeaves ? kBf16 : kFp32, kLeafValues>;
        Leaf one{};
        float two[kLeafValues]{};
        float4* four = reinterpret_cast<float4*>(slots) + lane();
        auto each = [](bool wanted, auto body) {
            if (!wanted) return;
#pragma unroll
            for (int i = 0; i < kLeafValues; ++i) body(i);
        };
#pragma unroll 1
        for (int leaf = 0; leaf < kOwnLeaves; ++leaf) {
            if (leaf % 2 == 1) one = Leaf::rounded(values);
            each(kOwnLeaves > 2 && leaf % 4 == 2, [&](int i) { two[i] = values[i]; });
            if (kOwnLeaves > 4 && leaf == 4) {
                if (lane() == 0) wait_stores_read<0>();
                __syncwarp();
#pragma unroll
                for (int i = 0; i < kLeafValues; i += 4)
                    four[8 * i] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
            }
            multiply(leaf);
            if (leaf % 2 == 1) round_leaf(values);  // the others are rounded as they are kept
            each(leaf % 2 == 1, [&](int i) { values[i] += one.get(i); });
            each(kOwnLeaves > 2 && leaf % 4 == 3, [&](int i) { values[i] += two[i]; });
        }
#pragma unroll
        for (int i = 0; kOwnLeaves > 4 && i < kLeafValues; i += 4) {
            const auto [x, y, z, w] = four[8 * i];
            values[i] += x, values[i + 1] += y, values[i + 2] += z, values[i + 3] += w;
        }
    }
}
