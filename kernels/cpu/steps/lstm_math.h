// The fixed-point functions of the integer LSTM, as docs/arithmetic.md defines them. The
// activations are computed, not looked up: tables of 128 KB would fight the weights for the cache.
#pragma once

#include "products/rescale.h"

namespace gemmserve::GEMMSERVE_LAYER::fixed {

// x / 2^n with ties away from zero, for n > 0 and x well within its type.
template <class V>
GEMMSERVE_INLINE V away(V x, int n) {
  return (x + Lane<V>(1 << (n - 1)) + (x < 0)) >> n;
}

GEMMSERVE_INLINE I16 mul16(I16 a, int16_t b) { return fraction_product(a, splat<I16>(b)); }
GEMMSERVE_INLINE I16 mul16(I16 a, I16 b) { return fraction_product(a, b); }

// e^-|z|
GEMMSERVE_INLINE I16 decay(I16 z, int integer_bits) {
  constexpr int16_t kPowers[] = {25520, 19875, 12055, 4435, 600, 11};  // e^-1/4, e^-1/2, … e^-8
  const int quarter_bits = 13 - integer_bits;
  const I16 a = min(z, -z), low = a | int16_t(-(1 << quarter_bits));
  const I16 quarters = (low - a) >> quarter_bits;
  const I16 t = low * int16_t(1 << integer_bits) + 4096, t2 = mul16(t, t);
  const I16 p = away(mul16(away(mul16(t2, t2), 2) + mul16(t2, t), 10923) + t2, 1);
  I16 y = min(mul16(t + p, 28918), splat<I16>(INT16_MAX - 28918)) + 28918;
  GEMMSERVE_UNROLL
  for (int bit = 0; bit < 6; ++bit) {
    if (bit < integer_bits + 2)
      y = (quarters & int16_t(1 << bit)) == 0 ? y : mul16(y, kPowers[bit]);
  }
  return quarters >= 64 ? I16{} : y;
}

GEMMSERVE_INLINE I16 reciprocal(I16 y) {
  const I16 half = (y >> 1) + 16384;
  I16 r = mul16(half, -15420) + 23130;
  GEMMSERVE_UNROLL
  for (int i = 0; i < 3; ++i) r += mul16(r, 8192 - mul16(half, r)) * 4;
  return r;
}

// sat16(x·2^n), for x that is not far below 0.
GEMMSERVE_INLINE I16 scaled_up(I16 x, int n) {
  return x > int16_t(INT16_MAX >> n) ? splat<I16>(INT16_MAX) : x * int16_t(1 << n);
}

GEMMSERVE_INLINE I16 sigmoid(I16 z) {
  const I16 p = scaled_up(reciprocal(decay(z, 3)), 1);
  return z > 0 ? p : z < 0 ? INT16_MAX - p : splat<I16>(16384);
}

GEMMSERVE_INLINE I16 tanh(I16 z, int integer_bits) {
  const I16 p = scaled_up(reciprocal(decay(z, integer_bits + 1)) - 8192, 2);
  return z > 0 ? p : z < 0 ? -p : I16{};
}

// A multiplier under Rule::kDouble.
struct Scaler {
  // Results beyond ±2^29 stop there, so that 16-bit values can be added to them.
  GEMMSERVE_INLINE I32 operator()(I32 x) const {
    const I32 y = rescale(Rule::kDouble, x, splat<I32>(multiplier), splat<I32>(exponent));
    return clamp(y, splat<I32>(-(1 << 29)), splat<I32>(1 << 29));
  }

  int32_t multiplier, exponent;
};

inline Scaler inverse_square_root(int64_t v) {
  if (v <= 1) return {INT32_MAX, 0};
  const auto sat32 = [](int64_t x) { return clamp<int64_t>(x, INT32_MIN, INT32_MAX); };
  const auto mul32 = [&](int64_t a, int64_t b) { return sat32((a * b + (1 << 30)) >> 31); };
  int exponent = -11;
  for (; v >= 1 << 29; v /= 4) --exponent;
  for (; v < 1 << 27; v *= 4) ++exponent;
  const int64_t half = (v / 2 + 1) / 2;
  int64_t r = 1 << 28;
  for (int i = 0; i < 5; ++i) {
    const int64_t cube = sat32(64 * mul32(mul32(r, r), r));
    r = sat32(8 * (mul32(3 << 27, r) - mul32(half, cube)));
  }
  return {int32_t(mul32(r, 1518500250) << max(exponent, 0)), min(exponent, 0)};
}

// sat32(away(u·weight + bias, 10)) for |u| under 2^26, by splitting off the low 10 bits of each
// term.
GEMMSERVE_INLINE I32 weighted(I32 u, I32 weight, I32 bias) {
  const I32 large = (u >> 10) * weight, small = (u & 1023) * weight + (bias & 1023);
  const I32 negative = add_saturated(large, (bias >> 10) + (small >> 10)) < 0;
  return add_saturated(large, (bias >> 10) + ((small + 512 + negative) >> 10));
}

}  // namespace gemmserve::GEMMSERVE_LAYER::fixed
