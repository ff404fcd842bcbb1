#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

// Split K: the owning warp adds its twins' accumulators to its own, through distributed shared
// memory. It adds pairwise, which gives the same bits whichever of them is the owner.
// `parity` alternates from tile to tile.
DG_INLINE void total_splits(Accumulators& accumulators, Shared& shared, int warp, ClusterCoord cta,
                            u32 parity) {
    constexpr int kQuads = kTileN / 8, kSpacing = kPartialBytes / 16;
    float4* inbox = shared.partials + warp / kSplits * (kSplits - 1) * kSpacing + lane();
    const int twin = cta.rank() % kSharers, owner = warp % kSplits;
    if (!cta.owns(warp)) {
        const u32 receiver = owner * kSharers + twin;
        const u32 target =
            in_cta(shared_address(inbox + (cta.split - (cta.split > owner)) * kSpacing), receiver);
        const u32 arrived = in_cta(shared.partials_arrived[warp].address(), receiver);
        shared.partials_read[warp].wait(parity ^ 1);
        acquire_from_cluster();
#pragma unroll
        for (int quad = 0; quad < kStrips * kQuads; ++quad)
            send_floats(target + quad * 512, &accumulators[quad / kQuads][quad % kQuads * 4],
                        arrived);
        return;
    }
    if (lane() == 0) shared.partials_arrived[warp].arrive_expecting((kSplits - 1) * kPartialBytes);
    shared.partials_arrived[warp].wait(parity);
    acquire_from_cluster();
    auto partial = [&](int distance, int quad) {
        const int other = owner ^ distance;
        return inbox[(other - (other > owner)) * kSpacing + quad * 32];
    };
#pragma unroll
    for (int quad = 0; quad < kStrips * kQuads; ++quad) {
        float* total = &accumulators[quad / kQuads][quad % kQuads * 4];
        // Or ptxas loads so far ahead that it spills.
        if (kSplits * kQuads > 64 && quad % 4 == 0) __syncwarp();
        const float4 near = partial(1, quad);
        total[0] += near.x, total[1] += near.y, total[2] += near.z, total[3] += near.w;
        if constexpr (kSplits == 4) {
            const float4 u = partial(2, quad), v = partial(3, quad);
            total[0] += u.x + v.x, total[1] += u.y + v.y;
            total[2] += u.z + v.z, total[3] += u.w + v.w;
        }
    }
    release_to_cluster();  // or the twins' next tile could overtake these loads
    __syncwarp();
    if (lane() < kSplits && lane() != owner)
        shared.partials_read[warp].arrive_in_cta(lane() * kSharers + twin);
}
