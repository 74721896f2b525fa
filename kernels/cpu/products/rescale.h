// The rounding rules of `Rescale` in kernels/stage.py, on a vector of channels.
#pragma once

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

enum class Rule { kDouble, kSingle, kFloat };

// For any x and any multiplier. A result of magnitude 2^29 or more may be inexact, but stays that
// large. Under kFloat, `multiplier` holds the bits of floats.
GEMMSERVE_INLINE I32 rescale(Rule rule, I32 x, I32 multiplier, I32 exponent) {
  if (rule == Rule::kFloat) {
    const F32 limit = splat<F32>(0x1p30f);
    return round_to_int(clamp(to_float(x) * F32(multiplier), -limit, limit));
  }
  const I32 left = max(exponent, I32{}), right = max(-exponent, I32{});
  const I32 shifted = I32(U32(x) << U32(left));
  x = shifted >> left == x ? shifted : (x >> 31) ^ INT32_MAX;
  const U32 low = U32(x) * U32(multiplier);
  const I32 floor = high_product(x, multiplier) * 2 + I32(low >> 31), half = I32(low >> 30 & 1);
  const I32 y = floor + (rule == Rule::kDouble ? half : half & (right == 0));
  const I32 mask = I32((splat<U32>(1) << U32(right)) - 1);
  const I32 threshold = (mask >> 1) - (rule == Rule::kDouble ? y >> 31 : I32{});
  return (y >> right) - ((y & mask) > threshold);
}

// The quick forms below need |x| under this, and multipliers under 1.
constexpr int32_t kTameSum = 1 << 29;

struct QuickFloat {
  F32 multiplier;

  QuickFloat() = default;
  GEMMSERVE_INLINE QuickFloat(Rule, I32 bits, I32) : multiplier(F32(bits)) {}
  GEMMSERVE_INLINE I32 operator()(I32 x) const { return round_to_int(to_float(x) * multiplier); }
};

// With t = floor(x·m / 2^30) and n = -e, kSingle is (t + 2^n) >> (n + 1). If n > 0, the two
// roundings of kDouble add 1 to that numerator where x ≥ 0, and take 1 from it elsewhere. Unless
// `Signed`, negative results may be one too high, but never rise above 0.
template <bool Signed>
struct QuickFixed {
  I32 multiplier, nudge, negative_nudge, shift;

  QuickFixed() = default;
  GEMMSERVE_INLINE QuickFixed(Rule rule, I32 m, I32 exponent) : multiplier(m) {
    const I32 n = min(-exponent, splat<I32>(30));  // from there on, every result is 0
    const I32 twice = rule == Rule::kDouble ? n > 0 : I32{};
    nudge = (1 << n) - twice;
    negative_nudge = twice * 2;
    shift = n + 1;
  }

  GEMMSERVE_INLINE I32 operator()(I32 x) const {
    const I32 t = high_product(x * 4, multiplier);
    return (t + (Signed ? nudge + (x >> 31 & negative_nudge) : nudge)) >> shift;
  }
};

}  // namespace gemmserve::GEMMSERVE_LAYER
