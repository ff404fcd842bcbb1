// The small kernels around a distributed operation, for any GPU.
#include "flags.cuh"
#include "sums.cuh"

// Clears this round's flags, then meets the other ranks. Once a peer has announced itself, its
// previous round is over: its memory may be written, and no flag of an earlier round is left there.
DG_INLINE void meet_peers(Control* control, u32 plan, int words) {
    for (int index = threadIdx.x; index < words; index += blockDim.x) *control->word(index) = 0;
    const u32 round = control->round + 1;
    if (threadIdx.x == 0) post(&control->plan, plan);
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) {
        control->round = round;
        if (control->running) post(control->running, u64(plan) << 32 | round << 1 | 1);
        if (atomicExch(&control->busy, 1)) give_up(control, kRoundsOverlap, control->rank);
    }
    const int peer = threadIdx.x;
    if (peer >= control->size || !control->announcements[peer]) return;
    fence_system();
    post(control->announcements[peer] + round % 2, announcement(plan, round));
    if (hear(control, peer, plan, round))
        acquire(reinterpret_cast<const u32*>(&control->entered[peer][round % 2]));
}

DG_INLINE void stage_shard(const Matrix& shard, const Matrix& staged, u32 block, u32 blocks) {
    constexpr int kInFlight = 8;
    const u32 count = u32(shard.rows) * shard.columns, stride = blocks * blockDim.x;
    for (u32 first = block * blockDim.x + threadIdx.x; first < count; first += kInFlight * stride) {
        uint4 vectors[kInFlight];
        auto at = [&](const Matrix& matrix, u32 index) {
            return reinterpret_cast<uint4*>(
                matrix.at(index / shard.columns, index % shard.columns));
        };
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            if (first + i * stride < count) vectors[i] = *at(shard, first + i * stride);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            if (first + i * stride < count) *at(staged, first + i * stride) = vectors[i];
    }
}

DG_INLINE void stage_scales(const BeginArguments& arguments, u32 block, u32 blocks) {
    const Matrix& staged = arguments.staged_scales;
    const u32 count = u32(staged.rows) * staged.columns;
    for (u32 index = block * blockDim.x + threadIdx.x; index < count;
         index += blocks * blockDim.x) {
        const int row = index / staged.columns, column = index % staged.columns;
        store_element<kFp32>(staged.at(row, column), load_element<kFp32>(arguments.scales.at(
                                                         row / arguments.rows_per_scale, column)));
    }
}

extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_begin(const __grid_constant__ BeginArguments arguments) {
    follow_previous_kernel(blockIdx.x == 0);
    if (blockIdx.x == 0) {
        meet_peers(arguments.control, arguments.plan, arguments.words);
    } else {
        stage_shard(arguments.shard, arguments.staged, blockIdx.x - 1, gridDim.x - 1);
        stage_scales(arguments, gridDim.x - 1 - blockIdx.x, gridDim.x - 1);
    }
}

DG_INLINE void wait_for_flags(const WaitArguments& flags) {
    for (int index = threadIdx.x; index < flags.count; index += blockDim.x)
        wait_for_flag(flags.control, flags.waits[index]);
}

// Holds up its stream until the flags are up: a stream wait with a deadline.
extern "C" __global__ void distgemm_wait(const __grid_constant__ WaitArguments arguments) {
    wait_for_flags(arguments);
}

// Ranks that NCCL connects neither meet nor poison each other, so they compare afterwards. The
// host's watchdog keeps the deadline.
DG_INLINE void check_nccl_round(Control* control, int ranks) {
    constexpr int kPoisoned = 0, kPlan = 2;
    if (peek(control->failure) != 0) control->poisoned = 1;
    for (int peer = 0; peer < ranks; ++peer)
        if (control->headers[peer][kPlan] != control->plan) give_up(control, kPlansDiffer, peer);
    for (int peer = 0; peer < ranks; ++peer)
        if (control->headers[peer][kPoisoned]) give_up(control, kTimedOut, peer);
    post(control->running, 0ull);
}

// One sum whose chunks are known to be there.
extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_add(const __grid_constant__ AddArguments arguments) {
    follow_previous_kernel(false);
    const int warps = gridDim.x * DG_THREADS / 32;
    for (int piece = (blockIdx.x * DG_THREADS + threadIdx.x) / 32; piece < arguments.sum.pieces;
         piece += warps)
        add_pieces<DG_WIRE, 8>(nullptr, arguments.sum, piece, 1, arguments.epilogue,
                               arguments.result);
}

DG_INLINE void fill_with_nan(const Matrix& output) {
    with_type(output.type, [&](auto tag) {
        for (int row = 0; row < output.rows; ++row)
            for (int column = threadIdx.x; column < output.columns; column += blockDim.x)
                store_element<tag.value>(output.at(row, column), __uint_as_float(0x7fffffff));
    });
}

extern "C" __global__ void __launch_bounds__(DG_THREADS, 3)
    distgemm_finish(const __grid_constant__ FinishArguments arguments) {
    const Tables& tables = arguments.tables;
    Control* control = arguments.arrivals.control;
    // Only a fused GEMM leaves sums. They depend on its flags, so they need not wait for its end.
    if (tables.sum_count > 0)
        work_on_sums<DG_WIRE>(tables, arguments.epilogue, arguments.outputs[0],
                              WholeBlock<DG_THREADS>{});
    follow_previous_kernel(true);
    // Nothing may still be on its way here when the next round clears the flags.
    if (blockIdx.x == gridDim.x - 1) wait_for_flags(arguments.arrivals);

    // Only the last block to get here knows whether any wait gave up.
    __shared__ bool failed;
    __syncthreads();
    admit_next_kernel();
    if (threadIdx.x == 0) {
        bool last = gridDim.x == 1;
        if (!last) {
            __threadfence();
            last = atomicInc(&control->blocks_done, gridDim.x - 1) == gridDim.x - 1;
            __threadfence();
        }
        if (arguments.nccl_ranks) check_nccl_round(control, arguments.nccl_ranks);
        failed = last && peek(&control->poisoned);
        if (last) control->busy = 0;
    }
    __syncthreads();
    if (failed)
        for (const Matrix& output : arguments.outputs) fill_with_nan(output);
}
