// The tensor cores' instructions.
#pragma once
#include "config.cuh"

// Describes the operand at `units` of 16 bytes, from its row or column `first` and its `quarter` of
// K on.
template <class Layout>
DG_INLINE u64 describe(u32 units, int first, int quarter) {
    constexpr u32 kSwizzle = Layout::kRowBytes == 128 ? 1 : Layout::kRowBytes == 64 ? 2 : 3;
    constexpr u32 kLeadingBytes = Layout::kKMajor ? 16 : Layout::kBoxSpacing;
    constexpr u32 kStrideBytes = 8 * Layout::kRowBytes;
    constexpr u32 kQuarterUnits = Layout::kKMajor ? 2 : Layout::kRowBytes;
    const u32 low = units + (kLeadingBytes >> 4 << 16) + first * 8 + quarter * kQuarterUnits;
    return u64(kSwizzle << 30 | kStrideBytes >> 4) << 32 | low;
}

// The operand list grows with the tile, so the host spells it out. `d(i)` is the i-th accumulator.
// A sparse instruction takes its `positions` from the `selector`-th pair of each four lanes.
template <int selector = 0, class D>
DG_INLINE void wgmma(D d, u64 first, u64 second, bool accumulate, u32 positions = 0) {
    asm volatile(DG_WGMMA_TEXT
                 : DG_WGMMA_ACCUMULATORS(d)
                 : "l"(first), "l"(second), "r"(u32(accumulate)), "r"(positions), "n"(selector));
}

DG_INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DG_INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int pending>
DG_INLINE void wait_for_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Stops the compiler from moving uses of these registers across this point.
template <int count>
DG_INLINE void pin(float (&values)[count]) {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}
