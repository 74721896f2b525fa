// Winograd's F(M×M, 3×3): an M×M tile of the output is Aᵀ[Σ (G·w·Gᵀ) ⊙ (Bᵀ·x·B)]A, summed over
// input channels. That takes (M + 2)² multiplications where the definition takes 9·M².
//
// F(2×2) interpolates at 0, ±1 and ∞, and F(4×4) at 0, ±1, ±2 and ∞.
//
// It is exact for integers only. G is scaled to whole numbers, which scales the result by 4, or by
// 576 = 9·64. Operands fit int16, and sums wrap modulo 2^32, where 9 has an inverse. What remains
// is the result times 4 or 64, which is right if it fits int32.
#pragma once

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Each has one dimension of the three transforms. At an edge only a tile's first few outputs may be
// `wanted`, and it then `spares` the products at some positions: zeros can stand for them.
template <size_t M>
struct Transforms;

template <>
struct Transforms<2> {
  static constexpr int kG[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
  // What Bᵀ·x·B makes of all ones, at [1][1]. It is zero elsewhere.
  static constexpr int kOnes = 4;
  static constexpr int kShift = 2;
  static constexpr int kLargestWeight = 255;

  static constexpr bool spares(size_t position, size_t wanted) {
    return position == 3 && wanted < 2;
  }

  static GEMMSERVE_INLINE void input(I16 (&x)[4], I16 (&y)[4], size_t) {
    y[0] = x[0] - x[2];
    y[1] = x[1] + x[2];
    y[2] = x[2] - x[1];
    y[3] = x[3] - x[1];
  }

  static GEMMSERVE_INLINE void output(const I32 (&x)[4], I32 (&y)[2]) {
    y[0] = x[0] + x[1] + x[2];
    y[1] = x[1] - x[2] + x[3];
  }

  static GEMMSERVE_INLINE I32 unscale(I32 x) { return x >> kShift; }
};

template <>
struct Transforms<4> {
  // A factor of 4 is moved from the last row to A, which keeps the transformed weights small.
  static constexpr int kG[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                   {1, 2, 4}, {1, -2, 4},   {0, 0, 6}};
  static constexpr int kOnes = 36;
  static constexpr int kShift = 6;
  static constexpr int kLargestWeight = INT16_MAX / 144;

  static constexpr bool spares(size_t position, size_t wanted) {
    return position == 5 ? wanted < 4 : position == 0 && wanted <= 2;
  }

  static GEMMSERVE_INLINE void input(I16 (&x)[6], I16 (&y)[6], size_t wanted) {
    // Two outputs do not depend on x[4], so it may be whatever makes y[0] zero. No y is then more
    // than 12 times the largest x, and 12·12·128 still fits int16 once inputs are centred.
    if (spares(0, wanted)) x[4] = x[2] + 4 * (x[2] - x[0]);
    const I16 even_1 = x[4] - 4 * x[2], odd_1 = x[3] - 4 * x[1];
    const I16 even_2 = x[4] - x[2], odd_2 = x[3] - x[1];
    y[0] = even_2 - 4 * (x[2] - x[0]);
    y[1] = even_1 + odd_1;
    y[2] = even_1 - odd_1;
    y[3] = even_2 + 2 * odd_2;
    y[4] = even_2 - 2 * odd_2;
    y[5] = x[5] - x[3] - 4 * odd_2;
  }

  static GEMMSERVE_INLINE void output(const I32 (&x)[6], I32 (&y)[4]) {
    const I32 even_1 = x[1] + x[2], odd_1 = x[1] - x[2], even_2 = x[3] + x[4], odd_2 = x[3] - x[4];
    y[0] = x[0] + even_1 + even_2;
    y[1] = odd_1 + 2 * odd_2;
    y[2] = even_1 + 4 * even_2;
    y[3] = 4 * x[5] + odd_1 + 8 * odd_2;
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
