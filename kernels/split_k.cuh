#pragma once
#include "flags.cuh"
#include "pipeline.cuh"

// Split K: the owning warp adds its twins' accumulators to its own, in a fixed order, through
// distributed shared memory. `parity` alternates from tile to tile.
DG_INLINE void total_splits(Accumulators& accumulators, Shared& shared, int warp, Seat seat,
                            u32 parity) {
    constexpr int kQuads = kTileN / 8, kSpacing = kPartialBytes / 16;
    float4* inbox = shared.partials + warp / kSplits * (kSplits - 1) * kSpacing + lane();
    const int twin = seat.rank() % kSharers, owner = warp % kSplits;
    if (!seat.owns(warp)) {
        const u32 cta = owner * kSharers + twin;
        const u32 target =
            in_cta(shared_address(inbox + (seat.split - (seat.split > owner)) * kSpacing), cta);
        const u32 arrived = in_cta(shared.partials_arrived[warp].address(), cta);
        shared.partials_read[warp].wait(parity ^ 1);
#pragma unroll
        for (int quad = 0; quad < kStrips * kQuads; ++quad)
            send_floats(target + quad * 512, &accumulators[quad / kQuads][quad % kQuads * 4],
                        arrived);
        return;
    }
    if (lane() == 0) shared.partials_arrived[warp].arrive_expecting((kSplits - 1) * kPartialBytes);
    shared.partials_arrived[warp].wait(parity);
#pragma unroll 1
    for (int other = 0; other < kSplits - 1; ++other) {
#pragma unroll
        for (int quad = 0; quad < kStrips * kQuads; ++quad) {
            const float4 partial = inbox[other * kSpacing + quad * 32];
            float* total = &accumulators[quad / kQuads][quad % kQuads * 4];
            total[0] += partial.x, total[1] += partial.y, total[2] += partial.z,
                total[3] += partial.w;
        }
    }
    __syncwarp();
    if (lane() < kSplits && lane() != owner)
        shared.partials_read[warp].arrive_in_cta(lane() * kSharers + twin);
}
