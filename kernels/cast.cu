// Casts a matrix and its transpose to FP8 in one pass over memory. A block takes a tile of 128x128,
// and each thread a patch of 8x8, which it can read along either side. The results are padded to
// whole tiles, with zeros.
#include "arguments.cuh"
#include "fp8.cuh"

enum Scaling { kPerTensor, kPerLine, kPerTile };  // a line is a tile's row or column: 1x128

constexpr Scaling kScaling = Scaling(DG_SCALING);
constexpr Type kSource = DG_TYPE;
constexpr int kTile = 128, kPatch = 8, kPatches = kTile / kPatch, kThreads = kPatches * kPatches;
constexpr int kSize = kSource == kFp8 ? 1 : size_of(kSource), kWords = kPatch * kSize / 4;

// One row of a patch, as it lies in memory.
struct alignas(kSize == 1 ? 8 : 16) Run {
    u32 words[kWords];

    DG_INLINE float get(int i) const {
        if constexpr (kSource == kFp32) return __uint_as_float(words[i]);
        const u16 half = u16(words[i * kSize / 4] >> i * kSize / 2 % 2 * 16);
        if constexpr (kSource != kFp8) return widen<kSource>(half);
        const float2 pair = widen_pair<DG_FP8>(half);
        return i % 2 ? pair.y : pair.x;
    }
};

struct Patch {
    int x, y;                   // within the tile, in patches
    int tile_row, tile_column;  // in tiles
    Run runs[kPatch];
    float scales[kPatch];  // of an FP8 source's rows

    DG_INLINE Patch(const CastArguments& arguments) {
        const Matrix& source = arguments.source;
        const int across = (source.columns + kTile - 1) / kTile;
        x = threadIdx.x % kPatches, y = threadIdx.x / kPatches;
        tile_row = blockIdx.x / across, tile_column = blockIdx.x % across;
        const int top = tile_row * kTile + y * kPatch, left = tile_column * kTile + x * kPatch;
        const bool aligned = (u64(source.data) | source.row_stride) % alignof(Run) == 0;
        if (aligned && top + kPatch <= source.rows && left + kPatch <= source.columns) {
#pragma unroll
            for (int row = 0; row < kPatch; ++row)
                runs[row] = *reinterpret_cast<const Run*>(source.at(top + row, left));
        } else {
#pragma unroll
            for (int row = 0; row < kPatch; ++row)
                runs[row] = ragged_run(source.at(top + row, left),
                                       top + row < source.rows ? source.columns - left : 0);
        }
#pragma unroll
        for (int row = 0; kSource == kFp8 && row < kPatch; ++row)
            scales[row] =
                top + row < source.rows
                    ? load_element<kFp32>(arguments.source_scales.at(top + row, tile_column))
                    : 0;
    }

    static DG_INLINE Run ragged_run(const u8* start, int count) {
        Run run = {};
#pragma unroll
        for (int i = 0; i < kPatch; ++i) {
            if (i >= count) continue;
            const u32 bits = kSize == 1   ? start[i]
                             : kSize == 2 ? reinterpret_cast<const u16*>(start)[i]
                                          : reinterpret_cast<const u32*>(start)[i];
            run.words[i * kSize / 4] |= bits << i * kSize % 4 * 8;
        }
        return run;
    }

    // Side 0 is the matrix, and side 1 its transpose.
    DG_INLINE float at(int side, int line, int i) const {
        const int row = side ? i : line, column = side ? line : i;
        const float value = runs[row].get(column);
        return kSource == kFp8 ? __fmul_rn(value, scales[row]) : value;
    }

    DG_INLINE u32 largest_in_line(int side, int line) const {
        u32 largest = 0;
#pragma unroll
        for (int i = 0; i < kPatch; ++i) largest = max(largest, magnitude_bits(at(side, line, i)));
        return largest;
    }

    DG_INLINE u32 largest_in_tile() const {
        u32 largest = 0;
#pragma unroll
        for (int line = 0; line < kPatch; ++line) largest = max(largest, largest_in_line(0, line));
        return largest_in_team<kThreads>(largest);
    }

    // Where the scale of the tile's `line`-th line lies, or else the tile's own.
    DG_INLINE void store_scale(const Matrix& scales, int side, int line, float scale) const {
        const int down = side ? tile_column : tile_row, along = side ? tile_row : tile_column;
        const int row = kScaling == kPerLine ? down * kTile + line : down;
        if (scales.data) store_element<kFp32>(scales.at(row, along), scale);
    }

    DG_INLINE void store_run(const Matrix& values, int side, int line, uint2 bytes) const {
        const int down = side ? tile_column : tile_row, along = side ? tile_row : tile_column;
        u8* target = values.at(down * kTile + y * kPatch + line, along * kTile + x * kPatch);
        *reinterpret_cast<uint2*>(target) = bytes;
    }
};

// SplitMix64's finaliser, in which every bit of the input changes half of the output's.
DG_INLINE u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Raises `largest` to the source's largest magnitude, and adds a hash of it to any `fingerprint`.
extern "C" __global__ void __launch_bounds__(kThreads)
    distgemm_survey(const __grid_constant__ CastArguments arguments) {
    const Patch patch(arguments);
    const u32 largest = patch.largest_in_tile();
    if (threadIdx.x == 0) atomicMax(arguments.largest, largest);
    if (!arguments.fingerprint) return;

    u64 hash = mix((u64(arguments.part + 1) << 48) + u64(blockIdx.x) * kThreads + threadIdx.x);
#pragma unroll
    for (const Run& run : patch.runs)
#pragma unroll
        for (int i = 0; i < kWords; i += 2)
            hash = mix(hash ^ (u64(run.words[i + 1]) << 32 | run.words[i]));
#pragma unroll
    for (int step = 16; step > 0; step /= 2) hash += __shfl_xor_sync(0xffffffff, hash, step);
    __shared__ u64 of_warps[kThreads / 32];
    of_warps[threadIdx.x / 32] = hash;
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int warp = 1; warp < kThreads / 32; ++warp) hash += of_warps[warp];
    atomicAdd(arguments.fingerprint, hash);
}

// Each thread completes the scale of one of the tile's 256 lines.
DG_INLINE void scale_lines(const CastArguments& arguments, const Patch& patch,
                           Divisor (&divisors)[2][kTile]) {
    __shared__ __align__(16) u32 largest[2][kPatches][kTile + 4];  // padded against bank conflicts
#pragma unroll
    for (int line = 0; line < kPatch; ++line) {
        largest[0][patch.x][patch.y * kPatch + line] = patch.largest_in_line(0, line);
        largest[1][patch.y][patch.x * kPatch + line] = patch.largest_in_line(1, line);
    }
    __syncthreads();
    const int side = threadIdx.x / kTile, line = threadIdx.x % kTile;
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) bits = max(bits, largest[side][i][line]);
    const float scale = scale_for<DG_FP8>(bits);
    divisors[side][line] = Divisor::of(scale);
    patch.store_scale(arguments.scales[side], side, line, scale);
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    distgemm_cast(const __grid_constant__ CastArguments arguments) {
    if (arguments.last_fingerprint && *arguments.last_fingerprint == *arguments.fingerprint) return;
    const Patch patch(arguments);
    __shared__ Divisor of_lines[2][kTile];
    Divisor common;
    if constexpr (kScaling == kPerLine) {
        scale_lines(arguments, patch, of_lines);
    } else {
        const u32 largest = kScaling == kPerTensor ? *arguments.largest : patch.largest_in_tile();
        common = Divisor::of(scale_for<DG_FP8>(largest));
        if (threadIdx.x < 2 && (kScaling == kPerTile || blockIdx.x == 0))
            patch.store_scale(arguments.scales[threadIdx.x], threadIdx.x, 0, common.scale);
    }
    auto cast_line = [&](int side, int line) {
        const int first = (side ? patch.x : patch.y) * kPatch;
        const Divisor divisor = kScaling == kPerLine ? of_lines[side][first + line] : common;
        return pack_eight<DG_FP8>([&](int i) { return divisor.divide(patch.at(side, line, i)); });
    };
    if (arguments.values[0].data) {
#pragma unroll
        for (int line = 0; line < kPatch; ++line)
            patch.store_run(arguments.values[0], 0, line, cast_line(0, line));
    }
    if (!arguments.values[1].data) return;

    // Patches change places with their mirror images, so that a warp stores whole lines.
    __shared__ uint2 staged[kTile][kPatches];
#pragma unroll
    for (int line = 0; line < kPatch; ++line)
        staged[patch.x * kPatch + line][patch.x ^ patch.y] = cast_line(1, line);
    __syncthreads();
#pragma unroll
    for (int line = 0; line < kPatch; ++line)
        patch.store_run(arguments.values[1], 1, line,
                        staged[patch.y * kPatch + line][patch.x ^ patch.y]);
}
