#include "simd/tiles.h"

namespace gemmserve::avx2 {

// vpmaddubsw would be quicker than widening, but saturates.
extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<6, 2>>("f32_6x16", 16),
    tiled_kernel<WidenedBytes<6, 2>>("u8s8_6x16", 26),
    tiled_kernel<Words<6, 2>>("s16_6x16", 26),
};

}  // namespace gemmserve::avx2
