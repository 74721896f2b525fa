// The SIMD layer for any CPU, and the definition of what every layer provides.
#pragma once

namespace gemmserve::portable {
constexpr unsigned kVectorBytes = 16;
}

#include "simd/vector.h"
// After vector.h, which they build on.
#include "portable/fma.h"
#include "portable/halves.h"
#include "simd/partial.h"

namespace gemmserve::portable {

// The vector whose lane i is `lane(i)`.
template <class V, class Callable>
GEMMSERVE_INLINE V generate(const Callable& lane) {
  V result{};
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < sizeof(V) / sizeof(Lane<V>); ++i) result[i] = lane(i);
  return result;
}

// a·b + c, rounded once.
GEMMSERVE_INLINE F32 fma(F32 a, F32 b, F32 c) {
#ifdef __FP_FAST_FMAF
  return generate<F32>([&](size_t i) { return __builtin_fmaf(a[i], b[i], c[i]); });
#else
  return fma_by_doubles(a, b, c);
#endif
}

// sum + a·b, rounded once.
GEMMSERVE_INLINE F32 dot(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }

// sum + a[2i]·b[2i] + a[2i + 1]·b[2i + 1], wrapping.
GEMMSERVE_INLINE I32 dot(I32 sum, I16 a, I16 b) {
  const I32 x = I32(a), y = I32(b);
  return sum + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}

// To the nearest, ties to even. The result must fit int32.
GEMMSERVE_INLINE I32 round_to_int(F32 x) {
  const F32 shift = F32((I32(x) & INT32_MIN) | I32(splat<F32>(0x1p23f)));
  return __builtin_convertvector(F32(I32(x) & INT32_MAX) < 0x1p23f ? x + shift - shift : x, I32);
}

// The upper 32 bits of the 64-bit product.
GEMMSERVE_INLINE I32 high_product(I32 a, I32 b) {
  return generate<I32>([&](size_t i) { return int64_t{a[i]} * b[i] >> 32; });
}

// Whether any lane of a comparison's result is set.
GEMMSERVE_INLINE bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Reads one element for each lane of the result. `T` is uint8_t, int8_t or int16_t.
template <class T>
GEMMSERVE_INLINE I32 widen(const T* from) {
  return generate<I32>([&](size_t i) { return from[i]; });
}

// `T` is uint8_t or int8_t.
template <class T>
GEMMSERVE_INLINE I16 widen_to_words(const T* from) {
  typedef T Half __attribute__((vector_size(kVectorBytes / 2)));
  return __builtin_convertvector(load<Half>(from), I16);
}

// The lanes of `a` and then of `b`, saturated.
GEMMSERVE_INLINE I16 to_words(I32 a, I32 b) {
  const I32 low = splat<I32>(INT16_MIN), high = splat<I32>(INT16_MAX);
  return __builtin_shufflevector(I16(clamp(a, low, high)), I16(clamp(b, low, high)),  //
                                 0, 2, 4, 6, 8, 10, 12, 14);
}

// clamp(x + offset, 0, 255) of all lanes in order. All of `offset` is one value within ±1024.
GEMMSERVE_INLINE U8 to_bytes(I32 a, I32 b, I32 c, I32 d, I16 offset) {
  const auto narrow = [&](I16 x) { return U8(clamp(x, -offset, 255 - offset) + offset); };
  return __builtin_shufflevector(narrow(to_words(a, b)), narrow(to_words(c, d)),  //
                                 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

// (a·b + 2^14) >> 15. The two are never both -32768.
GEMMSERVE_INLINE I16 fraction_product(I16 a, I16 b) {
  return generate<I16>([&](size_t i) { return (a[i] * b[i] + (1 << 14)) >> 15; });
}

// Maps each lane through 256 entries, which outlive this object.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) : entries_(entries) {}

  GEMMSERVE_INLINE U8 operator()(U8 x) const {
    return generate<U8>([&](size_t i) { return entries_[x[i]]; });
  }

 private:
  const uint8_t* entries_;
};

}  // namespace gemmserve::portable
