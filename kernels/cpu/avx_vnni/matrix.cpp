// AVX2 with VNNI's dot products. They are written in assembly because, with the intrinsics, GCC
// copies every sum to another register and back at each step.
#include "simd/tiles.h"

namespace gemmserve::avx_vnni {
namespace {

using namespace avx2;

struct FusedBytes : ByteQuads<6, 2> {
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

struct FusedWords : Words<6, 2> {
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

}  // namespace

extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<6, 2>>("f32_6x16", 16),
    tiled_kernel<FusedBytes>("u8s8_6x16", 60),
    tiled_kernel<FusedWords>("s16_6x16", 30),
};

}  // namespace gemmserve::avx_vnni
