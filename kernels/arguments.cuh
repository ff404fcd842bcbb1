// What the host passes to the kernels. distgemm/cuda/arguments.py mirrors these structures, and
// every compilation asserts that the two agree.
#pragma once
#include "numbers.cuh"

constexpr int kMaxRanks = 128;
constexpr int kMaxPanels = 3;
constexpr int kMaxOutputs = kMaxPanels + 2;  // and what was gathered, and an amax

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Strides are in bytes. An absent matrix has no data.
struct Matrix {
    u8* data;
    i64 row_stride, column_stride, batch_stride;
    int rows, columns;
    Type type;

    DG_INLINE u8* at(int row, int column, int batch = 0) const {
        return data + row * row_stride + column * column_stride + batch * batch_stride;
    }
};

// A K-major operand's second map has boxes of the `last_rows` that whole boxes leave over.
struct Operand {
    TensorMap maps[2];
    int rows, last_rows;
};

enum Activation : int { kIdentity, kRelu, kGelu, kSilu, kGeluTanh, kRelu2 };

struct Epilogue {
    Matrix c;
    Matrix bias[kMaxPanels];
    u32* amax;  // if it is there, it is raised to the bits of the results' largest magnitude
    float alpha, beta;
    Activation activation;
    int pairwise, rounds_total;  // the sums between ranks continue the tree of leaves.cuh
};

// Where a rectangle of the product goes: part of a result, or a chunk in some rank's memory.
struct Destination {
    TensorMap map;
    Matrix matrix;
    int row, column;  // of the matrix's first element within the product
    int has_map;      // TMA cannot address every matrix
    int counter;      // a local word that counts finished parts
    u32 parts;        // at this count the flag rises
    u32* flag;
};

// A flag to wait for. The loader needs it from the `position`-th K block of its tile on.
struct Wait {
    int flag, sender, position;
};

// One CTA's tile. In a gather its K starts at `first_k_block`, and wraps round.
// `first` and `count` select its waits in a gather, its routes in a scatter.
struct ListedTile {
    int row, column, panel, first_k_block, first, count;
};

// Adds `sources` equally spaced chunks, and writes the total to its destinations or the result.
struct Sum {
    const u8* first_source;
    i64 spacing;
    int sources, first_wait, waits;
    int first_destination, destinations;
    int row, column, rows, columns;  // within the result
    int vectors_per_row;
    int pieces, piece_vectors;
    int claimed;  // a local word that hands out the pieces
    int copies;   // its one source goes into the result as it is, in whole vectors
};

// A chunk of the staged shard that the GEMM itself copies to a peer.
struct Push {
    const u8* source;
    u8* target;
    u32* flag;
    u32 pitch, vectors_per_row, vectors, piece_vectors;
    u32 first_piece, pieces;  // all chunks' pieces form one queue
    u32 parts;                // as in a Destination
    int counter;
};

// The start of each rank's peer-visible memory. Flags and counters follow it.
struct Control {
    u32 poisoned;  // sticky
    u32 round, plan, busy, blocks_done;
    int rank, size;
    u64 timeout;                    // nanoseconds
    u64* failure;                   // in host memory, which the ranks share if they can
    u64* running;                   // if a watchdog reads it: the round in progress, or 0
    Control* peers[kMaxRanks];      // null where a rank's memory is not mapped
    u64* announcements[kMaxRanks];  // this rank's `entered` pair at each peer
    u64 entered[kMaxRanks][2];      // plan << 32 | round, by the round's parity
    u32 headers[kMaxRanks][4];      // over NCCL: every rank's first four words, at a round's end

    DG_INLINE u32* word(int index) { return reinterpret_cast<u32*>(this + 1) + index; }
};

// A program, laid out for the device.
struct Tables {
    Control* control;
    const ListedTile* tiles;
    const Wait* waits;
    const int* routes;  // indices into `destinations`
    const Destination* destinations;
    const Sum* sums;
    const Push* pushes;
    int sum_count;
    u32 pushed_pieces;
    int claimed_pushes;  // a local word that hands out those pieces
};

struct GemmArguments {
    Operand a, b[kMaxPanels];
    Destination d[kMaxPanels];
    Epilogue epilogue;
    Tables tables;
    Matrix a_scale, d_scale;     // the latter of an FP8 result
    Matrix b_sides[kMaxPanels];  // each b's scales, or its sparse blocks
    const int* offsets;          // the end of each group, within `grouped_extent`
    int groups, grouped_extent;
    int skips_padding;       // then the rows beyond the last offset are not written
    u64 a_policy, b_policy;  // L2 eviction
    int k_blocks;
    int a_batched, b_batched;  // the latter has a bit for each b
    // The rest counts cluster tiles.
    int tiles, tile_rows, tile_columns;
    int panel_ends[kMaxPanels];
    int band;              // rows that are swept together
    int prefetched_steps;  // of b: in a gather while its first tile waits, else during the launch
    // With groups. The grouped dimension's i-th row is row `indices[i]` of `indexed`.
    Matrix indexed;
    const int* indices;
    const float* row_weights;  // multiply the result, after its activation
};

// Each operand is given the way round in which its rows are contiguous.
struct AmpereArguments {
    Matrix a, b[kMaxPanels], d[kMaxPanels];
    Epilogue epilogue;
    Tables tables;
    int depth, k_blocks;
    int is_plain;  // the epilogue does nothing

    int tiles, tile_rows, tile_columns, panel_ends[kMaxPanels], band;  // as in GemmArguments
};

struct BeginArguments {
    Control* control;
    Matrix shard, staged;          // of 16-byte elements
    Matrix scales, staged_scales;  // of an FP8 shard
    int rows_per_scale;
    u32 plan;
    int words;
};

struct WaitArguments {
    Control* control;
    const Wait* waits;
    int count;
};

struct AddArguments {
    Sum sum;  // with no waits or destinations
    Epilogue epilogue;
    Matrix result;
};

struct FinishArguments {
    Tables tables;
    Epilogue epilogue;
    Matrix outputs[kMaxOutputs];  // sums write the first
    WaitArguments arrivals;       // every flag that another rank raises in this round
    int nccl_ranks;               // over NCCL: how many `headers` it has gathered
};

constexpr int kMaxLowLatencyRanks = 16;

struct ExchangeArguments {
    Control* control;
    Epilogue epilogue;
    Matrix source, result;
    Matrix weight, normed, normed_scale;  // of an RMS norm, if there is one
    u8* inbox;
    u8* outboxes[kMaxLowLatencyRanks];  // this rank's part of each rank's inbox
    u64* announcements[kMaxLowLatencyRanks];
    int first_rows[kMaxLowLatencyRanks + 1];  // of each rank's block
    int rank, ranks, rows, row_vectors, row_pieces;
    u32 part_bytes, second_trip, half_bytes;
    int batches, batch_pieces, teams, team_blocks, team_warps;
    int has_gpu_to_itself, follows_own_gemm;
    u32 plan;
    float eps;
};

struct GatingArguments {
    const u8 *grad, *gate, *up;
    u8* joined;
    u32 vectors, vectors_per_row;  // of 16 bytes, in each input
};

struct QuantizeArguments {
    const u8* source;
    u8* values;
    float* scales;                                                 // contiguous along the rows
    u32 rows, vectors_per_row, segments_per_row, segment_vectors;  // a vector is 8 values
};

struct CastArguments {
    Matrix source, source_scales;
    Matrix values[2], scales[2];  // of the matrix, and of its transpose
    u32* largest;                 // the bits of the largest magnitude
    u64* fingerprint;
    const u64* last_fingerprint;  // if it is there: that of what `values` were cast from
    int part;                     // of those that share the fingerprint
};

struct SortArguments {
    const u8* indices;
    int *sorted, *order, *ends, *places, *tokens;
    int* counts;  // [chunks, experts + 1]
    int routes, experts, choices;
    int is_wide;  // whether the indices have 64 bits
};

struct RouteArguments {
    Matrix tokens, routes;
    const int* places;     // [tokens, choices]
    const float* weights;  // likewise, or none
    const u8* chosen;      // for each token, or none
    int choices;
};

struct RouteGradientArguments {
    Matrix grad, gate, up, joined;  // with a row for each route
    const int* places;
    const float* weights;
    float* of_weights;
};

// Something that a traced GEMM did. `first` and `second` are a tile's row and column, or a wait's
// flag and sender.
struct Span {
    u64 start, end;
    int block, warp, kind, first, second;
};
