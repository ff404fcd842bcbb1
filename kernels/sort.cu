// A stable counting sort of routes by expert. Each block has one chunk of the routes. The first
// kernel counts each chunk's routes for each expert, and the second places them.
#include "flags.cuh"

constexpr int kChunk = DG_CHUNK, kBins = DG_MOST_EXPERTS + 1;

// The other ranks' routes share a last bin. Beyond the last route it is -1.
DG_INLINE int bin_of(const SortArguments& arguments, int within_chunk) {
    const int route = blockIdx.x * kChunk + within_chunk;
    if (route >= arguments.routes) return -1;
    const i64 index = arguments.is_wide ? reinterpret_cast<const i64*>(arguments.indices)[route]
                                        : reinterpret_cast<const int*>(arguments.indices)[route];
    return index >= 0 && index < arguments.experts ? index : arguments.experts;
}

extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_count(const __grid_constant__ SortArguments arguments) {
    __shared__ int counts[kBins];
    const int bins = arguments.experts + 1;
    for (int bin = threadIdx.x; bin < bins; bin += DG_THREADS) counts[bin] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < kChunk; index += DG_THREADS)
        if (const int bin = bin_of(arguments, index); bin >= 0) atomicAdd(&counts[bin], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += DG_THREADS)
        arguments.counts[blockIdx.x * bins + bin] = counts[bin];
}

extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_place(const __grid_constant__ SortArguments arguments) {
    __shared__ int chunk[kChunk], totals[kBins], next[kBins];
    const int bins = arguments.experts + 1;
    for (int index = threadIdx.x; index < kChunk; index += DG_THREADS)
        chunk[index] = bin_of(arguments, index);
    for (int bin = threadIdx.x; bin < bins; bin += DG_THREADS) {
        int total = 0, earlier = 0;
#pragma unroll 16
        for (int block = 0; block < gridDim.x; ++block) {
            const int count = arguments.counts[block * bins + bin];
            total += count, earlier += block < blockIdx.x ? count : 0;
        }
        totals[bin] = total, next[bin] = earlier;
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;  // one warp does the rest, in order

    for (int first = 0, start = 0; first < bins; first += 32) {
        const int bin = first + lane(), total = bin < bins ? totals[bin] : 0;
        int end = total;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            const int before = __shfl_up_sync(kWholeWarp, end, step);
            if (lane() >= step) end += before;
        }
        end += start;
        if (bin < bins) next[bin] += end - total;
        if (bin < arguments.experts && blockIdx.x == 0) arguments.ends[bin] = end;
        start = __shfl_sync(kWholeWarp, end, 31);
    }
    for (int first = 0; first < kChunk && chunk[first] >= 0; first += 32) {
        const int bin = chunk[first + lane()], route = blockIdx.x * kChunk + first + lane();
        const u32 alike = __match_any_sync(kWholeWarp, bin);
        const int ahead = __popc(alike & ((1u << lane()) - 1));
        __syncwarp();
        const int place = bin < 0 ? 0 : next[bin] + ahead;
        __syncwarp();
        if (bin >= 0) {
            if (ahead == 0) next[bin] = place + __popc(alike);
            arguments.places[route] = bin < arguments.experts ? place : -1;
            arguments.order[place] = route;
            arguments.tokens[place] = route / arguments.choices;
            arguments.sorted[place] = bin;
        }
    }
}
