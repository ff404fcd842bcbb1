// Writes a result as FP8, with a scale for each 1x128 block. Four neighbouring lanes hold a block,
// so it needs no shared memory. The bits are those of quantizing the rounded result afterwards.
#pragma once
#include "fp8.cuh"
#include "pipeline.cuh"

// Four lanes each hold two bytes of four groups of eight. Afterwards each holds one whole group.
DG_INLINE uint2 collect_group(u32 first_two, u32 last_two) {
    auto with_neighbour = [](u32 own) {
        return __byte_perm(own, __shfl_xor_sync(kWholeWarp, own, 1), lane() % 2 ? 0x3276 : 0x5410);
    };
    const u32 first = with_neighbour(first_two), last = with_neighbour(last_two);
    const bool upper = lane() / 2 % 2;
    const u32 other = __shfl_xor_sync(kWholeWarp, upper ? first : last, 2);
    return upper ? uint2{other, last} : uint2{first, other};
}

// A warp's 16 rows from `top` and before `end`. `value(i)` is this thread's i-th accumulator.
template <Fp8 format, class Value>
DG_INLINE void write_quantized(const GemmArguments& arguments, int top, int end, int left,
                               Value value) {
    constexpr int kGroups = kScaleBlock / 8;
    const Matrix& values = arguments.d[0].matrix;
#pragma unroll
    for (int line = 0; line < 2 * kStoredColumns / kScaleBlock; ++line) {
        const int row = top + lane() / 4 + line % 2 * 8, start = left + line / 2 * kScaleBlock;
        const int remaining = values.columns - start - lane() % 4 * 2;  // beyond lies garbage
        Vector<kOutput, 2> pairs[kGroups];
        u32 largest = 0;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            const int i = 4 * (line / 2 * kGroups + group) + line % 2 * 2;
            const float low = value(i), high = value(i + 1);
            pairs[group] = Vector<kOutput, 2>::rounded(
                {8 * group < remaining ? low : 0, 8 * group + 1 < remaining ? high : 0});
            largest = max(largest, max(magnitude_bits(pairs[group].get(0)),
                                       magnitude_bits(pairs[group].get(1))));
        }
        const Divisor divisor = Divisor::of(scale_for<format>(largest_in_team<4>(largest)));
        if (lane() % 4 == 0 && row < end && start < values.columns)
            store_element<kFp32>(arguments.d_scale.at(row, start / kScaleBlock), divisor.scale);
        auto bytes = [&](int group) {
            return pack_fp8<format>(divisor.divide(pairs[group].get(0)),
                                    divisor.divide(pairs[group].get(1)));
        };
#pragma unroll
        for (int group = 0; group < kGroups; group += 4) {
            const uint2 own = collect_group(bytes(group) | bytes(group + 1) << 16,
                                            bytes(group + 2) | bytes(group + 3) << 16);
            if (row < end) store_fp8<8>(values, row, start + 8 * (group + lane() % 4), own);
        }
    }
    __syncwarp();
}
