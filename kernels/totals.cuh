// From the ranks' partial sums to the result, a few neighbouring elements at a time.
#pragma once
#include "activations.cuh"
#include "flags.cuh"

// Adds `term(source, element)` of the first `sources`: in order, or pairwise within each four.
template <int most, int count, class Term>
DG_INLINE void add_terms(float (&totals)[count], int sources, bool pairwise, Term term) {
    if (pairwise) {
#pragma unroll
        for (int s = 0; s < most && s < sources; s += 4)
#pragma unroll
            for (int i = 0; i < count; ++i) {
                auto at = [&](int d) {
                    return s + d < min(most, sources) ? term(s + d, i) : -0.0f;
                };
                totals[i] += (at(0) + at(1)) + (at(2) + at(3));
            }
        return;
    }
#pragma unroll
    for (int s = 0; s < most && s < sources; ++s)
#pragma unroll
        for (int i = 0; i < count; ++i) totals[i] += term(s, i);
}

template <class Stored>
DG_INLINE bool is_vector(const Matrix& matrix, const u8* first, bool whole) {
    return whole && matrix.column_stride == size_of(matrix.type) &&
           u64(first) % alignof(Stored) == 0;
}

// Neighbouring elements of a row, of which the first `valid` exist.
template <int count>
DG_INLINE void load_row(float (&values)[count], const Matrix& matrix, int row, int column,
                        int valid) {
    with_type(matrix.type, [&](auto tag) {
        using Stored = Vector<tag.value, count>;
        const u8* element = matrix.at(row, column);
        if (is_vector<Stored>(matrix, element, valid >= count)) {
            const Stored vector = *reinterpret_cast<const Stored*>(element);
#pragma unroll
            for (int i = 0; i < count; ++i) values[i] = vector.get(i);
            return;
        }
#pragma unroll
        for (int i = 0; i < count; ++i, element += i < valid ? matrix.column_stride : 0)
            values[i] = load_element<tag.value>(element);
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
        if (is_vector<Stored>(matrix, first, valid >= count)) {
            *reinterpret_cast<Stored*>(first) = Stored::rounded(values);
        } else {
#pragma unroll
            for (int i = 0; i < count; ++i)
                if (i < valid)
                    store_element<tag.value>(first + i * matrix.column_stride, values[i]);
        }
    });
}

// The epilogue up to its activation, with the GEMM's own roundings.
template <int count>
DG_INLINE void scale_and_add(float (&totals)[count], const Epilogue& epilogue, const Matrix& bias,
                             int row, int column, int valid) {
    auto add = [&](const Matrix& term, float scale) {
        if (!term.data) return;
        float terms[count];
        load_row(terms, term, row, column, valid);
#pragma unroll
        for (int i = 0; i < count; ++i) totals[i] += scale * terms[i];
    };
#pragma unroll
    for (float& total : totals) {
        if (epilogue.rounds_total) total = widen<kBf16>(pack<kBf16>(total, 0));
        total = __fmul_rn(total, epilogue.alpha);
    }
    add(bias, 1);
    add(epilogue.c, epilogue.beta);
}

// Applies the epilogue to neighbouring totals, and stores them.
template <int count>
DG_INLINE void write_totals(float (&totals)[count], const Epilogue& epilogue, const Matrix& result,
                            int row, int column, int valid, u32& largest) {
    scale_and_add(totals, epilogue, epilogue.bias[0], row, column, valid);
    if (epilogue.activation != kIdentity) {
#pragma unroll
        for (float& total : totals) total = activate(epilogue.activation, total);
    }
    store_row(totals, result, row, column, valid, largest, epilogue.amax != nullptr);
}
