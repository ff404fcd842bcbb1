// Hopper's barriers, clusters and bulk copies. Shared memory goes by 32-bit addresses.
#pragma once
#include "arguments.cuh"

DG_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DG_INLINE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// The same shared address in another CTA of the cluster.
DG_INLINE u32 in_cta(u32 address, u32 rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

DG_INLINE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of a converged warp. Unlike `lane == 0`, it keeps ptxas on the uniform path.
DG_INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

template <int count>
DG_INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
DG_INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

struct Barrier {
    u64 state;

    DG_INLINE u32 address() const { return shared_address(this); }

    DG_INLINE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }

    DG_INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    DG_INLINE void arrive_in_cta(u32 rank) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(address(), rank))
                     : "memory");
    }

    DG_INLINE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                     "r"(bytes)
                     : "memory");
    }

    // The phase then also waits for that many bytes of bulk copies. Call it before arriving.
    DG_INLINE void expect(u32 bytes) {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                     : "memory");
    }

    // The same for this thread's asynchronous words.
    DG_INLINE void expect_words() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }

    // Arrives once this thread's asynchronous words and vectors have landed.
    DG_INLINE void arrive_after_words() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                     : "memory");
    }

    // Returns once the phase of that parity is complete. On a new barrier, parity 1 is.
    DG_INLINE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; again:\n"
            "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "@!done bra again; }" ::"r"(address()),
            "r"(parity)
            : "memory");
    }
};

DG_INLINE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier orders accesses only within its CTA. With these before the arrival and after the wait,
// it does so for the cluster's shared memory, without the cost of flushing global accesses.
DG_INLINE void release_to_cluster() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

DG_INLINE void acquire_from_cluster() {
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// Orders ordinary accesses against TMA's.
DG_INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DG_INLINE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DG_INLINE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Needed before the use of a map that lies in global memory.
DG_INLINE void acquire_map(const TensorMap& map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

struct Coordinates {
    int inner, outer, batch;
};

// A multicast lands, and counts its bytes, at the same addresses in each of `ctas`.
template <bool multicast>
DG_INLINE void tma_load(u32 target, const TensorMap& map, Coordinates at, Barrier& arrived,
                        u64 policy, u16 ctas, bool wanted) {
#define DG_LOAD                                 \
    "{ .reg .pred p; setp.ne.b32 p, %8, 0; @p " \
    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define DG_OPERANDS                                                                              \
    "r"(target), "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(arrived.address()), \
        "l"(policy), "h"(ctas), "r"(int(wanted))
    if constexpr (multicast)
        asm volatile(DG_LOAD
                     ".multicast::cluster.L2::cache_hint"
                     " [%0], [%1, {%2, %3, %4}], [%5], %7, %6; }" ::DG_OPERANDS
                     : "memory");
    else
        asm volatile(DG_LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6; }" ::DG_OPERANDS
                     : "memory");
#undef DG_LOAD
#undef DG_OPERANDS
}

// The same for contiguous bytes.
template <bool multicast>
DG_INLINE void bulk_load(u32 target, const u8* source, u32 bytes, Barrier& arrived, u64 policy,
                         u16 ctas) {
#define DG_LOAD "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define DG_OPERANDS \
    "r"(target), "l"(source), "r"(bytes), "r"(arrived.address()), "l"(policy), "h"(ctas)
    if constexpr (multicast)
        asm volatile(
            DG_LOAD ".multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], %5, %4;" ::DG_OPERANDS
            : "memory");
    else
        asm volatile(DG_LOAD ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::DG_OPERANDS : "memory");
#undef DG_LOAD
#undef DG_OPERANDS
}

DG_INLINE void load_word_async(void* target, const u8* source, bool zero_instead) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(zero_instead ? 0 : 4)
                 : "memory");
}

// Of 16 bytes. L2 fetches the next K block along with it.
DG_INLINE void load_vector_async(u32 target, const u8* source, bool zero_instead) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(target),
        "l"(source), "r"(int(zero_instead))
        : "memory");
}

DG_INLINE void wait_for_async_loads() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DG_INLINE void tma_prefetch(const TensorMap& map, Coordinates at) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(at.inner), "r"(at.outer), "r"(at.batch)
                 : "memory");
}

DG_INLINE void tma_store(const TensorMap& map, Coordinates at, u32 source) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(source)
        : "memory");
}

DG_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// All but the latest `pending` groups have left shared memory. They may not have landed.
template <int pending>
DG_INLINE void wait_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

DG_INLINE void wait_stores_landed() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

template <bool transposed>
DG_INLINE void store_matrices(u32 target, const u32 (&words)[4]) {
#define DG_STORE(mode)                                                      \
    asm volatile("stmatrix.sync.aligned.x4.m8n8" mode                       \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),       \
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
                 : "memory")
    if constexpr (transposed)
        DG_STORE(".trans");
    else
        DG_STORE("");
#undef DG_STORE
}

DG_INLINE void sync_warpgroup() {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

// Writes four floats into another CTA and counts their bytes on its barrier.
DG_INLINE void send_floats(u32 target, const float* values, u32 barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
        : "memory");
}
