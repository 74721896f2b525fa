// The SIMD layer for any AArch64 CPU. portable/simd.h documents each primitive.
#pragma once

#include <arm_neon.h>

namespace gemmserve::neon {
constexpr unsigned kVectorBytes = 16;
}

#include "simd/vector.h"
// After vector.h, which it builds on.
#include "simd/partial.h"

namespace gemmserve::neon {

GEMMSERVE_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

GEMMSERVE_INLINE F32 dot(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }

GEMMSERVE_INLINE I32 dot(I32 sum, I16 a, I16 b) {
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

GEMMSERVE_INLINE I32 round_to_int(F32 x) { return vcvtnq_s32_f32(x); }

GEMMSERVE_INLINE I32 high_product(I32 a, I32 b) {
  return vuzp2q_s32(I32(vmull_s32(vget_low_s32(a), vget_low_s32(b))), I32(vmull_high_s32(a, b)));
}

GEMMSERVE_INLINE bool any(I32 mask) { return vmaxvq_u32(U32(mask)) != 0; }

GEMMSERVE_INLINE I32 widen(const uint8_t* from) {
  const uint8x8_t bytes = uint8x8_t(vdup_n_u32(load<uint32_t>(from)));
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}

GEMMSERVE_INLINE I32 widen(const int8_t* from) {
  const int8x8_t bytes = int8x8_t(vdup_n_u32(load<uint32_t>(from)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

GEMMSERVE_INLINE I32 widen(const int16_t* from) { return vmovl_s16(load<int16x4_t>(from)); }

GEMMSERVE_INLINE F32 widen(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

GEMMSERVE_INLINE void store_halves(Half* to, F32 x) { store(to, vcvt_f16_f32(x)); }

GEMMSERVE_INLINE I16 widen_to_words(const uint8_t* from) {
  return I16(vmovl_u8(load<uint8x8_t>(from)));
}

GEMMSERVE_INLINE I16 widen_to_words(const int8_t* from) { return vmovl_s8(load<int8x8_t>(from)); }

GEMMSERVE_INLINE I16 to_words(I32 a, I32 b) { return vqmovn_high_s32(vqmovn_s32(a), b); }

GEMMSERVE_INLINE U8 to_bytes(I32 a, I32 b, I32 c, I32 d, I16 offset) {
  return vqmovun_high_s16(vqmovun_s16(vqaddq_s16(to_words(a, b), offset)),
                          vqaddq_s16(to_words(c, d), offset));
}

GEMMSERVE_INLINE I16 fraction_product(I16 a, I16 b) { return vqrdmulhq_s16(a, b); }

// A lookup spans 64 entries, and leaves alone the lanes whose index is beyond them.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) {
    for (size_t i = 0; i < 4; ++i) quarters_[i] = vld1q_u8_x4(entries + 64 * i);
  }

  GEMMSERVE_INLINE U8 operator()(U8 x) const {
    U8 result = vqtbl4q_u8(quarters_[0], x);
    GEMMSERVE_UNROLL
    for (size_t i = 1; i < 4; ++i) result = vqtbx4q_u8(result, quarters_[i], x -= 64);
    return result;
  }

 private:
  uint8x16x4_t quarters_[4];
};

}  // namespace gemmserve::neon
