// The SIMD layer for AVX2 with FMA and F16C. portable/simd.h documents each primitive.
#pragma once

#include <immintrin.h>

namespace gemmserve::avx2 {
constexpr unsigned kVectorBytes = 32;
}

#include "simd/vector.h"
// After vector.h, which it builds on.
#include "simd/partial.h"

namespace gemmserve::avx2 {

GEMMSERVE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

GEMMSERVE_INLINE F32 dot(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }

GEMMSERVE_INLINE I32 dot(I32 sum, I16 a, I16 b) {
  // In assembly, or the compiler regroups a tile's sums and moves them between registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
  return sum;
}

GEMMSERVE_INLINE I32 round_to_int(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

GEMMSERVE_INLINE I32 high_product(I32 a, I32 b) {
  const auto odd_lanes = [](auto x) { return __m256i(_mm256_movehdup_ps(__m256(x))); };  // can load
  const __m256i even = _mm256_mul_epi32(__m256i(a), __m256i(b));
  const __m256i odd = _mm256_mul_epi32(odd_lanes(a), odd_lanes(b));
  return I32(_mm256_blend_epi32(odd_lanes(even), odd, 0xaa));
}

GEMMSERVE_INLINE bool any(I32 mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

GEMMSERVE_INLINE I32 widen(const uint8_t* from) {
  return I32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from))));
}

GEMMSERVE_INLINE I32 widen(const int8_t* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from))));
}

GEMMSERVE_INLINE I32 widen(const int16_t* from) {
  return I32(_mm256_cvtepi16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from))));
}

GEMMSERVE_INLINE F32 widen(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

GEMMSERVE_INLINE void store_halves(Half* to, F32 x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

GEMMSERVE_INLINE I16 widen_to_words(const uint8_t* from) {
  return I16(_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from))));
}

GEMMSERVE_INLINE I16 widen_to_words(const int8_t* from) {
  return I16(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from))));
}

// Packing works within each half of a register, so a permutation restores the order.
GEMMSERVE_INLINE I16 to_words(I32 a, I32 b) {
  return I16(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8));
}

GEMMSERVE_INLINE U8 to_bytes(I32 a, I32 b, I32 c, I32 d, I16 offset) {
  const auto words = [&](I32 x, I32 y) {
    return _mm256_adds_epi16(_mm256_packs_epi32(__m256i(x), __m256i(y)), __m256i(offset));
  };
  return U8(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(words(a, b), words(c, d)),
                                        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

GEMMSERVE_INLINE I16 fraction_product(I16 a, I16 b) {
  return I16(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

// A shuffle looks up only 16 entries, and gives 0 for a negative index. So each row of 16 is kept
// XOR the row before it. An index that falls by 16 from row to row reads every row up to its own
// and then turns negative, so the XOR of all reads is its entry.
class ByteTable {
 public:
  GEMMSERVE_INLINE explicit ByteTable(const uint8_t* entries) {
    GEMMSERVE_UNROLL
    for (size_t row = 0; row < 16; ++row) {
      rows_[row] = repeat16(entries + 16 * row);
      if (row % 8) rows_[row] ^= repeat16(entries + 16 * (row - 1));
    }
  }

  GEMMSERVE_INLINE U8 operator()(U8 x) const {
    U8 index = x & 127, lower{}, upper{};
    GEMMSERVE_UNROLL
    for (size_t row = 0; row < 8; ++row, index -= 16) {
      asm("" : "+v"(index));  // or each row gets a constant of its own, and those spill
      lower ^= shuffle(rows_[row], index);
      upper ^= shuffle(rows_[8 + row], index);
    }
    return x < 128 ? lower : upper;
  }

 private:
  GEMMSERVE_INLINE static U8 repeat16(const uint8_t* from) {
    return U8(_mm256_broadcastsi128_si256(load<__m128i>(from)));
  }

  GEMMSERVE_INLINE static U8 shuffle(U8 table, U8 index) {
    return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
  }

  U8 rows_[16];
};

}  // namespace gemmserve::avx2
