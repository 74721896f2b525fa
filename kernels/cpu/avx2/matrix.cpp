#include "avx2/split.h"
#include "simd/tiles.h"

namespace gemmserve::avx2 {

extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<6, 2>>("f32_6x16", 16),
    tiled_kernel<WidenedBytes<6, 2>>("u8s8_6x16", 26),
    tiled_kernel<Words<6, 2>>("s16_6x16", 26),
    &split_kernel,
};

}  // namespace gemmserve::avx2
