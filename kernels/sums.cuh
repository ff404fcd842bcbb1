// A program's sums. Any number of warps may work on them: each claims pieces from a shared queue.
// Spare warps of the GEMM do what is ready while it runs, and the finishing kernel does the rest.
#pragma once
#include "activations.cuh"
#include "flags.cuh"

constexpr int kVectorsPerLane = 4;  // in flight for each source

// Neighbouring elements of a row, of which the first `valid` exist.
template <int count>
DG_INLINE void load_row(float (&values)[count], const Matrix& matrix, int row, int column,
                        int valid) {
    with_type(matrix.type, [&](auto tag) {
#pragma unroll
        for (int i = 0; i < count; ++i)
            values[i] = load_element<tag.value>(matrix.at(row, column + min(i, valid - 1)));
    });
}

// If it `reports`, `largest` is raised to the bits of the largest magnitude that is stored.
template <int count>
DG_INLINE void store_row(const float (&values)[count], const Matrix& matrix, int row, int column,
                         int valid, u32& largest, bool reports) {
    with_type(matrix.type, [&](auto tag) {
        using Stored = Vector<tag.value, count>;
        u8* first = matrix.at(row, column);
        if (reports) {
            const Stored rounded = Stored::rounded(values);
#pragma unroll
            for (int i = 0; i < count; ++i)
                if (i < valid) largest = max(largest, magnitude_bits(rounded.get(i)));
        }
        if (valid >= count && matrix.column_stride == size_of(tag.value) &&
            u64(first) % alignof(Stored) == 0) {
            *reinterpret_cast<Stored*>(first) = Stored::rounded(values);
        } else {
#pragma unroll
            for (int i = 0; i < count; ++i)
                if (i < valid)
                    store_element<tag.value>(first + i * matrix.column_stride, values[i]);
        }
    });
}

// Applies the epilogue to neighbouring totals and stores them.
template <int count>
DG_INLINE void write_totals(float (&totals)[count], const Epilogue& epilogue, const Matrix& result,
                            int row, int column, int valid, u32& largest) {
    auto add = [&](const Matrix& term, float scale) {
        if (!term.data) return;
        float terms[count];
        load_row(terms, term, row, column, valid);
#pragma unroll
        for (int i = 0; i < count; ++i) totals[i] += scale * terms[i];
    };
#pragma unroll
    for (float& total : totals) total *= epilogue.alpha;
    add(epilogue.c, epilogue.beta);
    add(epilogue.bias[0], 1);
    if (epilogue.activation != kIdentity) {
#pragma unroll
        for (float& total : totals) total = activate(epilogue.activation, total);
    }
    store_row(totals, result, row, column, valid, largest, epilogue.amax != nullptr);
}

template <Type wire>
DG_INLINE void add_piece(const Destination* destinations, const Sum& sum, int piece,
                         const Epilogue& epilogue, const Matrix& result) {
    constexpr int kCount = 16 / size_of(wire);
    using Sent = Vector<wire, kCount>;
    const u32 vectors = u32(sum.rows) * sum.vectors_per_row;
    const u32 end = min(vectors, u32(piece + 1) * sum.piece_vectors);
    u32 largest = 0;
#pragma unroll 1
    for (u32 first = u32(piece) * sum.piece_vectors + lane(); first < end;
         first += 32 * kVectorsPerLane) {
        float totals[kVectorsPerLane][kCount] = {};
        const u8* source = sum.first_source;
#pragma unroll 2
        for (int s = 0; s < sum.sources; ++s, source += sum.spacing) {
#pragma unroll
            for (int v = 0; v < kVectorsPerLane; ++v) {
                const uint4 bits =
                    __ldcg(reinterpret_cast<const uint4*>(source) + min(first + 32 * v, end - 1));
                const Sent terms{{bits.x, bits.y, bits.z, bits.w}};
#pragma unroll
                for (int i = 0; i < kCount; ++i) totals[v][i] += terms.get(i);
            }
        }
#pragma unroll 1
        for (int d = 0; d < sum.destinations; ++d) {
            u8* chunk = destinations[sum.first_destination + d].matrix.data;
#pragma unroll
            for (int v = 0; v < kVectorsPerLane; ++v)
                if (first + 32 * v < end)
                    reinterpret_cast<Sent*>(chunk)[first + 32 * v] = Sent::rounded(totals[v]);
        }
        if (sum.destinations > 0) continue;
#pragma unroll
        for (int v = 0; v < kVectorsPerLane; ++v) {
            const u32 index = first + 32 * v;
            const int row = index / sum.vectors_per_row;
            const int column = index % sum.vectors_per_row * kCount;
            if (index < end && column < sum.columns)
                write_totals(totals[v], epilogue, result, sum.row + row, sum.column + column,
                             sum.columns - column, largest);
        }
    }
    if (epilogue.amax) report_amax(epilogue.amax, largest);
}

// The first sum from `start` on with pieces left, looking at 32 at a time.
DG_INLINE int next_open_sum(const Tables& tables, int start) {
    for (; start < tables.sum_count; start += 32) {
        const Sum* sum = tables.sums + start + lane();
        const bool open = start + lane() < tables.sum_count &&
                          peek(tables.control->word(sum->claimed)) < sum->pieces;
        if (const u32 lanes = __ballot_sync(kWholeWarp, open)) return start + __ffs(lanes) - 1;
    }
    return tables.sum_count;
}

// Whole warps call this. `await(wait)` returns once that flag is up or `leave()` is true.
template <Type wire, class Await, class Leave>
DG_INLINE void work_on_sums(const Tables& tables, const Epilogue& epilogue, const Matrix& result,
                            Await await, Leave leave) {
    for (int index = next_open_sum(tables, 0); index < tables.sum_count;
         index = next_open_sum(tables, index + 1)) {
        const Sum& sum = tables.sums[index];
        for (int s = lane(); s < sum.waits; s += 32) await(tables.waits[sum.first_wait + s]);
        __syncwarp();
        u32 added = 0;
        bool leaving;
        while (!(leaving = __any_sync(kWholeWarp, leave()))) {
            u32 piece = 0;
            if (lane() == 0) piece = atomicAdd(tables.control->word(sum.claimed), 1);
            piece = uniform(piece);
            if (piece >= sum.pieces) break;
            add_piece<wire>(tables.destinations, sum, piece, epilogue, result);
            ++added;
        }
        __syncwarp();
        for (int d = lane(); added > 0 && d < sum.destinations; d += 32)
            count_written(tables.control, tables.destinations[sum.first_destination + d], added);
        if (leaving) return;
    }
}
