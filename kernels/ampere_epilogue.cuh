// From a warp's accumulators to the result, or to a scatter's chunks. Eight rows at a time pass
// through shared memory, after which each lane has two runs of eight neighbouring elements.
#pragma once
#include "ampere_config.cuh"
#include "totals.cuh"

struct alignas(16) Staging {
    float rows[8][64 + 8];  // padded, so that the lanes' pairs fall into different banks
};

static_assert(kThreads / 32 * sizeof(Staging) <= kStageBytes, "the epilogue borrows one stage");

struct Run {
    float values[8];
    int row, column;  // in the product
};

struct TileWriter {
    const AmpereArguments& arguments;
    Staging& staging;
    u32 largest = 0;

    // Calls `use` with this lane's two runs, for each eight rows that overlap those from `top` to
    // `bottom`. With a gate, the runs are the gate's and up's. The loop is not unrolled, or the
    // epilogue's code would be many times the mainloop's.
    template <class Use>
    DG_INLINE void for_each_pass(const Accumulators& accumulators, const Tile& tile, int top,
                                 int bottom, Use use) const {
#pragma unroll 1
        for (int pass = 0; pass < 2 * kStrips; ++pass) {
            const int first_row = tile.row + warp_row() + 8 * pass;
            if (first_row >= bottom || first_row + 8 <= top) continue;
            __syncwarp();
#pragma unroll
            for (int each = 0; each < 2 * kStrips; ++each) {
                if (each != pass) continue;
#pragma unroll
                for (int group = 0; group < 8; ++group) {
                    const float* pair = accumulators[each / 2][group] + each % 2 * 2;
                    *reinterpret_cast<float2*>(
                        &staging.rows[lane() / 4][8 * group + lane() % 4 * 2]) = {pair[0], pair[1]};
                }
            }
            __syncwarp();
            Run runs[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int row = kGated ? lane() / 4 : lane() / 8 + 4 * i;
                const int column = 8 * lane() % kWarpColumns;
                const auto staged = *reinterpret_cast<const Vector<kFp32, 8>*>(
                    &staging.rows[row][column + (kGated ? 32 * i : 0)]);
#pragma unroll
                for (int j = 0; j < 8; ++j) runs[i].values[j] = staged.get(j);
                runs[i].row = first_row + row;
                runs[i].column = tile.column + warp_column() + column;
            }
            use(runs);
        }
    }

    // With its type known to the compiler.
    static DG_INLINE Matrix output_of(Matrix matrix, int batch) {
        matrix.data = matrix.at(0, 0, batch), matrix.type = kOutput;
        return matrix;
    }

    // Stores what lies within the matrix, whose first element is at `top` and `left`.
    DG_INLINE void store_unchanged(const Accumulators& accumulators, const Tile& tile,
                                   const Matrix& matrix, int top, int left) {
        for_each_pass(accumulators, tile, top, top + matrix.rows, [&](Run(&runs)[2]) {
#pragma unroll
            for (const Run& run : runs) {
                const int row = run.row - top, column = run.column - left;
                if (row < 0 || row >= matrix.rows || column <= -8 || column >= matrix.columns)
                    continue;
                if (column >= 0) {
                    store_row(run.values, matrix, row, column, matrix.columns - column, largest,
                              false);
                    continue;
                }
#pragma unroll
                for (int i = 1; i < 8; ++i)
                    if (column + i >= 0 && column + i < matrix.columns)
                        store_element<kOutput>(matrix.at(row, column + i), run.values[i]);
            }
        });
    }

    DG_INLINE void write_gated(Run& gate, Run& up, int batch) {
        const Epilogue& epilogue = arguments.epilogue;
        const int row = gate.row, column = gate.column, valid = arguments.d[0].columns - column;
        auto store = [&](int output, const Run& run, bool reports) {
            store_row(run.values, output_of(arguments.d[output], batch), row, column, valid,
                      largest, reports);
        };
        scale_and_add(gate.values, epilogue, epilogue.bias[0], row, column, valid);
        scale_and_add(up.values, epilogue, epilogue.bias[1], row, column, valid);
        if (arguments.d[1].data) store(1, gate, false), store(2, up, false);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            gate.values[i] = activate(epilogue.activation, gate.values[i]) * up.values[i];
        store(0, gate, epilogue.amax != nullptr);
    }

    DG_INLINE void write(const Accumulators& accumulators, const Tile& tile) {
        const Matrix result = output_of(arguments.d[tile.panel], tile.batch);
        if (!kGated && arguments.is_plain) return store_unchanged(accumulators, tile, result, 0, 0);
        Epilogue epilogue = arguments.epilogue;
        epilogue.bias[0] = arguments.epilogue.bias[tile.panel];
        epilogue.c.data = epilogue.c.at(0, 0, tile.batch);
        for_each_pass(accumulators, tile, 0, result.rows, [&](Run(&runs)[2]) {
            auto exists = [&](const Run& run) {
                return run.row < result.rows && run.column < result.columns;
            };
            if constexpr (kGated) {
                if (exists(runs[0])) write_gated(runs[0], runs[1], tile.batch);
            } else {
#pragma unroll
                for (Run& run : runs)
                    if (exists(run))
                        write_totals(run.values, epilogue, result, run.row, run.column,
                                     result.columns - run.column, largest);
            }
        });
    }

    // Stores the tile into its owners' memory, and counts it towards their flags.
    DG_INLINE void send(const Accumulators& accumulators, const Tile& tile) {
        const Tables& tables = arguments.tables;
        auto destination = [&](int route) -> const Destination& {
            return tables.destinations[tables.routes[tile.first + route]];
        };
#pragma unroll 1
        for (int route = 0; route < tile.count; ++route) {
            const Destination& target = destination(route);
            store_unchanged(accumulators, tile, output_of(target.matrix, 0), target.row,
                            target.column);
        }
        __syncthreads();
#pragma unroll 1
        for (int route = threadIdx.x; route < tile.count; route += kThreads)
            count_written(tables.control, destination(route), 1);
    }
};
