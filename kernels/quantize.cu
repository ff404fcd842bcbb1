// Quantizes rows, or blocks of them, in one pass over memory: a team of threads takes a segment,
// finds its largest magnitude, and reads it again from the cache.
#include "flags.cuh"

constexpr int kTeam = DG_TEAM, kCount = 16 / size_of(DG_TYPE);
using Values = Vector<DG_TYPE, kCount>;

DG_INLINE u32 largest_in_team(u32 bits) {
#pragma unroll
    for (int step = min(kTeam, 32) / 2; step > 0; step /= 2)
        bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, step));
    if constexpr (kTeam > 32) {
        __shared__ u32 of_warps[DG_THREADS / 32];
        of_warps[threadIdx.x / 32] = bits;
        __syncthreads();
#pragma unroll
        for (u32 other : of_warps) bits = max(bits, other);
    }
    return bits;
}

DG_INLINE u32 to_fp8(float low, float high) {
    u16 bits;
    asm("cvt.rn.satfinite." DG_FP8 "x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
}

extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_quantize(const __grid_constant__ QuantizeArguments arguments) {
    const u32 segment = blockIdx.x * (DG_THREADS / kTeam) + threadIdx.x / kTeam;
    const u32 row = segment / arguments.segments_per_row,
              place = segment % arguments.segments_per_row;
    const u32 first = place * arguments.segment_vectors + threadIdx.x % kTeam;
    const u32 end = row < arguments.rows
                        ? min(arguments.vectors_per_row, (place + 1) * arguments.segment_vectors)
                        : 0;
    const u64 row_start = u64(row) * arguments.vectors_per_row;
    const Values* source = reinterpret_cast<const Values*>(arguments.source) + row_start;

    u32 largest = 0;
#pragma unroll 4
    for (u32 index = first; index < end; index += kTeam) {
        const Values values = source[index];
#pragma unroll
        for (int i = 0; i < kCount; ++i) largest = max(largest, magnitude_bits(values.get(i)));
    }
    float scale = __uint_as_float(largest_in_team(largest)) / arguments.largest_value;
    if (scale < arguments.smallest_scale) scale = arguments.smallest_scale;  // a NaN stays
    if (threadIdx.x % kTeam == 0 && row < arguments.rows)
        arguments.scales[u64(place) * arguments.rows + row] = scale;

#pragma unroll 2
    for (u32 index = first; index < end; index += kTeam) {
        const Values values = source[index];
        auto pair = [&](int i) { return to_fp8(values.get(i) / scale, values.get(i + 1) / scale); };
        reinterpret_cast<uint2*>(arguments.values)[row_start + index] = {pair(0) | pair(2) << 16,
                                                                         pair(4) | pair(6) << 16};
    }
}
