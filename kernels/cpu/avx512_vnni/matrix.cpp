#include "simd/tiles.h"

namespace gemmserve::avx512_vnni {
namespace {

struct Bytes : ByteQuads<6, 4> {
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace

extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<6, 4>>("f32_6x64", 30),
    tiled_kernel<Bytes>("u8s8_6x64", 110),
    tiled_kernel<Words<6, 4>>("s16_6x64", 55),
};

}  // namespace gemmserve::avx512_vnni
