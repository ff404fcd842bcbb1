// A gather's way out when its chunks are small: spare warps copy them, with no copy engine to set
// up. They claim pieces from one queue, so the CTAs that run can do it without the others.
#pragma once
#include "flags.cuh"

DG_INLINE void push_piece(const Push& push, u32 piece) {
    constexpr int kInFlight = 4;
    const u32 end = min(push.vectors, (piece + 1) * push.piece_vectors);
#pragma unroll 1
    for (u32 first = piece * push.piece_vectors + lane(); first < end; first += 32 * kInFlight) {
        auto offset = [&](int i) {
            const u32 index = min(first + 32 * i, end - 1);
            return index / push.vectors_per_row * push.pitch + index % push.vectors_per_row * 16;
        };
        uint4 vectors[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            vectors[i] = __ldcg(reinterpret_cast<const uint4*>(push.source + offset(i)));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            if (first + 32 * i < end)
                *reinterpret_cast<uint4*>(push.target + offset(i)) = vectors[i];
    }
}

DG_INLINE void run_pusher(const Tables& tables) {
    if (tables.pushed_pieces == 0) return;
    for (const Push* push = tables.pushes;;) {
        u32 piece = 0;
        if (lane() == 0) piece = atomicAdd(tables.control->word(tables.claimed_pushes), 1);
        piece = uniform(piece);
        if (piece >= tables.pushed_pieces) return;
        while (piece >= push->first_piece + push->pieces) ++push;
        push_piece(*push, piece - push->first_piece);
        __syncwarp();
        if (lane() == 0) count_written(tables.control, *push, 1);
    }
}
