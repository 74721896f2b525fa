// Functions of docs/arithmetic.md that are fitted polynomials.
#pragma once

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// The highest power comes first.
template <size_t Count>
GEMMSERVE_INLINE F32 polynomial(const float (&coefficients)[Count], F32 x) {
  F32 total = splat<F32>(coefficients[0]);
  GEMMSERVE_UNROLL
  for (size_t i = 1; i < Count; ++i) total = fma(total, x, splat<F32>(coefficients[i]));
  return total;
}

// 2^x for x from -125 to 0. NaN gives NaN.
GEMMSERVE_INLINE F32 exp2(F32 x) {
  // Adding this rounds to an integer, ties to even, and leaves a float's exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 128;
  const F32 shifted = x + kRounder, r = x - (shifted - kRounder);
  const F32 power = F32((U32(shifted) - 1) << 23);
  return polynomial({0.0013264742f, 0.009671518f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f}, r) *
         power;
}

// log2(1 - Φ(x)) for x from 0 to 6.
GEMMSERVE_INLINE F32 log2_of_normal_tail(F32 x) {
  return polynomial(
      {2.657352e-5f, -0.000711013f, 0.007885677f, -0.053105216f, -0.45900184f, -1.1511277f, -1.0f},
      x);
}

// The GELU that comes before quantizing. The polynomial is (1 - Φ(x))^(1/8).
GEMMSERVE_INLINE F32 short_gelu(F32 x) {
  const F32 size = min(F32(I32(x) & INT32_MAX), splat<F32>(5.5f));
  F32 tail = polynomial({0.00535302f, -0.04057651f, -0.08663586f, 0.9162076f}, size);
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < 3; ++i) tail *= tail;
  return fma(-size, tail, max(F32{}, x));
}

}  // namespace gemmserve::GEMMSERVE_LAYER
