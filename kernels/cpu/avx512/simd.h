// The SIMD layer for AVX-512 F, BW, DQ and VL. portable/simd.h documents each primitive.
#pragma once

#define GEMMSERVE_AVX512_LAYER

#include <immintrin.h>

namespace gemmserve::avx512 {
constexpr unsigned kVectorBytes = 64;
}

#include "simd/vector.h"

namespace gemmserve::avx512 {

GEMMSERVE_INLINE __mmask64 first_bytes(size_t size) {
  return size >= 64 ? ~uint64_t{0} : (uint64_t{1} << size) - 1;
}

template <class V>
GEMMSERVE_INLINE V load_first(const void* from, size_t size) {
  return V(_mm512_maskz_loadu_epi8(first_bytes(size), from));
}

template <class V>
GEMMSERVE_INLINE void store_first(void* to, V value, size_t size) {
  _mm512_mask_storeu_epi8(to, first_bytes(size), __m512i(value));
}

GEMMSERVE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

GEMMSERVE_INLINE F32 dot(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }

GEMMSERVE_INLINE I32 dot(I32 sum, I16 a, I16 b) {
  // In assembly, or the compiler regroups a tile's sums and moves them between registers.
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(__m512i(a), __m512i(b))));
  return sum;
}

// cells[i / 16][i % 16] holds byte i of each of the four lines.
GEMMSERVE_INLINE void interleave(const U8 (&lines)[4], U8 (&cells)[4]) {
  // Unpacking works within each quarter of a register, so a permutation prepares the order.
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  __m512i x[4];
  GEMMSERVE_UNROLL
  for (size_t i = 0; i < 4; ++i) x[i] = _mm512_permutexvar_epi32(__m512i(order), __m512i(lines[i]));
  const __m512i low[2] = {_mm512_unpacklo_epi8(x[0], x[1]), _mm512_unpacklo_epi8(x[2], x[3])};
  const __m512i high[2] = {_mm512_unpackhi_epi8(x[0], x[1]), _mm512_unpackhi_epi8(x[2], x[3])};
  cells[0] = U8(_mm512_unpacklo_epi16(low[0], low[1]));
  cells[1] = U8(_mm512_unpackhi_epi16(low[0], low[1]));
  cells[2] = U8(_mm512_unpacklo_epi16(high[0], high[1]));
  cells[3] = U8(_mm512_unpackhi_epi16(high[0], high[1]));
}

GEMMSERVE_INLINE I32 round_to_int(F32 x) { return I32(_mm512_cvtps_epi32(x)); }

GEMMSERVE_INLINE I32 high_product(I32 a, I32 b) {
  const auto odd_lanes = [](I32 x) { return __m512i(_mm512_movehdup_ps(__m512(x))); };  // can load
  const __m512i even = _mm512_mul_epi32(__m512i(a), __m512i(b));
  const __m512i odd = _mm512_mul_epi32(odd_lanes(a), odd_lanes(b));
  return I32(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB));
}

GEMMSERVE_INLINE bool any(I32 mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

GEMMSERVE_INLINE I32 widen(const uint8_t* from) {
  return I32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

GEMMSERVE_INLINE I32 widen(const int8_t* from) {
  return I32(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

GEMMSERVE_INLINE I32 widen(const int16_t* from) {
  return I32(_mm512_cvtepi16_epi32(load<__m256i>(from)));
}

GEMMSERVE_INLINE F32 widen(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

GEMMSERVE_INLINE void store_halves(Half* to, F32 x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

GEMMSERVE_INLINE I16 widen_to_words(const uint8_t* from) {
  return I16(_mm512_cvtepu8_epi16(load<__m256i>(from)));
}

GEMMSERVE_INLINE I16 widen_to_words(const int8_t* from) {
  return I16(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

// Packing works within each quarter of a register, so a permutation restores the order.
GEMMSERVE_INLINE I16 to_words(I32 a, I32 b) {
  return I16(_mm512_permutexvar_epi64(__m512i{0, 2, 4, 6, 1, 3, 5, 7},
                                      _mm512_packs_epi32(__m512i(a), __m512i(b))));
}

GEMMSERVE_INLINE U8 to_bytes(I32 a, I32 b, I32 c, I32 d, I16 offset) {
  const auto words = [&](I32 x, I32 y) {
    return _mm512_adds_epi16(_mm512_packs_epi32(__m512i(x), __m512i(y)), __m512i(offset));
  };
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return U8(
      _mm512_permutexvar_epi32(__m512i(order), _mm512_packus_epi16(words(a, b), words(c, d))));
}

GEMMSERVE_INLINE I16 fraction_product(I16 a, I16 b) {
  return I16(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

// Without VBMI, only words can be looked up: each holds two entries.
class ByteTable {
 public:
  GEMMSERVE_INLINE explicit ByteTable(const uint8_t* entries) {
    for (size_t i = 0; i < 4; ++i) quarters_[i] = load<__m512i>(entries + 64 * i);
  }

  GEMMSERVE_INLINE U8 operator()(U8 x) const {
    const I16 odd = I16(x), even = odd << 8;
    const I16 low = pair(even), high = pair(odd);
    return U8(_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, __m512i(even & 0x100 ? low >> 8 : low),
                                     __m512i(odd & 0x100 ? high : high << 8)));
  }

 private:
  // The word that holds the entry for each lane's upper byte.
  GEMMSERVE_INLINE I16 pair(I16 x) const {
    const __m512i index = __m512i(x >> 9);
    return x < 0 ? I16(_mm512_permutex2var_epi16(quarters_[2], index, quarters_[3]))
                 : I16(_mm512_permutex2var_epi16(quarters_[0], index, quarters_[1]));
  }

  __m512i quarters_[4];
};

}  // namespace gemmserve::avx512
