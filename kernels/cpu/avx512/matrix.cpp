#include "avx512/matrix.h"

#include "simd/tiles.h"

namespace gemmserve::avx512 {

void multiply_floats(const Block& block) { multiply<Floats<kFloats.tile_rows, 4>>(block); }

extern constexpr MatrixKernels kernels = {
    kFloats,
    tiled_kernel<WidenedBytes<6, 4>>("u8s8_6x64", 30),
    tiled_kernel<Words<6, 4>>("s16_6x64", 30),
};

}  // namespace gemmserve::avx512
