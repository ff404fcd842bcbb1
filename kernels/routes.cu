// Between a row for each token and a row for each route, which is one of a token's choices.
//
// `places` gives each route's row, or -1 if another rank serves it. A warp works on one token, so
// the rows that no route has cost nothing, and nothing is added atomically.
#include "activations.cuh"
#include "flags.cuh"

constexpr int kCount = 16 / size_of(DG_TYPE);
using Values = Vector<DG_TYPE, kCount>;

DG_INLINE u64 warp_index() { return u64(blockIdx.x) * (DG_THREADS / 32) + threadIdx.x / 32; }

DG_INLINE Values* vectors_of(const Matrix& matrix, int row) {
    return reinterpret_cast<Values*>(matrix.at(row, 0));
}

// A warp's share of a token's row: so many vectors for each lane, 32 apart.
template <int vectors>
struct Segment {
    int token, first, width;
    bool exists;

    DG_INLINE Segment(const Matrix& tokens) : width(tokens.columns / kCount) {
        const u32 segments = (width + 32 * vectors - 1) / (32 * vectors), warp = warp_index();
        token = warp / segments, first = warp % segments * 32 * vectors + lane();
        exists = token < tokens.rows && first < width;
    }
};

// Copies each token to its routes' rows, bit for bit. Without `places`, a token that is `chosen`
// goes to the row of its own number.
extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_spread(const __grid_constant__ RouteArguments arguments) {
    const Segment<DG_SPREAD_VECTORS> own(arguments.tokens);
    if (!own.exists || (arguments.chosen && !arguments.chosen[own.token])) return;
    const Values* source = vectors_of(arguments.tokens, own.token) + own.first;
    Values values[DG_SPREAD_VECTORS];
#pragma unroll
    for (int v = 0; v < DG_SPREAD_VECTORS; ++v)
        if (own.first + 32 * v < own.width) values[v] = source[32 * v];
    for (int choice = 0; choice < arguments.choices; ++choice) {
        const i64 route = i64(own.token) * arguments.choices + choice;
        const int place = arguments.places ? __ldg(arguments.places + route) : own.token;
        if (place < 0) continue;
        Values* target = vectors_of(arguments.routes, place) + own.first;
#pragma unroll
        for (int v = 0; v < DG_SPREAD_VECTORS; ++v)
            if (own.first + 32 * v < own.width) target[32 * v] = values[v];
    }
}

// Each token is the weighted sum of its routes' rows, in fp32 and in the order of its choices.
extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_collect(const __grid_constant__ RouteArguments arguments) {
    constexpr int kInFlight = 8;
    const Segment<1> own(arguments.tokens);
    if (!own.exists) return;
    const i64 first_route = i64(own.token) * arguments.choices;
    float totals[kCount] = {};
    for (int start = 0; start < arguments.choices; start += kInFlight) {
        int places[kInFlight];
        float weights[kInFlight];
        Values terms[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            const bool exists = start + i < arguments.choices;
            const i64 route = first_route + start + i;
            places[i] = exists ? arguments.places[route] : -1;
            weights[i] = exists && arguments.weights ? arguments.weights[route] : 1;
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            terms[i] = {};
            if (places[i] >= 0) terms[i] = vectors_of(arguments.routes, places[i])[own.first];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            const float weight = places[i] >= 0 ? weights[i] : 0;
#pragma unroll
            for (int j = 0; j < kCount; ++j) totals[j] = fmaf(weight, terms[i].get(j), totals[j]);
        }
    }
    vectors_of(arguments.tokens, own.token)[own.first] = Values::rounded(totals);
}

// For a route's features, weight * activation(gate) * up. From their gradient, a warp makes those
// of the gate, the up and the weight. It then overwrites that gradient with the features.
extern "C" __global__ void __launch_bounds__(DG_THREADS)
    distgemm_route_backward(const __grid_constant__ RouteGradientArguments arguments) {
    const u64 route = warp_index();
    if (route >= arguments.grad.rows) return;
    const int place = arguments.places[route], width = arguments.grad.columns / kCount;
    const float weight = arguments.weights[route];
    float of_weight = 0;
    for (int v = lane(); v < width && place >= 0; v += 32) {
        const Values grad = vectors_of(arguments.grad, place)[v];
        const Values gate = vectors_of(arguments.gate, place)[v];
        const Values up = vectors_of(arguments.up, place)[v];
        float of_gate[kCount], of_up[kCount], features[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const float x = gate.get(i), share = gate_share(DG_ACTIVATION, x);
            const float slope = fmaf(x, gate_share_slope(DG_ACTIVATION, x, share), share);
            const float feature = share * x * up.get(i), weighted = weight * grad.get(i);
            of_weight = fmaf(grad.get(i), feature, of_weight);
            of_gate[i] = weighted * up.get(i) * slope;
            of_up[i] = weighted * share * x;
            features[i] = weight * feature;
        }
        vectors_of(arguments.joined, place)[v] = Values::rounded(of_gate);
        vectors_of(arguments.joined, place)[width + v] = Values::rounded(of_up);
        vectors_of(arguments.grad, place)[v] = Values::rounded(features);
    }
#pragma unroll
    for (int step = 16; step > 0; step /= 2)
        of_weight += __shfl_xor_sync(kWholeWarp, of_weight, step);
    if (lane() == 0) arguments.of_weights[route] = of_weight;
}
