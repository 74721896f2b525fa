#include "avx512_vnni/matrix.h"

#include "avx512_vnni/dot.h"
#include "simd/tiles.h"

namespace gemmserve::avx512_vnni {
namespace {

using namespace avx512;

struct FusedBytes : ByteQuads<kBytes.tile_rows, 4> {
  // The output stage runs beside the next tile, on the units that cannot multiply.
  static constexpr bool kRequantizes = true;
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) { return dot(sum, U8(a), U8(b)); }
};

struct FusedWords : Words<kWords.tile_rows, 4> {
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) { return fused_dot(sum, a, b); }
};

}  // namespace

void multiply_bytes(const Block& block) { multiply<FusedBytes>(block); }

void multiply_words(const Block& block) { multiply<FusedWords>(block); }

extern constexpr MatrixKernels kernels = {kFloats, kBytes, kWords};

}  // namespace gemmserve::avx512_vnni
