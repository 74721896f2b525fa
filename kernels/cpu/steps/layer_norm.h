// Layer norm of one row.
#pragma once

#include <cmath>

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {

// The sum of (x - mean), or of its square, in the contract's 32 partial sums.
template <bool Squares>
GEMMSERVE_INLINE float row_sum(const float* x, size_t length, float mean) {
  constexpr size_t kVectors = 32 / kLanes;
  F32 sums[kVectors] = {};
  const auto add = [](F32 sum, F32 term) { return Squares ? fma(term, term, sum) : sum + term; };
  size_t i = 0;
  for (; i + 32 <= length; i += 32) {
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      sums[v] = add(sums[v], load<F32>(x + i + v * kLanes) - mean);
    }
  }
  GEMMSERVE_UNROLL
  for (size_t v = 0; v < kVectors; ++v, i += kLanes) {
    if (i >= length) continue;
    const F32 term = load_first<F32>(x + i, (length - i) * 4) - mean;
    sums[v] = add(sums[v], lane_numbers() < int32_t(length - i) ? term : F32{});
  }
  GEMMSERVE_UNROLL
  for (size_t half = kVectors / 2; half > 0; half /= 2) {
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return fold_lanes(sums[0], [](F32 a, F32 b) { return a + b; });
}

struct LayerNorm {
  void apply(const float* x, float* y) const {
    const float mean = row_sum<false>(x, length, 0) / length;
    const float factor = 1 / std::sqrt(row_sum<true>(x, length, mean) / length + epsilon);
    const float *gains = gain, *biases = bias;
    for_vectors(length, [=](size_t i, size_t size) __attribute__((always_inline)) {
      fetch_ahead(x + i);
      F32 value = (load_first<F32>(x + i, size) - mean) * factor;
      if (gains) value *= load_first<F32>(gains + i, size);
      if (biases) value += load_first<F32>(biases + i, size);
      store_first(y + i, canonical(value), size);
    });
  }

  size_t length;
  float epsilon;
  const float *gain, *bias;  // or null
};

}  // namespace gemmserve::GEMMSERVE_LAYER
