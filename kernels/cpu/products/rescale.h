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
constexpr int32_t kSmallSum = 1 << 29;

// The forms that are not signed round every x as they would a positive one. Under kDouble, their
// negative results may be one too high, but never rise above 0.
enum class Form { kFloat, kFixed, kSignedFixed, kFused, kSignedFused };

// With n = -e and M = m / 2^(31 + n), both fixed-point rules are floor(x·M + 1/2 + d). Under
// kSingle, or if n = 0, d is 0. Otherwise it is 2^-(n + 1), with the sign of x.
struct QuickRescaler {
  // kFixed takes t = floor(x·m / 2^30), and then (t + 2^n ± 1) >> (n + 1).
  GEMMSERVE_INLINE void set_fixed(Rule rule, I32 m, I32 exponent) {
    const I32 n = min(-exponent, splat<I32>(30));  // from there on, every result is 0
    const I32 twice = rounds_twice(rule, n);
    multiplier = m;
    nudge = (1 << n) - twice;
    negative_nudge = (1 << n) + twice;
    shift = n + 1;
  }

  // kFused gets the same 8-bit results from one fused multiply-add, if M is a float32. It adds
  // kFusedExcess, so that all which matter lie from 512 to 1024, where floats are 2^-14 apart. Less
  // half of that step, rounding to the nearest crosses each whole number just where the exact value
  // does. Such an addend would need 25 bits, so `origin`·M of it comes in through x.
  static constexpr int32_t kFusedExcess = 767;

  static bool can_fuse(int32_t m, int32_t exponent) {
    return kQuickFma && m % 128 == 0 && exponent >= -14;  // or x would outgrow 24 bits
  }

  GEMMSERVE_INLINE void set_fused(Rule rule, I32 m, I32 exponent) {
    const auto power_of_two = [](I32 power) { return F32((power + 127) << 23); };
    const F32 factor = to_float(m) * power_of_two(exponent - 31);
    const F32 d = F32(rounds_twice(rule, -exponent) & I32(power_of_two(exponent - 1)));
    origin = 512 << -exponent;
    const F32 addend = (kFusedExcess + 0.5f) - to_float(origin) * factor - 0x1p-15f;
    multiplier = I32(factor);
    nudge = I32(addend + d);
    negative_nudge = I32(addend - d);
  }

  // The fused forms take x + origin.
  template <Form F>
  GEMMSERVE_INLINE I32 apply(I32 x) const {
    if (F == Form::kFloat) return round_to_int(to_float(x) * F32(multiplier));
    if (F == Form::kFixed || F == Form::kSignedFixed) {
      const I32 t = high_product(x * 4, multiplier);
      return (t + (F == Form::kFixed ? nudge : x < 0 ? negative_nudge : nudge)) >> shift;
    }
    const I32 addend = F == Form::kFused ? nudge : x < origin ? negative_nudge : nudge;
    return __builtin_convertvector(fma(to_float(x), F32(multiplier), F32(addend)), I32);
  }

  static GEMMSERVE_INLINE I32 rounds_twice(Rule rule, I32 n) {
    return rule == Rule::kDouble ? n > 0 : I32{};
  }

  I32 multiplier, nudge, negative_nudge;  // the bits of floats, in all but the fixed forms
  union {
    I32 shift, origin;
  };
};

// Calls `work` with the form as a constant.
template <class Work>
GEMMSERVE_INLINE auto with_form(Form form, const Work& work) {
  if (form == Form::kFloat) return work(std::integral_constant<Form, Form::kFloat>());
  if (form == Form::kFused) return work(std::integral_constant<Form, Form::kFused>());
  if (form == Form::kSignedFused) return work(std::integral_constant<Form, Form::kSignedFused>());
  if (form == Form::kFixed) return work(std::integral_constant<Form, Form::kFixed>());
  return work(std::integral_constant<Form, Form::kSignedFixed>());
}

}  // namespace gemmserve::GEMMSERVE_LAYER
