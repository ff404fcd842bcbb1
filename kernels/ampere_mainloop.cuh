// The Ampere GEMM's ring of stages. Every thread both copies and multiplies.
#pragma once
#include "ampere_config.cuh"
#include "ampere_ptx.cuh"

// A thread's share of one operand's tile: the same vector of every `kLinesPerCopy`-th line. The
// matrix's rows are contiguous. What lies beyond K becomes zeros. What lies beyond the other extent
// is left as it is, because it reaches no element of the result.
template <int extent, bool k_major>
struct OperandCopier {
    static constexpr int kLinesPerCopy = kThreads / 8, kCopies = extent / kLinesPerCopy;
    const u8* start;
    i64 pitch;
    int remaining;  // of the extent, from this thread's first element on

    static DG_INLINE int line() { return threadIdx.x / 8; }
    static DG_INLINE int element() { return threadIdx.x % 8 * 8; }

    DG_INLINE void aim(const Matrix& matrix, int first, int batch) {
        const int row = k_major ? first + line() : line();
        const int column = k_major ? element() : first + element();
        pitch = matrix.row_stride;
        start = matrix.data + batch * matrix.batch_stride + row * pitch + 2ll * column;
        remaining = k_major ? matrix.rows - row : matrix.columns - column;
    }

    template <bool ragged>
    DG_INLINE void copy(int index, u32 target, int k, int depth, bool wanted) const {
        const int lines = index * kLinesPerCopy, box = lines / kTileK, row = k + lines % kTileK;
        const u8* source =
            k_major ? start + 2ll * k + lines * pitch : start + row * pitch + box * kLineBytes;
        const int elements =
            k_major ? max(0, min(8, depth - k - element())) : 8 * (row + line() < depth);
        copy_async(target + swizzled(line(), threadIdx.x % 8) + lines * kLineBytes, source,
                   ragged ? 2 * elements : 16, wanted && (k_major ? lines : 64 * box) < remaining);
    }
};

// A warp's operands for 16 K.
struct Fragments {
    u32 a[kStrips][4], b[4][4];

    // Loads 16 rows or columns, which start `offset` behind the warp's `first`. The four matrices
    // go down and then along K for a, and along K and then across for b, as mma takes them.
    template <bool k_major, bool is_a>
    static DG_INLINE void load(u32 (&words)[4], u32 operand, int first, int offset, int slice) {
        const int low = lane() / 8 % 2, high = lane() / 16;
        const int outer = first + 8 * (is_a ? low : high), k = 8 * (is_a ? high : low);
        // Written so that the compiler can keep a few places in registers, and add constants to
        // them.
        const int inner = outer + offset % 64, box = inner / 64 + offset / 64;
        const u32 place =
            k_major ? swizzled(outer + lane() % 8, k / 8 + 2 * slice) + offset * kLineBytes
                    : swizzled(k + lane() % 8, inner % 64 / 8) + box * kBoxBytes +
                          16 * slice * kLineBytes;
        load_matrices<!k_major>(words, operand + place);
    }

    DG_INLINE void load(u32 stage, int slice) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
            load<kKMajorA, true>(a[strip], stage, warp_row(), 16 * strip, slice);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const int offset = 16 * pair / kWarpColumns * kOutputColumns + 16 * pair % kWarpColumns;
            load<kKMajorB, false>(b[pair], stage + kBytesOfA, warp_column(), offset, slice);
        }
    }

    // Back and forth, so that neighbouring instructions share an operand.
    DG_INLINE void multiply_into(Accumulators& accumulators) const {
#pragma unroll
        for (int group = 0; group < 8; ++group)
#pragma unroll
            for (int turn = 0; turn < kStrips; ++turn) {
                const int strip = group % 2 ? kStrips - 1 - turn : turn;
                const u32* words = b[group / 2] + group % 2 * 2;
                multiply_add<kInput>(accumulators[strip][group], a[strip], words[0], words[1]);
            }
    }
};

// The copies run `kStages - 1` blocks of K ahead. Each block is one group of copies, which is empty
// beyond the tile's last.
struct Mainloop {
    static constexpr int kSlices = kTileK / 16;
    // A block's copies are spread over the slices, unless this very step will wait for them.
    static constexpr int kParts = kStages == 2 ? 1 : kSlices - 1;
    const AmpereArguments& arguments;
    const u32 stages;
    ChunkGate gate;
    OperandCopier<kTileM, kKMajorA> a;
    OperandCopier<kOutputColumns, kKMajorB> b[kHalves];
    int first_block;

    // Every tile adds K in the same order, which in a gather wraps round.
    DG_INLINE int k_at(int position) const {
        if constexpr (kRole != kGather) return position * kTileK;
        const int block = first_block + position;
        return (block < arguments.k_blocks ? block : block - arguments.k_blocks) * kTileK;
    }

    // A `ragged` block reaches beyond K. Only that kind pays for counting its bytes.
    template <bool ragged>
    DG_INLINE bool has_block(int position) const {
        return position < arguments.k_blocks &&
               (k_at(position) + kTileK > arguments.depth) == ragged;
    }

    // Does nothing for a block of the other kind. Each operand's copies are spread over the parts.
    template <bool ragged>
    DG_INLINE void copy_part(int part, u32 stage, int position) const {
        auto copy = [&](const auto& copier, u32 target) {
#pragma unroll
            for (int index = 0; index < copier.kCopies; ++index)
                if (index % kParts == part)
                    copier.template copy<ragged>(index, target, k_at(position), arguments.depth,
                                                 has_block<ragged>(position));
        };
        copy(a, stage);
        copy(b[0], stage + kBytesOfA);
        if constexpr (kGated) copy(b[kHalves - 1], stage + kBytesOfA + kOutputColumns * kLineBytes);
    }

    // What few blocks need: to wait for a gather's chunks, and the copies of a ragged one.
    DG_INLINE void open_block(u32 stage, int position) {
        if constexpr (kRole == kGather)
            gate.reach(position, [&](const Wait& wait) {
                if (threadIdx.x == 0) wait_for_flag(arguments.tables.control, wait);
                __syncthreads();
            });
        if (__builtin_expect(has_block<true>(position), 0)) {
#pragma unroll
            for (int part = 0; part < kParts; ++part) copy_part<true>(part, stage, position);
        }
    }

    // Starts to fill all stages but the last.
    DG_INLINE void start(const Tile& tile) {
        a.aim(arguments.a, tile.row, tile.batch);
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
            b[half].aim(arguments.b[kGated ? half : tile.panel], tile.column, tile.batch);
        if constexpr (kRole == kGather) first_block = tile.first_k_block, gate.start(tile);
#pragma unroll 1
        for (int position = 0; position < kStages - 1; ++position) {
            const u32 stage = stages + position * kStageBytes;
            open_block(stage, position);
#pragma unroll
            for (int part = 0; part < kParts; ++part) copy_part<false>(part, stage, position);
            commit_copies();
        }
    }

    // A step's one barrier comes before its last slice, which is in registers by then. It says that
    // the next stage has landed and that this one is free. So on return no warp needs any stage.
    DG_INLINE void multiply(Accumulators& accumulators) {
        u32 read = stages, written = stages + (kStages - 1) * kStageBytes;
        Fragments fragments[2];
        wait_for_copies<kStages - 2>();
        __syncthreads();
        fragments[0].load(read, 0);
#pragma unroll 1
        for (int step = 0; step < arguments.k_blocks; ++step) {
            open_block(written, step + kStages - 1);
#pragma unroll
            for (int slice = 0; slice < kSlices; ++slice) {
                if (slice == kSlices - 1) {
                    commit_copies();
                    wait_for_copies<kStages - 2>();
                    __syncthreads();
                    written = read;
                    read =
                        read == stages + (kStages - 1) * kStageBytes ? stages : read + kStageBytes;
                }
                // After the last step this loads what nothing uses, which is cheaper than a branch.
                fragments[(slice + 1) % 2].load(read, (slice + 1) % kSlices);
                if (slice < kParts) copy_part<false>(slice, written, step + kStages - 1);
                fragments[slice % 2].multiply_into(accumulators);
            }
        }
    }
};
