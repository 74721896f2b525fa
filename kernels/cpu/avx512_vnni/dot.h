// VNNI's dot products on 512 bits. They are written in assembly because, with the intrinsics, GCC
// copies every sum to another register and back at each step. So any code of the layer can hold
// them, and must take care to run them only where the CPU has VNNI.
#pragma once

#include "simd.h"

namespace gemmserve::avx512 {

// The layer's `dot`, in one instruction.
GEMMSERVE_INLINE I32 fused_dot(I32 sum, I16 a, I16 b) {
#ifdef GEMMSERVE_EMULATE_X86
  return dot(sum, a, b);
#else
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

// sum + the four products in each lane, of uint8 `a` and int8 `b`.
GEMMSERVE_INLINE I32 dot(I32 sum, U8 a, U8 b) {
#ifdef GEMMSERVE_EMULATE_X86
  return dot(dot(sum, I16(a) & 0xff, I16(b) << 8 >> 8), I16(a) >> 8 & 0xff, I16(b) >> 8);
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

}  // namespace gemmserve::avx512
