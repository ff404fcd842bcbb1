// Quantizes rows, or blocks of them, in one pass over memory: a team of threads takes a segment,
// finds its largest magnitude, and reads it again from the cache.
#include "arguments.cuh"
#include "fp8.cuh"

constexpr int kTeam = DG_TEAM, kCount = 16 / size_of(DG_TYPE);
using Values = Vector<DG_TYPE, kCount>;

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
    const Divisor divisor = Divisor::of(scale_for<DG_FP8>(largest_in_team<kTeam>(largest)));
    if (threadIdx.x % kTeam == 0 && row < arguments.rows)
        arguments.scales[u64(place) * arguments.rows + row] = divisor.scale;

#pragma unroll 2
    for (u32 index = first; index < end; index += kTeam) {
        const Values values = source[index];
        reinterpret_cast<uint2*>(arguments.values)[row_start + index] =
            pack_eight<DG_FP8>([&](int i) { return divisor.divide(values.get(i)); });
    }
}
