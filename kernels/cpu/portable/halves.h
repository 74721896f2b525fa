// Float16 by integer and float32 arithmetic.
#pragma once

namespace gemmserve::portable {

using HalfBits = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

GEMMSERVE_INLINE F32 widen(const Half* from) {
  const I32 bits = __builtin_convertvector(load<HalfBits>(from), I32), size = bits & 0x7fff;
  const I32 normal = (size << 13) + ((127 - 15) << 23), subnormal = I32(to_float(size) * 0x1p-24f);
  const I32 widened = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return F32(widened | (bits & 0x8000) << 16);
}

// To the nearest, ties to even.
GEMMSERVE_INLINE void store_halves(Half* to, F32 x) {
  const I32 size = I32(x) & INT32_MAX;
  const I32 normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const I32 subnormal = I32(F32(size) + 0.5f) & 0x7ff;  // beside a half, floats are 2^-24 apart
  const I32 number = F32(size) < 0x1p-14f ? subnormal : min(normal, splat<I32>(0x7c00));
  const I32 bits = (x == x ? number : splat<I32>(0x7e00)) | (I32(x) >> 16 & 0x8000);
  store(to, __builtin_convertvector(bits, HalfBits));
}

}  // namespace gemmserve::portable
