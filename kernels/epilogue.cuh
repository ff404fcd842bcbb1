// From a warp's accumulators to the result: activation(alpha * product + beta * c + bias).
//
//   accumulator i   its row in the strip    its column
//   usually         16 * warp + across(i)   along(i)
//   transposed      along(i % 32)           64 * (i / 32) + 16 * warp + across(i)
#pragma once
#include "activations.cuh"
#include "boxes.cuh"
#include "quantized_result.cuh"
#include "tiles.cuh"
#include "trace.cuh"

DG_INLINE int across(int i) { return lane() / 4 + 8 * (i / 2 % 2); }
DG_INLINE int along(int i) { return 8 * (i / 4) + 2 * (lane() % 4) + i % 2; }

DG_INLINE int transposed_column(int team_warp, int i) {
    return 64 * (i / 32) + 16 * (team_warp % 4) + across(i);
}

// A tile's bias, spread over the lanes so that it can be fetched early into few registers.
struct Bias {
    static constexpr int kCount = (kStripColumns + 31) / 32;
    float values[kCount];

    // All loads are issued before any is converted, or each would wait for the one before.
    DG_INLINE void fetch(const Epilogue& epilogue, const Tile& tile, int team_warp) {
        u32 bits[kCount];
        Type types[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const int own = kTransposed ? transposed_column(team_warp, i / 2 * 32 + i % 2 * 2)
                                        : 32 * i + lane();
            const int offset = tile_offset(team_warp, own),
                      half = kGated && offset >= kOutputColumns;
            const Matrix& bias = epilogue.bias[kGated ? half : tile.panel];
            const int column = tile.column + offset - half * kOutputColumns;
            types[i] = bias.type;
            bits[i] = load_bits(bias.at(0, column), bias.type, column < bias.columns);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = from_bits(bits[i], types[i]);
    }

    DG_INLINE void add_to(Accumulators& accumulators) const {
#pragma unroll
        for (int i = 0; i < kStripColumns / 2; ++i) {
            if (i / 2 % 2) continue;
            const float first = kTransposed
                                    ? values[i / 32 * 2]
                                    : __shfl_sync(kWholeWarp, values[i / 16], along(i % 16));
            const float second = kTransposed ? values[i / 32 * 2 + 1] : first;
#pragma unroll
            for (auto& strip : accumulators) strip[i] += first, strip[i + 2] += second;
        }
    }
};

// Those of a thread's two rows, such as a router gives its tokens.
struct RowWeights {
    float upper, lower;

    DG_INLINE void fetch(const GemmArguments& arguments, const Tile& tile, int team_warp) {
        const int row = tile.row + strip_row(team_warp, 0) + lane() / 4;
        upper = row < tile.end ? arguments.row_weights[row] : 0;
        lower = row + 8 < tile.end ? arguments.row_weights[row + 8] : 0;
    }

    DG_INLINE float times(int i, float value) const {
        return kWeighsRows ? value * (i / 2 % 2 ? lower : upper) : value;
    }
};

DG_INLINE void add_transposed_c(float (&strip)[kStripColumns / 2], const Epilogue& epilogue,
                                int top, const Tile& tile, int team_warp) {
    const Matrix& c = epilogue.c;
#pragma unroll
    for (int i = 0; i < kStripColumns / 2; ++i) {
        const int row = top + along(i % 32);
        const int column = tile.column + first_column(team_warp) + transposed_column(team_warp, i);
        if (row < c.rows && column < c.columns)
            strip[i] += epilogue.beta * load_element<kCType>(c.at(row, column));
    }
}

DG_INLINE void add_c(float (&strip)[kStripColumns / 2], const Epilogue& epilogue, int top,
                     const Tile& tile) {
    using Pair = Vector<kCType, 2>;
    const Matrix& c = epilogue.c;
    const int left = tile.column + lane() % 4 * 2;
    const bool in_pairs = tile.column + kTileN <= c.columns && c.column_stride == size_of(kCType) &&
                          (u64(c.data) | c.row_stride | c.batch_stride) % sizeof(Pair) == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = top + lane() / 4 + 8 * half;
        if (row >= c.rows) continue;
        const u8* source = c.at(row, left, tile.batch);
        float* values = strip + 2 * half;
        if (in_pairs) {
#pragma unroll
            for (int group = 0; group < kTileN / 8; ++group) {
                const Pair pair = reinterpret_cast<const Pair*>(source)[4 * group];
                values[4 * group] += epilogue.beta * pair.get(0);
                values[4 * group + 1] += epilogue.beta * pair.get(1);
            }
        } else {
#pragma unroll
            for (int i = 0; i < kTileN / 4; ++i) {
                if (left + i / 2 * 8 + i % 2 >= c.columns) break;
                values[i / 2 * 4 + i % 2] += epilogue.beta * load_element<kCType>(source);
                source += (i % 2 ? 7 : 1) * c.column_stride;
            }
        }
    }
}

// Each warp stores its own strips through a ring of slots, so the warps never wait for each other.
// Where registers allow, a finished tile waits in them, packed, and leaves a box at a time during
// the next tile's first steps: the tensor cores then idle only for the packing.
struct ResultWriter {
    const GemmArguments& arguments;
    Shared& shared;
    u8 (&slots)[kSlots][kBoxBytes];
    const int team_warp;
    const bool spoils;  // then every result is NaN
    SlotCursor cursor;
    bool holds_tile = false;
    u32 largest = 0;
    Tile held_tile;
    u32 held[kStrips][kStoredColumns / 4];

    template <class Stage>
    DG_INLINE void hand_to_sender(Stage stage) {
        if (cursor.starts_batch()) {
            const u64 start = trace_clock();
            shared.boxes_sent[cursor.batch()].wait(cursor.parity ^ 1);
            trace_wait(team_warp == 0 && lane() == 0, kWholeWarp, kAwaitingSender, start, 0, 0);
        }
        stage(slots[cursor.slot]);
        if (cursor.ends_batch()) {
            fence_async_shared();
            __syncwarp();
            if (lane() == 0) shared.boxes_staged[cursor.batch()].arrive();
        }
    }

    template <class Stage>
    DG_INLINE void store(int output, const Tile& tile, int strip, int box, Stage stage) {
        if (lane() == 0) wait_stores_read<kSlots - 1>();
        sync_stagers();
        stage(slots[cursor.slot]);
        fence_async_shared();
        sync_stagers();
        const Destination& destination = arguments.d[output];
        const int rows = kGrouping == kGroupsOfRows ? tile.end : destination.matrix.rows;
        const int column = tile.column + first_column(team_warp) + box_start(box);
        const int top =
            kSwapped ? column + team_warp % 4 * 16 : tile.row + strip_row(team_warp, strip);
        const int left = kSwapped ? tile.row + first_row(team_warp, strip) : column;
        store_box(destination, rows, slots[cursor.slot], top, left,
                  kGrouping == kGroupsOfRows ? 0 : tile.batch);
        if (lane() == 0) commit_stores();
        if (kReportsAmax && !(kGated && output > 0))
            largest = max(largest, largest_in_box(slots[cursor.slot], rows - top,
                                                  destination.matrix.columns - left));
    }

    template <class Stage>
    DG_INLINE void write_box(int output, const Tile& tile, int strip, int box, Stage stage) {
        if constexpr (kRole == kScatter)
            hand_to_sender(stage);
        else
            store(output, tile, strip, box, stage);
        cursor.advance();
    }

    DG_INLINE void write_held_box(int index) {
        const int strip = index / kBoxesPerStrip, box = index % kBoxesPerStrip;
        if (holds_tile)
            write_box(held_tile.panel, held_tile, strip, box, [&](u8* slot) {
                stage_pairs(slot, box, [&](int i) { return held[strip][i]; });
            });
    }

    template <class Value>
    DG_INLINE void write_strip(int output, const Tile& tile, int strip, Value value) {
        if constexpr (kQuantizedTo >= 0) {
            const int end = kGrouping == kGroupsOfRows ? tile.end : arguments.d[0].matrix.rows;
            write_quantized<Fp8(kQuantizedTo)>(arguments, tile.row + strip_row(team_warp, strip),
                                               end, tile.column, value);
        } else if constexpr (kHeldBoxes > 0) {
            holds_tile = true, held_tile = tile;
#pragma unroll
            for (int i = 0; i < kStoredColumns / 4; ++i)
                held[strip][i] = pack<kOutput>(value(2 * i), value(2 * i + 1));
        } else {
#pragma unroll
            for (int box = 0; box < kBoxesPerStrip; ++box)
                write_box(output, tile, strip, box, [&](u8* slot) { stage_box(slot, box, value); });
        }
    }

    DG_INLINE void finish() {
#pragma unroll
        for (int index = 0; index < kHeldBoxes; ++index) write_held_box(index);
        if constexpr (kReportsAmax) report_amax(arguments.epilogue.amax, largest);
        if (kRole != kScatter && lane() == 0) wait_stores_read<0>();
    }

    DG_INLINE void write(Accumulators& accumulators, const Bias& bias, const RowWeights& weights,
                         const Tile& tile) {
        const Epilogue& epilogue = arguments.epilogue;
        const float alpha = spoils ? __uint_as_float(0x7fffffff) : epilogue.alpha;
        if (kRole != kScatter && alpha != 1) {  // a scatter's epilogue follows its sums
#pragma unroll
            for (auto& strip : accumulators)
#pragma unroll
                for (float& value : strip) value = __fmul_rn(value, alpha);
        }
        if constexpr (kHasBias) bias.add_to(accumulators);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
            auto& values = accumulators[strip];
            auto write_to = [&](int output, auto value) {
                write_strip(output, tile, strip, value);
            };
            if constexpr (kHasC && kTransposed)
                add_transposed_c(values, epilogue, tile.row + 64 * strip, tile, team_warp);
            else if constexpr (kHasC)
                add_c(values, epilogue, tile.row + strip_row(team_warp, strip), tile);
            if constexpr (kGated) {
                auto gate = [&](int i) { return values[i]; };
                auto up = [&](int i) { return values[kStripColumns / 4 + i]; };
                if constexpr (kKeepsPreactivations) write_to(1, gate), write_to(2, up);
                write_to(0, [&](int i) {
                    return weights.times(i, activate(kActivation, gate(i)) * up(i));
                });
            } else {
                write_to(tile.panel,
                         [&](int i) { return weights.times(i, activate(kActivation, values[i])); });
            }
        }
    }
};
