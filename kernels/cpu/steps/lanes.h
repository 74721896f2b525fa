// Small helpers over the SIMD layer that several steps share.
#pragma once

#include <utility>

#include "core/step.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Reads at most `count` integers into 32-bit lanes. The other lanes are 0.
template <class T>
GEMMSERVE_INLINE I32 widen_first(const T* from, size_t count) {
  if constexpr (sizeof(T) == 4) {
    return load_first<I32>(from, count * 4);
  } else {
    if (__builtin_expect(count >= kLanes, true)) return widen(from);
    T padded[kLanes] = {};
    copy_short<sizeof padded>(padded, from, count * sizeof(T));
    return widen(padded);
  }
}

// For a stream that is being read at `at`. Hardware stops fetching ahead at the end of each page,
// and while a loop computes on what it has. Addresses past the end of a buffer do no harm.
GEMMSERVE_INLINE void fetch_ahead(const void* at, size_t distance = 4096) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + distance));
}

// Calls `work(i, size)` for each vector of so many 32-bit elements. Its size is in bytes.
template <class Work>
GEMMSERVE_INLINE void for_vectors(size_t count, const Work& work) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) work(i, kVectorBytes);
  if (i < count) work(i, (count - i) * 4);
}

GEMMSERVE_INLINE F32 magnitude(F32 x) { return F32(I32(x) & INT32_MAX); }

// 0, 1, 2, …
GEMMSERVE_INLINE I32 lane_numbers() {
  I32 numbers{};
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <size_t Distance, class V, size_t... I>
GEMMSERVE_INLINE V partners(V x, std::index_sequence<I...>) {
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
}

// Lane i gets the value of lane i ^ Distance.
template <size_t Distance, class V>
GEMMSERVE_INLINE V partners(V x) {
  return partners<Distance>(x, std::make_index_sequence<sizeof x / sizeof x[0]>{});
}

// Combines the lower half of the lanes with the upper half, until one is left.
template <class V, class Combine, size_t Distance = sizeof(V) / sizeof(Lane<V>) / 2>
GEMMSERVE_INLINE Lane<V> fold_lanes(V x, Combine combine) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return fold_lanes<V, Combine, Distance / 2>(combine(x, partners<Distance>(x)), combine);
  }
}

template <class V>
GEMMSERVE_INLINE Lane<V> sum_of_lanes(V x) {
  Lane<V> sum = 0;
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < sizeof x / sizeof sum; ++i) sum += x[i];
  return sum;
}

template <class V>
GEMMSERVE_INLINE Lane<V> largest_lane(V x) {
  return fold_lanes(x, [](V a, V b) { return max(b, a); });
}

// Calls `function` with a zero of the C++ type that holds a `type`, which is an integer type.
template <class Callable>
auto with_integer_type(Type type, const Callable& function) {
  if (type == Type::kUint8) return function(uint8_t{});
  if (type == Type::kInt8) return function(int8_t{});
  return type == Type::kInt16 ? function(int16_t{}) : function(int32_t{});
}

}  // namespace gemmserve::GEMMSERVE_LAYER
