// The float32 activations. docs/arithmetic.md fixes the order of every operation here.
#pragma once

#include "steps/lanes.h"
#include "steps/polynomials.h"

namespace gemmserve::GEMMSERVE_LAYER {

// e^x = power·(1 + fraction), for x from -87 to 0. A NaN makes the fraction NaN.
struct Exponential {
  GEMMSERVE_INLINE explicit Exponential(F32 x) {
    // Adding this rounds to an integer, ties to even, and leaves n + 128 in the low bits.
    constexpr float kRounder = 0x1.8p23f + 128;
    constexpr double kLn2 = 0.6931471805599453, kLn2High = 355.0 / 512;
    const F32 shifted = x * float(1 / kLn2) + kRounder, n = shifted - kRounder;
    const F32 r = (x - n * float(kLn2High)) - n * float(kLn2 - kLn2High);
    F32 series = splat<F32>(1 / 5040.0);
    GEMMSERVE_UNROLL
    for (const double factorial : {720, 120, 24, 6, 2}) series = series * r + float(1 / factorial);
    power = F32((U32(shifted) - 1) << 23);
    fraction = series * (r * r) + r;
  }

  F32 power, fraction;
};

GEMMSERVE_INLINE F32 exp(F32 x, float cutoff) {
  const Exponential e(max(splat<F32>(cutoff), x));
  return x < cutoff ? F32{} : e.power * (e.fraction + 1);
}

GEMMSERVE_INLINE F32 sigmoid(F32 x) {
  const F32 e = exp(-magnitude(x), -87);
  return (x < 0 ? e : splat<F32>(1)) / (e + 1);
}

GEMMSERVE_INLINE F32 tanh(F32 x) {
  const Exponential e(min(splat<F32>(10), magnitude(x)) * -2);
  const F32 m = e.power * e.fraction + (e.power - 1);
  return F32(I32(magnitude(m / (m + 2))) | (I32(x) & INT32_MIN));
}

GEMMSERVE_INLINE F32 hard_swish(F32 x) {
  const F32 t = max(splat<F32>(-3), x);
  return t * (min(splat<F32>(6), t + 3) * float(1 / 6.0));
}

GEMMSERVE_INLINE F32 gelu(F32 x) {
  const F32 size = magnitude(x) < 6 ? magnitude(x) : F32{};
  return fma(-size, exp2(log2_of_normal_tail(size)), max(F32{}, x));
}

GEMMSERVE_INLINE F32 gelu_tanh(F32 x) {
  const F32 t = max(splat<F32>(-10), x);
  return t * sigmoid((t * t * 0.044715f + 1) * t * 1.5957692f);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
