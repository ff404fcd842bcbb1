// Shared memory, and the barriers between a CTA's warps.
//
//   barrier            signalled by                      awaited by
//   stage_filled       TMA, any scales or indexed rows   consumers
//   stage_emptied      consumers of all sharing CTAs     loader
//   scales_filled      a tile's scales                   consumers
//   scales_emptied     consumers                         the warp that loads scales
//   turn_granted       the other team                    a ping-pong team
//   partials_arrived   the warp's twins in other CTAs    the warp that owns a strip (split K)
//   partials_read      the owning warp                   its twins
//   boxes_staged       consumers                         sender (scatter)
//   boxes_sent         sender                            consumers
#pragma once
#include "config.cuh"
#include "ptx.cuh"

constexpr int kOwnedWarps = (kTeamWarps + kSplits - 1) / kSplits;
constexpr int kPartialBytes = 32 * sizeof(Accumulators);

// A sender gets a held tile box by box, and any other at once.
constexpr int kSlotsPerBatch = kHeldBoxes > 0 ? 1 : kSlots;
constexpr int kBatches = kRole == kScatter ? kSlots / kSlotsPerBatch : 1;

struct Stage {
    alignas(1024) u8 a[LayoutA::kBytes];
    alignas(1024) u8 b[kBytesOfB];
};

// Where a tile's output goes.
struct alignas(16) Tile {
    int row, column, panel;
    union {
        int batch;
        int end;  // for the consumers of a group of rows: where that group ends
    };
};

// A tile's, or if they come in blocks, one stage's.
struct alignas(16) Scales {
    float rows[kHasScales ? kTileM : 1];
    float columns[kHasScales ? kTileN / kColumnsPerScale : 1];
};

struct Shared {
    Stage stages[kStages];
    u8 boxes[4 * kConsumers][kSlots][kBoxBytes];
    float4 partials[kOwnedWarps * (kSplits - 1) * kPartialBytes / 16 + 1];  // never empty
    Tile tiles[kStages];  // arrives with the tile's last stage
    int steps[kStages];   // with groups: arrives with a tile's first stage, or is 0 after the last
    Scales scales[kForm == kBlockScaled ? kStages : 1];
    Barrier scales_filled, scales_emptied;
    Barrier stage_filled[kStages], stage_emptied[kStages];
    Barrier turn_granted[kTeams], boxes_staged[kBatches], boxes_sent[kBatches];
    Barrier partials_arrived[kTeamWarps], partials_read[kTeamWarps];
    PendingWaits pending;
    volatile u32 all_loaded;

    DG_INLINE void init() {
        constexpr int kCopyingWarps = (kForm == kBlockScaled) + 2 * (kIndexed != kUnindexed);
        for (Barrier& barrier : stage_filled) barrier.init(1 + 32 * kCopyingWarps);
        for (Barrier& barrier : stage_emptied) barrier.init(kTeamWarps * kSharers);
        for (int team = 0; kTeams > 1 && team < kTeams; ++team) turn_granted[team].init(kTeamWarps);
        for (int batch = 0; kRole == kScatter && batch < kBatches; ++batch) {
            boxes_staged[batch].init(kOwnedWarps);
            boxes_sent[batch].init(1);
        }
        for (int warp = 0; kSplits > 1 && warp < kTeamWarps; ++warp) {
            partials_arrived[warp].init(1);
            partials_read[warp].init(1);
        }
        if constexpr (kForm == kScaled) scales_filled.init(32), scales_emptied.init(kTeamWarps);
        pending.passed = 0, all_loaded = 0;
        fence_barrier_init();
    }
};

static_assert(sizeof(Shared) <= DG_SHARED_BYTES, "the host sized shared memory differently");

// A place in the ring of stages.
struct Cursor {
    u32 stage = 0, parity = 0;

    DG_INLINE void advance() {
        if (++stage == kStages) stage = 0, parity ^= 1;
    }

    DG_INLINE void skip(u32 steps) {
        parity ^= (stage + steps) / kStages % 2;
        stage = (stage + steps) % kStages;
    }
};

// A place in a warp's ring of slots.
struct SlotCursor {
    u32 slot = 0, parity = 0;

    DG_INLINE bool starts_batch() const { return slot % kSlotsPerBatch == 0; }
    DG_INLINE bool ends_batch() const { return (slot + 1) % kSlotsPerBatch == 0; }
    DG_INLINE int batch() const { return slot / kSlotsPerBatch; }

    DG_INLINE void advance() {
        if (++slot == kSlots) slot = 0, parity ^= 1;
    }
};

// This CTA's place in its cluster.
struct ClusterCoord {
    int m, n, split;

    static DG_INLINE ClusterCoord mine() {
        const int rank = kClusterSize > 1 ? cluster_rank() : 0;
        return {rank % kClusterM, rank / kClusterM % kClusterN, kSplits > 1 ? rank / kSharers : 0};
    }

    DG_INLINE int rank() const { return split * kSharers + n * kClusterM + m; }

    // With split K, each warp's strips are totalled and stored by one CTA.
    DG_INLINE bool owns(int team_warp) const { return team_warp % kSplits == split; }
};
