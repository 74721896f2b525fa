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

// The quick forms below need multipliers under 1, and all but kFloat need |x| under this.
constexpr int32_t kTameSum = 1 << 29;

// With t = floor(x·m / 2^30) and n = -e, kSingle is (t + 2^n) >> (n + 1). If n > 0, the two
// roundings of kDouble add 1 to that numerator where x ≥ 0, and take 1 from it elsewhere. kFixed
// skips that choice, so under kDouble negative results may be one too high, but never rise above 0.
enum class Form { kFloat, kFixed, kSignedFixed };

struct QuickRescaler {
  I32 multiplier, nudge, negative_nudge, shift;

  GEMMSERVE_INLINE void set_exponent(Rule rule, I32 exponent) {
    const I32 n = min(-exponent, splat<I32>(30));  // from there on, every result is 0
    const I32 twice = rule == Rule::kDouble ? n > 0 : I32{};
    nudge = (1 << n) - twice;
    negative_nudge = (1 << n) + twice;
    shift = n + 1;
  }

  template <Form F>
  GEMMSERVE_INLINE I32 apply(I32 x) const {
    if (F == Form::kFloat) return round_to_int(to_float(x) * F32(multiplier));
    const I32 t = high_product(x * 4, multiplier);
    return (t + (F == Form::kFixed ? nudge : x < 0 ? negative_nudge : nudge)) >> shift;
  }
};

}  // namespace gemmserve::GEMMSERVE_LAYER
