// The part of a SIMD layer that the compiler's vector types give for free: +, -, *, /, shifts,
// comparisons (-1 or 0 in each lane), ?: and [lane]. A layer's simd.h defines kVectorBytes,
// includes this, and adds the primitives that portable/simd.h documents.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __SANITIZE_ADDRESS__
#define GEMMSERVE_INLINE inline  // checking every inlined copy takes minutes to compile
#else
#define GEMMSERVE_INLINE inline __attribute__((always_inline))
#endif
// Unrolls a loop of constant length early enough for arrays of vectors to live in registers.
#define GEMMSERVE_UNROLL _Pragma("GCC unroll 16")

namespace gemmserve::GEMMSERVE_LAYER {

using std::size_t;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));

enum class Half : uint16_t {};  // the bits of a float16

constexpr size_t kLanes = kVectorBytes / 4;  // of F32 and I32

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kQuickFma = true;
#else
constexpr bool kQuickFma = false;  // it is made from doubles
#endif

// No alignment is needed. `V` may be a scalar too. With std::memcpy under _FORTIFY_SOURCE, which is
// Ubuntu's default, GCC would keep a whole tile of sums in memory.
template <class V>
GEMMSERVE_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
GEMMSERVE_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <class V>
GEMMSERVE_INLINE V splat(Lane<V> value) {
  return value - V{};
}

// If either is NaN, or they are equal, these give `b`.
template <class V>
GEMMSERVE_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
GEMMSERVE_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// NaN and the sign of zero pass through.
template <class V>
GEMMSERVE_INLINE V clamp(V x, V low, V high) {
  return min(high, max(low, x));
}

// Every NaN becomes 7FC00000. Processors differ in the sign and payload of those that they make.
GEMMSERVE_INLINE F32 canonical(F32 x) { return x == x ? x : splat<F32>(__builtin_nanf("")); }

// A sum of products as the contract gives it: a float one has no -0, and only one NaN.
GEMMSERVE_INLINE F32 finished_sum(F32 sum) { return canonical(sum + 0.0f); }
GEMMSERVE_INLINE I32 finished_sum(I32 sum) { return sum; }

GEMMSERVE_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

GEMMSERVE_INLINE I32 add_saturated(I32 a, I32 b) {
  return clamp(a, INT32_MIN - min(b, I32{}), INT32_MAX - max(b, I32{})) + b;
}

// Has a vector in a register by this point, and not later.
template <class V>
GEMMSERVE_INLINE void pin([[maybe_unused]] V& x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x));
#endif
}

// Copies at most a vector's bytes without a call, as two pieces that may overlap.
template <size_t Piece = kVectorBytes>
GEMMSERVE_INLINE void copy_short(void* to, const void* from, size_t size) {
  if (size >= Piece) {
    __builtin_memcpy(to, from, Piece);
    if constexpr (Piece < kVectorBytes) {
      __builtin_memcpy(static_cast<char*>(to) + size - Piece,
                       static_cast<const char*>(from) + size - Piece, Piece);
    }
  } else if constexpr (Piece > 1) {
    copy_short<Piece / 2>(to, from, size);
  }
}

}  // namespace gemmserve::GEMMSERVE_LAYER
