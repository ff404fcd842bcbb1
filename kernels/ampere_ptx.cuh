// Ampere's asynchronous copies and tensor cores. Shared memory goes by 32-bit addresses.
#pragma once
#include "numbers.cuh"

// Fills 16 bytes: the first `bytes` from the source, and the rest with zeros. It bypasses L1, which
// could hold what a gather's buffer had in the last round.
DG_INLINE void copy_async(u32 target, const u8* source, u32 bytes, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
        "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(target),
        "l"(source), "r"(bytes), "r"(int(wanted))
        : "memory");
}

DG_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All but this thread's latest `pending` groups have landed.
template <int pending>
DG_INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Lane l gives the address of row l % 8 of the 8x8 matrix l / 8.
template <bool transposed>
DG_INLINE void load_matrices(u32 (&words)[4], u32 source) {
#define DG_LOAD(mode)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
                 : "r"(source)                                                              \
                 : "memory")
    if constexpr (transposed)
        DG_LOAD(".trans");
    else
        DG_LOAD("");
#undef DG_LOAD
}

// Adds the product of 16 rows of a and 8 columns of b, over 16 K.
template <Type type>
DG_INLINE void multiply_add(float (&d)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
#define DG_MMA(name)                                                                    \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
    if constexpr (type == kBf16)
        DG_MMA("bf16");
    else
        DG_MMA("f16");
#undef DG_MMA
}
