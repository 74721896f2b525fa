// Winograd's F(M×M, 3×3): an M×M tile of the output is Aᵀ[Σ (G·w·Gᵀ) ⊙ (Bᵀ·x·B)]A, summed over
// input channels. That takes (M + 2)² multiplications where the definition takes 9·M².
//
// F(2×2) interpolates at 0, ±1 and ∞, and F(4×4) at 0, ±a, ±b and ∞.
//
// Integers are exact. G is scaled to whole numbers, which scales the result by 4, or by 576 = 9·64.
// Operands fit int16, and sums wrap modulo 2^32, where 9 has an inverse. What remains is the result
// times 4 or 64, which is right if it fits int32.
//
// Floats are not. With C input channels, a sum is within
//
//   (C + 16) · 2^-23 · gain · Σ_c (the largest |x_c| under the tile) · (Σ |w_c| over the taps)
//
// of the true one, where the gain is 8 for F(2×2) and 88 for F(4×4). An infinity or a NaN in the
// input may turn any output of the tiles that read it into NaN.
#pragma once

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// sum + factor·x, for a factor that is known when compiling.
template <class V>
GEMMSERVE_INLINE V add_scaled(V sum, double factor, V x) {
  if (factor == 1) return sum + x;
  if (factor == -1) return sum - x;
  if constexpr (std::is_same_v<V, F32>) {
    return dot(sum, splat<F32>(factor), x);
  } else {
    return factor < 0 ? sum - Lane<V>(-factor) * x : sum + Lane<V>(factor) * x;
  }
}

// Each has one dimension of the three transforms. At an edge only a tile's first few outputs may be
// `wanted`, and it then `spares` the products at some positions: zeros can stand for them.
template <size_t M, bool Float>
struct Transforms;

template <bool Float>
struct Transforms<2, Float> {
  static constexpr double kScale = Float ? 1 : 2;
  static constexpr double kG[4][3] = {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}};
  // What Bᵀ·x·B makes of all ones, at [1][1]. It is zero elsewhere.
  static constexpr int kOnes = 4;
  static constexpr int kShift = 2;
  static constexpr int kLargestWeight = 255;

  static constexpr bool spares(size_t position, size_t wanted) {
    return position == 3 && wanted < 2;
  }

  template <class V>
  static GEMMSERVE_INLINE void input(V (&x)[4], V (&y)[4], size_t) {
    y[0] = x[0] - x[2];
    y[1] = x[1] + x[2];
    y[2] = x[2] - x[1];
    y[3] = x[3] - x[1];
  }

  template <class V>
  static GEMMSERVE_INLINE void output(const V (&x)[4], V (&y)[2]) {
    y[0] = x[0] + x[1] + x[2];
    y[1] = x[1] - x[2] + x[3];
  }

  static GEMMSERVE_INLINE I32 unscale(I32 x) { return x >> kShift; }
};

template <bool Float>
struct Transforms<4, Float> {
  // Points on either side of 1 lose fewer bits of a float than 1 and 2 do.
  static constexpr double a = Float ? 0.625 : 1, b = Float ? 1.5 : 2, aa = a * a, bb = b * b;
  static constexpr double at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));
  // Moving this factor from G to A keeps the last row of G small.
  static constexpr double kLast = Float ? 1 : 4;
  static constexpr double kScale = Float ? 1 : 24;
  static constexpr double kG[6][3] = {{1 / (aa * bb), 0, 0},        {at_a, at_a * a, at_a * aa},
                                      {at_a, -at_a * a, at_a * aa}, {at_b, at_b * b, at_b * bb},
                                      {at_b, -at_b * b, at_b * bb}, {0, 0, 1 / kLast}};
  static constexpr int kOnes = 36;
  static constexpr int kShift = 6;
  static constexpr int kLargestWeight = INT16_MAX / 144;

  static constexpr bool spares(size_t position, size_t wanted) {
    return position == 5 ? wanted < 4 : position == 0 && wanted <= 2 && !Float;
  }

  template <class V>
  static GEMMSERVE_INLINE void input(V (&x)[6], V (&y)[6], size_t wanted) {
    // Two outputs do not depend on x[4], so it may be whatever makes y[0] zero. No y is then more
    // than 12 times the largest x, and 12·12·128 still fits int16 once inputs are centred.
    if (spares(0, wanted)) x[4] = add_scaled(x[2], 4, x[2] - x[0]);
    const V even_a = add_scaled(x[4], -bb, x[2]), odd_a = add_scaled(x[3], -bb, x[1]);
    const V even_b = add_scaled(x[4], -aa, x[2]), odd_b = add_scaled(x[3], -aa, x[1]);
    y[0] = add_scaled(even_b, -bb, add_scaled(x[2], -aa, x[0]));
    y[1] = add_scaled(even_a, a, odd_a);
    y[2] = add_scaled(even_a, -a, odd_a);
    y[3] = add_scaled(even_b, b, odd_b);
    y[4] = add_scaled(even_b, -b, odd_b);
    y[5] = add_scaled(add_scaled(x[5], -aa, x[3]), -bb, odd_b);
  }

  template <class V>
  static GEMMSERVE_INLINE void output(const V (&x)[6], V (&y)[4]) {
    const V even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = add_scaled(odd_a * Lane<V>(a), b, odd_b);
    y[2] = add_scaled(even_a * Lane<V>(aa), bb, even_b);
    y[3] = add_scaled(add_scaled(x[5] * Lane<V>(kLast), aa * a, odd_a), bb * b, odd_b);
  }

  static GEMMSERVE_INLINE I32 unscale(I32 x) {
    constexpr int32_t kInverseOf9 = 954437177;
    return x * kInverseOf9 >> kShift;
  }
};

// Applies `transform(from, to, axis)` down each column of `read(i, j)` and then along each row,
// into `write(i, j, x)`.
template <class V, size_t In, size_t Out, class Read, class Transform, class Write>
GEMMSERVE_INLINE void transform_tile(const Read& read, const Transform& transform,
                                     const Write& write) {
  V middle[Out][In], from[In], to[Out];
  GEMMSERVE_UNROLL
  for (size_t j = 0; j < In; ++j) {
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < In; ++i) from[i] = read(i, j);
    transform(from, to, 0);
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Out; ++i) middle[i][j] = to[i];
  }
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < Out; ++i) {
    transform(middle[i], to, 1);
    GEMMSERVE_UNROLL
    for (size_t j = 0; j < Out; ++j) write(i, j, to[j]);
  }
}

}  // namespace gemmserve::GEMMSERVE_LAYER
