// One configuration of the Ampere GEMM, from the macros that distgemm/gemms/ampere/config.py
// defines.
#pragma once
#include "flags.cuh"
#include "tile_order.cuh"

constexpr Role kRole = DG_ROLE;
constexpr Type kInput = DG_INPUT, kOutput = DG_OUTPUT;  // in a scatter, the type that is sent
constexpr bool kGated = DG_GATED;  // half of a tile's columns gate the other half
constexpr bool kKMajorA = DG_A_K_MAJOR, kKMajorB = DG_B_K_MAJOR;

constexpr int kTileM = DG_TILE_M, kTileN = DG_TILE_N, kTileK = 64;
constexpr int kHalves = kGated ? 2 : 1, kOutputColumns = kTileN / kHalves;
constexpr int kStages = DG_STAGES;

// Each warp multiplies 64 columns of b, which with a gate are 32 of each half.
constexpr int kThreads = DG_THREADS, kWarpsN = kTileN / 64, kWarpsM = kThreads / 32 / kWarpsN;
constexpr int kWarpRows = kTileM / kWarpsM, kWarpColumns = 64 / kHalves;
constexpr int kStrips = kWarpRows / 16;

// By strip of 16 rows and group of 8 columns. Lane l has two neighbours from column 2 * (l % 4) on,
// in row l / 4 and then in row l / 4 + 8.
using Accumulators = float[kStrips][8][4];

// A stage holds a and then b, each in lines of 128 bytes. K-major, a line is one row or column of
// the product. Otherwise each 64 of those form a box, which has a line for each K.
constexpr int kLineBytes = 128, kBoxBytes = kTileK * kLineBytes;
constexpr int kBytesOfA = kTileM * kLineBytes, kStageBytes = kBytesOfA + kTileN * kLineBytes;

static_assert(kStages >= 2 && kStages * kStageBytes == DG_SHARED_BYTES, "the host's size differs");
static_assert(kTileM % 64 == 0 && kOutputColumns % 64 == 0, "operands come in whole boxes");
static_assert(kWarpsM * kStrips * 16 == kTileM, "warps must cover the tile");

// Where, within the tile, this warp's part starts.
DG_INLINE int warp_row() { return threadIdx.x / 32 / kWarpsN * kWarpRows; }
DG_INLINE int warp_column() { return threadIdx.x / 32 % kWarpsN * kWarpColumns; }

// The same 16-byte vector of eight neighbouring lines lies in eight different groups of banks.
DG_INLINE u32 swizzled(u32 line, u32 vector) {
    return line * kLineBytes + (vector ^ line % 8) * 16;
}

struct Tile : ListedTile {
    int batch;
};
