// One GEMM configuration, from the macros that distgemm/gemms/hopper/config.py defines.
#pragma once
#include "fp8.cuh"
#include "tile_order.cuh"

enum Form { kDense, kScaled, kBlockScaled, kSparse };  // the scaled ones are FP8
enum Grouping { kUngrouped, kGroupsOfRows, kGroupsOfDepth };
enum Indexed { kUnindexed, kIndexedA, kIndexedB };  // see indexed.cuh

constexpr Role kRole = DG_ROLE;
constexpr Form kForm = Form(DG_FORM);
constexpr Grouping kGrouping = Grouping(DG_GROUPING);
constexpr Indexed kIndexed = Indexed(DG_INDEXED);
constexpr bool kWeighsRows = DG_WEIGHS_ROWS;
constexpr bool kHasScales = kForm == kScaled || kForm == kBlockScaled;
constexpr Type kOutput = DG_OUTPUT;  // in a scatter, the type that is sent
constexpr Activation kActivation = DG_ACTIVATION;
constexpr bool kGated = DG_GATED;  // half of a tile's columns gate the other half
constexpr bool kKeepsPreactivations = DG_KEEPS_PREACTIVATIONS;
constexpr bool kHasBias = DG_HAS_BIAS, kHasC = DG_HAS_C, kReportsAmax = DG_REPORTS_AMAX;
constexpr Type kCType = DG_C_TYPE;
constexpr int kQuantizedTo = DG_QUANTIZED_TO;  // an Fp8, to which kOutput is then scaled, or -1

constexpr int kTileM = DG_TILE_M, kTileN = DG_TILE_N;
constexpr int kTileK = kHasScales ? 128 : 64;  // 128 bytes
constexpr int kOutputColumns = kGated ? kTileN / 2 : kTileN;
constexpr int kStages = DG_STAGES;

// A cluster's CTAs form a grid that shares operands by multicast, once for each part of K.
constexpr int kClusterM = DG_CLUSTER_M, kClusterN = DG_CLUSTER_N, kSplits = DG_SPLITS;
constexpr int kSharers = kClusterM * kClusterN, kClusterSize = kSharers * kSplits;

// Consumer warpgroups work on a tile as one team, or take turns as two (ping-pong).
constexpr int kConsumers = DG_CONSUMERS, kTeams = DG_TEAMS;
constexpr int kTeamWarps = 4 * kConsumers / kTeams;
constexpr int kThreads = 128 * (kConsumers + 1);
constexpr int kProducerRegisters = DG_PRODUCER_REGISTERS;
constexpr int kConsumerRegisters = DG_CONSUMER_REGISTERS;

// Only wgmma's first operand can be sparse, so a sparse b makes it compute the transposed product.
// A team's warpgroups then divide the tile's columns instead of its rows.
constexpr bool kTransposed = kForm == kSparse;
constexpr int kColumnShares = kTransposed ? kTeamWarps / 4 : 1;

// The host may swap dense operands too, because tiles' columns come in steps of 8 and their rows
// only in steps of 64. The kernel then sees the transposed product, but for storing it.
constexpr bool kSwapped = DG_SWAPPED, kTransposesBoxes = kTransposed || kSwapped;

// With an invariant order, how many of its leaves the product has. See leaves.cuh.
constexpr int kLeaves = DG_LEAVES;
constexpr bool kRoundsLeaves = DG_ROUNDS_LEAVES;

// A warpgroup accumulates strips of 64 rows. Each warp stores 16 of them, in boxes of one swizzle
// width.
constexpr int kStrips = kTileM * kColumnShares / (16 * kTeamWarps);
constexpr int kStripColumns = kTileN / kColumnShares;
constexpr int kStoredColumns = kOutputColumns / kColumnShares;
constexpr int kBoxRowBytes = DG_BOX_ROW_BYTES, kBoxBytes = 16 * kBoxRowBytes;
constexpr int kBoxColumns = kBoxRowBytes / size_of(kOutput);
constexpr int kBoxesPerStrip = (kStoredColumns + kBoxColumns - 1) / kBoxColumns;
constexpr int kSlots = DG_SLOTS;  // boxes that each warp can have on their way out
constexpr int kHeldBoxes = DG_HOLDS_TILE ? kStrips * kBoxesPerStrip : 0;

using Accumulators = float[kStrips][kStripColumns / 2];

// FP8 is multiplied in pieces of a strip, whose partial sums must fit in registers too.
constexpr int kPieceColumns = DG_PIECE_COLUMNS;
constexpr int kColumnsPerScale = DG_COLUMNS_PER_SCALE;

// 64 columns and 64 K of a sparse b, as distgemm/spec/sparse.py lays them out.
constexpr int kSparseValueBytes = 4096, kSparseBlockBytes = kSparseValueBytes + 512;

// An operand's tile in one stage. K-major, it is `extent` rows of 128 bytes. Otherwise it is boxes
// of 64 K rows, each `row_bytes` wide.
template <int extent, bool k_major, int row_bytes>
struct OperandLayout {
    static constexpr int kExtent = extent, kRowBytes = row_bytes, kBytes = extent * 128;
    static constexpr bool kKMajor = k_major;
    static constexpr int kBoxExtent = row_bytes / 2, kBoxSpacing = kTileK * row_bytes;
};

using LayoutA = OperandLayout<kTileM, DG_A_K_MAJOR, 128>;
using LayoutB = OperandLayout<kTileN, DG_B_K_MAJOR, DG_B_ROW_BYTES>;
constexpr int kBytesOfB = kForm == kSparse ? kTileN / 64 * kSparseBlockBytes : LayoutB::kBytes;

static_assert(kStrips * 16 * kTeamWarps == kTileM * kColumnShares, "warps must cover the tile");
static_assert(kBoxColumns <= kStoredColumns && kStoredColumns % 8 == 0, "boxes must fit a strip");
static_assert(!kTransposed || (kSplits == 1 && kStoredColumns % 64 == 0),
              "four warps transpose 64 columns together");
static_assert(!kHasScales || kStrips == 1, "partial sums take the registers of a second strip");
static_assert(kGrouping == kUngrouped || (kTeams == 1 && kSplits == 1 && kRole == kLocal),
              "only the loader knows a group's tiles");
static_assert(kIndexed == kUnindexed || (kIndexed == kIndexedA ? kClusterN : kClusterM) == 1,
              "only TMA can multicast");
static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= 512, "setmaxnreg would hang");
static_assert(kTeams == 1 || (kSplits == 1 && kRole != kScatter),
              "split K and the sender need all consumers on one tile");
static_assert(kRole != kScatter || kHeldBoxes > 0 || kSlots == kStrips * kBoxesPerStrip,
              "a sent tile is held or staged whole, so that a busy link stalls no consumer");
static_assert(kTeamWarps % kSplits == 0, "each split totals as many warps");
static_assert(kLeaves == 1 || (kStrips == 1 && kTeams == 1 && kHeldBoxes == 0),
              "the tree's held sums take those registers");
static_assert(!kSwapped || (kSplits == 1 && kBoxRowBytes == 128 && kOutput != kFp32),
              "four warps transpose 64 rows together");

// Where, within the tile, a strip of a team's warp's warpgroup starts; and that warp's 16 rows.
DG_INLINE int first_row(int team_warp, int strip) {
    return ((kTransposed ? 0 : team_warp / 4) * kStrips + strip) * 64;
}

DG_INLINE int strip_row(int team_warp, int strip) {
    return first_row(team_warp, strip) + team_warp % 4 * 16;
}

DG_INLINE int first_column(int team_warp) {
    return kTransposed ? team_warp / 4 * kStoredColumns : 0;
}

// Where a box starts within its strip. Narrow boxes are slow, so the last may overlap its
// neighbour.
DG_INLINE int box_start(int box) { return min(box * kBoxColumns, kStoredColumns - kBoxColumns); }

// Which of the tile's columns of b lies behind a strip's `column`. The gate's come before up's.
DG_INLINE int tile_offset(int team_warp, int column) {
    const int skipped = kGated && column >= kStoredColumns ? kOutputColumns - kStoredColumns : 0;
    return first_column(team_warp) + skipped + column;
}
