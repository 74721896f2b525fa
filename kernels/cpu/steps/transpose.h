// Transposes a matrix in small squares, or one square of vectors.
#pragma once

#include <utility>

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Its rows are 16 bytes, which every instruction set interleaves in one step.
template <class T>
struct Square {
  static constexpr size_t kSide = 16 / sizeof(T);
  typedef T Row __attribute__((vector_size(16)));

  template <size_t Half, size_t... I>
  static GEMMSERVE_INLINE Row interleave(Row a, Row b, std::index_sequence<I...>) {
    return __builtin_shufflevector(a, b, (Half * kSide / 2 + I / 2 + I % 2 * kSide)...);
  }

  static GEMMSERVE_INLINE void transpose(const T* from, size_t from_stride, T* to,
                                         size_t to_stride) {
    Row rows[kSide], mixed[kSide];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kSide; ++i) rows[i] = load<Row>(from + i * from_stride);
    GEMMSERVE_UNROLL
    for (size_t round = 1; round < kSide; round *= 2) {
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kSide / 2; ++i) {
        constexpr std::make_index_sequence<kSide> lanes;
        mixed[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], lanes);
        mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kSide / 2], lanes);
      }
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
    }
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kSide; ++i) store(to + i * to_stride, rows[i]);
  }
};

// to[y][x] = from[x][y], for `height` rows of `width` in `to`. Strides count elements.
template <class T>
void transpose(const T* from, size_t from_stride, T* to, size_t to_stride, size_t height,
               size_t width) {
  constexpr size_t kSide = Square<T>::kSide;
  if (height >= kSide && width >= kSide) {
    // The last square of a row or column overlaps the one before it.
    for (size_t y = 0; y < height; y += kSide) {
      for (size_t x = 0; x < width; x += kSide) {
        const size_t top = min(y, height - kSide), left = min(x, width - kSide);
        Square<T>::transpose(from + left * from_stride + top, from_stride,
                             to + top * to_stride + left, to_stride);
      }
    }
  } else if (height > width) {
    for (size_t x = 0; x < width; ++x) {
      for (size_t y = 0; y < height; ++y) to[y * to_stride + x] = from[x * from_stride + y];
    }
  } else {
    for (size_t y = 0; y < height; ++y) {
      for (size_t x = 0; x < width; ++x) to[y * to_stride + x] = from[x * from_stride + y];
    }
  }
}

// Exchanges the lanes of `a` whose number has this bit with those of `b` whose number lacks it.
template <size_t Bit, class V, size_t... I>
GEMMSERVE_INLINE void exchange_lanes(V& a, V& b, std::index_sequence<I...>) {
  const V first = __builtin_shufflevector(a, b, (I & Bit ? kLanes + I - Bit : I)...);
  b = __builtin_shufflevector(a, b, (I & Bit ? kLanes + I : I + Bit)...);
  a = first;
}

template <class V, size_t Bit = 1>
GEMMSERVE_INLINE void transpose(V (&rows)[kLanes]) {
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < kLanes; ++i) {
    if (!(i & Bit)) exchange_lanes<Bit>(rows[i], rows[i | Bit], std::make_index_sequence<kLanes>{});
  }
  if constexpr (2 * Bit < kLanes) transpose<V, 2 * Bit>(rows);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
