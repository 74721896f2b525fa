// Armv8.2's dot product: four int8 by four int8 in each lane.
#include "neon/matrix.h"

#include "neon/lanes.h"

namespace gemmserve::neon_dot {
namespace {

using namespace neon;

struct DotBytes : Words<5, 4> {
  static constexpr Operands kA = Operands::kInt8;
  static constexpr size_t kGroup = 4;
  template <int Lane>
  static GEMMSERVE_INLINE void add_lane(I32& sum, U8 row, I16 b) {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(b), "w"(row), "i"(Lane));
  }
};

}  // namespace

extern constexpr MatrixKernels kernels = {
    kFloats,
    tiled_kernel<ByLane<DotBytes>>("s8s8_5x16", 32),
    kWords,
};

}  // namespace gemmserve::neon_dot
