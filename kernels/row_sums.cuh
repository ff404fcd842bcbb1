// Adds up a number from every warp of a team, which is a block or a cluster of them.
#pragma once
#include "flags.cuh"
#if __CUDA_ARCH__ >= 900
#include "ptx.cuh"
#endif

DG_INLINE float warp_sum(float value) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
    return value;
}

// Two buffers take turns: a warp can be one sum ahead of another, but not two.
struct TeamSums {
    float parts[2][32];
#if __CUDA_ARCH__ >= 900
    Barrier complete[2];
#endif

    // All threads of the team call this.
    DG_INLINE void init(int blocks) {
#if __CUDA_ARCH__ >= 900
        if (blocks == 1) return;
        if (threadIdx.x == 0) complete[0].init(1), complete[1].init(1), fence_barrier_init();
        __syncthreads();
        cluster_sync();
#endif
    }

    // The team has at most 32 warps that call this, `warps` in each block. All get the same bits.
    DG_INLINE float sum(float value, int turn, int blocks, int warps, int team_warp) {
        float (&own)[32] = parts[turn % 2];
        value = warp_sum(value);
        if (blocks == 1) {
            if (lane() == 0) own[team_warp] = value;
            asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory");
        } else {
#if __CUDA_ARCH__ >= 900
            // A cluster's own barrier would first wait for every store to global memory.
            Barrier& barrier = complete[turn % 2];
            if (threadIdx.x == 0) barrier.arrive_expecting(4 * blocks * warps);
            if (lane() < blocks)
                asm volatile(
                    "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::
                        "r"(in_cta(shared_address(&own[team_warp]), lane())),
                    "f"(value), "r"(in_cta(barrier.address(), lane()))
                    : "memory");
            barrier.wait(turn / 2 % 2);
#endif
        }
        return warp_sum(lane() < blocks * warps ? own[lane()] : 0);
    }
};
