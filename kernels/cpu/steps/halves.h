// Reads and writes rows of float32 or float16 alike, as vectors of float32.
#pragma once

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {

// These touch at most `count` elements. Lanes past them are read as 0.

GEMMSERVE_INLINE F32 load_floats(const float* from, size_t count) {
  return load_first<F32>(from, count * 4);
}

GEMMSERVE_INLINE F32 load_floats(const Half* from, size_t count) {
  if (__builtin_expect(count >= kLanes, true)) return widen(from);
  Half padded[2 * kLanes];
  store(padded, load_first<I16>(from, count * sizeof(Half)));
  return widen(padded);
}

GEMMSERVE_INLINE void store_floats(float* to, F32 x, size_t count) {
  store_first(to, x, count * 4);
}

GEMMSERVE_INLINE void store_floats(Half* to, F32 x, size_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store_halves(to, x);
  Half padded[2 * kLanes] = {};
  store_halves(padded, x);
  store_first(to, load<I16>(padded), count * sizeof(Half));
}

}  // namespace gemmserve::GEMMSERVE_LAYER
