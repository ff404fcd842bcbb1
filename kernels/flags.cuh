// Waiting for other kernels and other ranks: flags, deadlines and poison.
#pragma once
#include "arguments.cuh"

constexpr u32 kWholeWarp = 0xffffffff;

DG_INLINE int lane() { return threadIdx.x % 32; }

// The same in all lanes, and the compiler knows it.
DG_INLINE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// A whole warp raises `*amax` to the largest of its lanes' magnitudes.
DG_INLINE void report_amax(u32* amax, u32 bits) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2)
        bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, step));
    if (lane() == 0 && bits > 0) atomicMax(amax, bits);
}

// Programmatic dependent launch: the next kernel may start up once a thread of every block has
// called this or left. It then holds its SMs, which a late peer's kernels or NCCL's may need, so a
// block that waits for a peer calls this only after its last wait.
DG_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DG_INLINE void follow_previous_kernel(bool waits_for_peers) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if (!waits_for_peers) admit_next_kernel();
}

DG_INLINE u32 peek(const u32* address) {
    u32 value;
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

DG_INLINE u64 peek(const u64* address) {
    u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

// Makes visible what was written before the value that it finds, or that `peek` has just seen.
DG_INLINE u32 acquire(const u32* address) {
    u32 value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

DG_INLINE void post(u32* address, u32 value) {
    asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

DG_INLINE void post(u64* address, u64 value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DG_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

DG_INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// As in distgemm/comm/failure.py, which also unpacks the word.
enum Cause : u32 { kTimedOut = 1, kPlansDiffer = 2, kRoundsOverlap = 3 };

// Every rank is poisoned before this thread can go on to raise a flag over incomplete data.
DG_INLINE void give_up(Control* control, Cause cause, int culprit) {
    if (peek(control->failure) == 0)
        post(control->failure,
             u64(peek(&control->plan)) << 32 | cause << 24 | control->rank << 12 | culprit);
    fence_system();
#pragma unroll 1
    for (int peer = 0; peer < control->size; ++peer)
        if (control->peers[peer]) post(&control->peers[peer]->poisoned, 1u);
    fence_system();
}

// Returns false if the group failed first.
template <class Ready>
DG_INLINE bool wait_until(Control* control, int sender, Ready ready) {
    constexpr u64 kHostPollInterval = 1'000'000;  // the host's word is a PCIe round trip away
    if (ready()) return true;
    const u64 start = nanoseconds();
    for (u64 next_check = kHostPollInterval;;) {
        const u32 poisoned = peek(&control->poisoned);
        if (ready()) return true;
        bool failed = poisoned;
        if (nanoseconds() - start > next_check) {
            failed |= next_check > control->timeout || peek(control->failure) != 0;
            next_check += kHostPollInterval;
        }
        if (failed) {
            give_up(control, kTimedOut, sender);  // whoever poisoned this rank may not be done yet
            return false;
        }
        __nanosleep(100);  // flat-out polling slows the copies down
    }
}

DG_INLINE u64 announcement(u32 plan, u32 round) { return u64(plan) << 32 | round; }

// Waits until a peer has announced the round. Returns whether it did, and with the same plan.
DG_INLINE bool hear(Control* control, int peer, u32 plan, u32 round) {
    const u64* entered = &control->entered[peer][round % 2];
    u64 seen;
    if (!wait_until(control, peer, [&] { return u32(seen = peek(entered)) == round; }))
        return false;
    if (seen >> 32 == plan) return true;
    post(&control->plan, plan);  // which another block may not have done yet
    give_up(control, kPlansDiffer, peer);
    return false;
}

DG_INLINE void wait_for_flag(Control* control, const Wait& wait) {
    const u32* flag = control->word(wait.flag);
    if (acquire(flag) != 0) return;  // mostly it is up, and this saves a trip to L2
    if (wait_until(control, wait.sender, [=] { return peek(flag) != 0; })) acquire(flag);
}

// Call it after writing `parts` of the destination. Whoever completes it raises its flag. All
// writers are on this GPU, so only the last needs a system-wide fence, which stalls the link.
template <class Target>
DG_INLINE void count_written(Control* control, const Target& destination, u32 parts) {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    if (atomicAdd(control->word(destination.counter), parts) + parts == destination.parts) {
        fence_system();
        post(destination.flag, 1u);
    }
}
