#include "simd/tiles.h"

namespace gemmserve::portable {

extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<4, 2>>("f32_4x8", 1),
    tiled_kernel<WidenedBytes<4, 2>>("u8s8_4x8", 2),
    tiled_kernel<Words<4, 2>>("s16_4x8", 2),
};

}  // namespace gemmserve::portable
