// The gradients of activation(gate) * up in one pass, side by side in each row of `joined`.
#include "activations.cuh"

extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_gating_backward(const __grid_constant__ GatingArguments arguments) {
    constexpr int kCount = 16 / size_of(DG_TYPE), kInFlight = 2;
    using Values = Vector<DG_TYPE, kCount>;
    const u32 width = arguments.vectors_per_row, count = arguments.vectors;
    const u32 first = blockIdx.x * kInFlight * DG_THREADS + threadIdx.x;
    Values grad[kInFlight], gate[kInFlight], up[kInFlight];
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
        const u32 index = min(first + v * DG_THREADS, count - 1);
        grad[v] = reinterpret_cast<const Values*>(arguments.grad)[index];
        gate[v] = reinterpret_cast<const Values*>(arguments.gate)[index];
        up[v] = reinterpret_cast<const Values*>(arguments.up)[index];
    }
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
        const u32 index = first + v * DG_THREADS;
        if (index >= count) return;
        float of_gate[kCount], of_up[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const float x = gate[v].get(i), share = gate_share(DG_ACTIVATION, x);
            const float slope = fmaf(x, gate_share_slope(DG_ACTIVATION, x, share), share);
            of_gate[i] = grad[v].get(i) * up[v].get(i) * slope;
            of_up[i] = grad[v].get(i) * share * x;
        }
        Values* target =
            reinterpret_cast<Values*>(arguments.joined) + u64(index / width) * width + index;
        target[0] = Values::rounded(of_gate);
        target[width] = Values::rounded(of_up);
    }
}
