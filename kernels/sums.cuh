// A program's sums. Any number of crews may work on them: each claims pieces from a shared queue.
// Spare warps of the GEMM do what is ready while it runs, and the finishing kernel does the rest.
#pragma once
#include "totals.cuh"

// Each lane keeps up to `loads` vectors in flight.
template <int loads>
DG_INLINE void copy_vectors(const Sum& sum, u32 start, u32 end, const Matrix& result) {
#pragma unroll 1
    for (u32 first = start + lane(); first < end; first += 32 * loads) {
        uint4 vectors[loads];
#pragma unroll
        for (int v = 0; v < loads; ++v)
            vectors[v] = __ldcg(reinterpret_cast<const uint4*>(sum.first_source) +
                                min(first + 32 * v, end - 1));
        const u32 width = sum.vectors_per_row;
        u32 vector = first % width;
        u8* row = result.at(sum.row + first / width, sum.column);
#pragma unroll
        for (int v = 0; v < loads && first + 32 * v < end; ++v) {
            reinterpret_cast<uint4*>(row)[vector] = vectors[v];
#pragma unroll 1
            for (vector += 32; vector >= width; vector -= width) row += result.row_stride;
        }
    }
}

// A warp does `count` pieces.
template <Type wire, int loads>
DG_INLINE void add_pieces(const Destination* destinations, const Sum& sum, u32 first, u32 count,
                          const Epilogue& epilogue, const Matrix& result) {
    constexpr int kCount = 16 / size_of(wire);
    using Sent = Vector<wire, kCount>;
    const u32 start = first * sum.piece_vectors;
    const u32 end = min(u32(sum.rows) * sum.vectors_per_row, start + count * sum.piece_vectors);
    if (sum.copies) return copy_vectors<loads>(sum, start, end, result);
    u32 largest = 0;
#pragma unroll 1
    for (u32 index = start + lane(); index < end; index += 32) {
        float totals[kCount];
#pragma unroll
        for (float& total : totals) total = -0.0f;
        const u8* source = sum.first_source + 16ull * index;
#pragma unroll 1
        for (int left = sum.sources; left > 0; left -= loads) {
            Sent terms[loads];
#pragma unroll
            for (int s = 0; s < loads; ++s, source += sum.spacing) {
                uint4 bits{};
                if (s < left) bits = __ldcg(reinterpret_cast<const uint4*>(source));
                terms[s] = {{bits.x, bits.y, bits.z, bits.w}};
            }
            add_terms<loads>(totals, left, epilogue.pairwise,
                             [&](int s, int i) { return terms[s].get(i); });
        }
        if (sum.destinations > 0) {
            const Sent total = Sent::rounded(totals);
            const Destination* destination = destinations + sum.first_destination;
#pragma unroll 4
            for (int d = sum.destinations; d > 0; --d, ++destination)
                reinterpret_cast<Sent*>(
                    __ldg(reinterpret_cast<const u64*>(&destination->matrix.data)))[index] = total;
        } else if (const int column = index % sum.vectors_per_row * kCount; column < sum.columns) {
            write_totals(totals, epilogue, result, sum.row + index / sum.vectors_per_row,
                         sum.column + column, sum.columns - column, largest);
        }
    }
    if (epilogue.amax) report_amax(epilogue.amax, largest);
}

// A warp of the GEMM. It never outstays the CTA's tiles, so a scatter waits for no other CTA or
// rank there: it claims only what is ready. With its few registers it relies on prefetching.
struct SpareWarp {
    static constexpr int kWarps = 1, kPieces = 4, kLoads = 4;
    const volatile u32& must_leave;

    DG_INLINE int thread() const { return lane(); }
    DG_INLINE void sync() const { __syncwarp(); }
    DG_INLINE u32 share(u32 value) const { return uniform(value); }
    DG_INLINE bool leaves() const { return __any_sync(kWholeWarp, must_leave); }

    DG_INLINE u32 claim(const Tables& tables, const Sum& sum, bool is_first) const {
#pragma unroll 1
        for (int s = lane(); is_first && s < sum.waits; s += 32) {
            const u32* flag = tables.control->word(tables.waits[sum.first_wait + s].flag);
            while (peek(flag) == 0 && !must_leave) __nanosleep(500);
            acquire(flag);
        }
        sync();
        if (leaves()) return sum.pieces;
        const u32 first =
            share(lane() == 0 ? atomicAdd(tables.control->word(sum.claimed), kPieces) : 0);
        const u32 vectors = u32(sum.rows) * sum.vectors_per_row;
        const u32 lines = kPieces * sum.piece_vectors / 8;
#pragma unroll 1
        for (u32 line = lane(); first < sum.pieces && line < lines * sum.sources; line += 32) {
            const u32 vector = min(first * sum.piece_vectors + line % lines * 8, vectors - 1);
            const u8* address = sum.first_source + line / lines * sum.spacing + 16ull * vector;
            asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
        }
        return first;
    }
};

// A block of the finishing kernel. It claims first and waits afterwards, which cannot deadlock:
// every piece of the earlier sums is then with a crew that is running.
template <int threads>
struct WholeBlock {
    static constexpr int kWarps = threads / 32, kPieces = 1, kLoads = 8;

    DG_INLINE int thread() const { return threadIdx.x; }
    DG_INLINE void sync() const { __syncthreads(); }
    DG_INLINE bool leaves() const { return false; }

    DG_INLINE u32 share(u32 value) const {
        __shared__ u32 word;
        __syncthreads();
        if (threadIdx.x == 0) word = value;
        __syncthreads();
        return word;
    }

    DG_INLINE u32 claim(const Tables& tables, const Sum& sum, bool is_first) const {
        const bool waits = is_first && threadIdx.x < sum.waits;
        const Wait wait = waits ? tables.waits[sum.first_wait + threadIdx.x] : Wait{};
        const u32 first =
            share(threadIdx.x == 0 ? atomicAdd(tables.control->word(sum.claimed), kWarps) : 0);
        if (waits && first < sum.pieces) wait_for_flag(tables.control, wait);
        if (is_first) __syncthreads();
        return first;
    }

    static_assert(threads >= kMaxRanks, "a thread waits for each source");
};

// The first sum with pieces left, looking at 32 at a time.
DG_INLINE int first_open_sum(const Tables& tables) {
    for (int start = 0; start < tables.sum_count; start += 32) {
        const Sum* sum = tables.sums + start + lane();
        const bool open = start + lane() < tables.sum_count &&
                          peek(tables.control->word(sum->claimed)) < sum->pieces;
        if (const u32 lanes = __ballot_sync(kWholeWarp, open)) return start + __ffs(lanes) - 1;
    }
    return tables.sum_count;
}

template <Type wire, class Crew>
DG_INLINE void work_on_sums(const Tables& tables, const Epilogue& epilogue, const Matrix& result,
                            Crew crew) {
    constexpr u32 kClaimed = Crew::kWarps * Crew::kPieces;
#pragma unroll 1
    for (int index = crew.share(crew.thread() < 32 ? first_open_sum(tables) : 0);
         index < tables.sum_count && !crew.leaves(); ++index) {
        const Sum& sum = tables.sums[index];
        u32 added = 0;
#pragma unroll 1
        for (u32 first; (first = crew.claim(tables, sum, added == 0)) < sum.pieces;) {
            add_pieces<wire, Crew::kLoads>(tables.destinations, sum,
                                           first + crew.thread() / 32 * Crew::kPieces,
                                           Crew::kPieces, epilogue, result);
            added += min(kClaimed, sum.pieces - first);
            if (first + kClaimed >= sum.pieces) break;
        }
        if (added == 0 || sum.destinations == 0) continue;
        crew.sync();
#pragma unroll 1
        for (int d = crew.thread(); d < sum.destinations; d += 32 * Crew::kWarps)
            count_written(tables.control, tables.destinations[sum.first_destination + d], added);
    }
}
