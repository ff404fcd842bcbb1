// Scales values into FP8, with the bits that distgemm/gemms/quantization.py gives.
#pragma once
#include "arguments.cuh"

enum Fp8 { kE4m3, kE5m2 };

constexpr int kScaleBlock = 128;
constexpr u32 kSmallestScaleBits = 0x00800000;  // the least normal float

// Takes the magnitude with these bits to the largest FP8 value. Infinity and NaN stay.
template <Fp8 format>
DG_INLINE float scale_for(u32 largest) {
    const float scale = __uint_as_float(largest) / (format == kE4m3 ? 448.f : 57344.f);
    return __uint_as_float(max(magnitude_bits(scale), kSmallestScaleBits));
}

// One step of correction rounds the quotient as a division would, at a third of the cost. That
// matters, because quotients of 16-bit numbers often lie exactly between two FP8 values.
struct alignas(8) Divisor {
    float scale, reciprocal;

    static DG_INLINE Divisor of(float scale) { return {scale, __frcp_rn(scale)}; }

    DG_INLINE float divide(float value) const {
        const float rough = value * reciprocal;
        constexpr float kLargest = 0x1.fffffep127f;  // an infinite scale must give zeros, not NaN
        return fmaf(fmaf(-rough, fminf(scale, kLargest), value), reciprocal, rough);
    }
};

// `low` lands at the lower address.
template <Fp8 format>
DG_INLINE u32 pack_fp8(float low, float high) {
    u16 bits;
    if constexpr (format == kE4m3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
}

// Eight neighbours, of which `quotient(i)` is the i-th.
template <Fp8 format, class Quotient>
DG_INLINE uint2 pack_eight(Quotient quotient) {
    auto pair = [&](int i) { return pack_fp8<format>(quotient(i), quotient(i + 1)); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// The first `count` of eight, as far as the row goes.
template <int count>
DG_INLINE void store_fp8(const Matrix& values, int row, int column, uint2 bytes) {
    u8* target = values.at(row, column);
    if (count == 8 && column + 8 <= values.columns && u64(target) % 8 == 0) {
        *reinterpret_cast<uint2*>(target) = bytes;
        return;
    }
#pragma unroll 1
    for (int i = 0; i < min(count, values.columns - column); ++i)
        target[i] = u8(__byte_perm(bytes.x, bytes.y, i));
}

template <Fp8 format>
DG_INLINE float2 widen_pair(u16 bits) {
    u32 halves;
    if constexpr (format == kE4m3)
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
    else
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(bits));
    return {widen<kFp16>(u16(halves)), widen<kFp16>(u16(halves >> 16))};
}

DG_INLINE u32 largest_among(u32 lanes, u32 bits) {
    asm volatile("redux.sync.max.u32 %0, %0, %1;" : "+r"(bits) : "r"(lanes));
    return bits;
}

// The largest in each `team` of neighbouring threads, which is part of a warp or the whole block.
template <int team>
DG_INLINE u32 largest_in_team(u32 bits) {
#pragma unroll
    for (int step = min(team, 32) / 2; step > 0; step /= 2)
        bits = max(bits, __shfl_xor_sync(0xffffffff, bits, step));
    if constexpr (team > 32) {
        __shared__ u32 of_warps[team / 32];
        of_warps[threadIdx.x / 32] = bits;
        __syncthreads();
#pragma unroll
        for (u32 other : of_warps) bits = max(bits, other);
    }
    return bits;
}
