#pragma once
#include "arguments.cuh"

DG_INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DG_INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

constexpr float kLog2e = 1.4426950409f;

DG_INLINE float relu(float x) { return x < 0 ? 0 : x; }  // keeps a NaN, which fmaxf would drop

DG_INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2e * x)); }

// By Abramowitz and Stegun 7.1.26: erf within 1.5e-7, at half of erff's cost.
DG_INLINE float normal_cdf(float x) {
    const float t = fast_reciprocal(fmaf(fabsf(x), 0.3275911f * 0.7071067812f, 1));
    float series = 0.5f * 1.061405429f;
    series = fmaf(series, t, 0.5f * -1.453152027f);
    series = fmaf(series, t, 0.5f * 1.421413741f);
    series = fmaf(series, t, 0.5f * -0.284496736f);
    series = fmaf(series, t, 0.5f * 0.254829592f);
    const float tail = series * t * fast_exp2(-0.5f * kLog2e * x * x);
    return x < 0 ? tail : 1 - tail;
}

// The tanh form of that is sigmoid(kLinear * x + kCubic * x^3).
constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;

// The smooth activations are x times a share between 0 and 1.
DG_INLINE float gate_share(Activation activation, float x) {
    if (activation == kGelu) return normal_cdf(x);
    return sigmoid(activation == kSilu ? x : x * fmaf(x * x, kCubic, kLinear));
}

DG_INLINE float gate_share_slope(Activation activation, float x, float share) {
    if (activation == kGelu) return 0.3989422804f * fast_exp2(-0.5f * kLog2e * x * x);
    return share * (1 - share) * (activation == kSilu ? 1 : fmaf(x * x, 3 * kCubic, kLinear));
}

DG_INLINE float activate(Activation activation, float x) {
    return activation == kIdentity ? x
           : activation == kRelu   ? relu(x)
           : activation == kRelu2  ? relu(x) * relu(x)
                                   : x * gate_share(activation, x);
}
