// Arm's int8 matrix multiply. One usmmla takes two rows of eight uint8 and two columns of eight
// int8, and adds to a square of sums, held as [upper left, upper right, lower left, lower right].
#include "neon/matrix.h"

#include "simd/tiles.h"

namespace gemmserve::neon {
namespace {

struct ByteSquares {
  using Sum = I32;
  static constexpr Operands kA = Operands::kUint8;
  static constexpr size_t kGroup = 8, kBBytes = kGroup * kLanes, kRows = 6, kPanels = 4;
};

GEMMSERVE_INLINE void add_square(I32& sums, uint8x16_t rows, int8x16_t columns) {
  asm volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
}

// Turns two rows of four sums into the left and the right square, and back.
GEMMSERVE_INLINE void swap_corners(I32& first, I32& second) {
  const int64x2_t x = int64x2_t(first), y = int64x2_t(second);
  first = I32(vzip1q_s64(x, y));
  second = I32(vzip2q_s64(x, y));
}

template <>
struct DepthLoop<ByteSquares> {
  template <size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void run(I32 (&sums)[Rows][Panels], const uint8_t* a, size_t a_stride,
                                   const uint8_t* b, size_t panel_stride, size_t steps,
                                   Prefetcher&) {
    // An odd last row pairs with itself.
    constexpr size_t kPairs = (Rows + 1) / 2;
    const auto lower = [](size_t pair) { return min(2 * pair + 1, Rows - 1); };
    I32 left[kPairs][Panels], right[kPairs][Panels];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kPairs; ++i) {
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Panels; ++p) {
        swap_corners(left[i][p] = sums[2 * i][p], right[i][p] = sums[lower(i)][p]);
      }
    }
    do {
      uint8x16_t pairs[kPairs];
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kPairs; ++i) {
        pairs[i] = vcombine_u8(vld1_u8(a + 2 * i * a_stride), vld1_u8(a + lower(i) * a_stride));
      }
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Panels; ++p) {
        const int8x16_t left_columns = load<int8x16_t>(b + p * panel_stride);
        const int8x16_t right_columns = load<int8x16_t>(b + p * panel_stride + kVectorBytes);
        GEMMSERVE_UNROLL
        for (size_t i = 0; i < kPairs; ++i) {
          add_square(left[i][p], pairs[i], left_columns);
          add_square(right[i][p], pairs[i], right_columns);
        }
      }
      a += ByteSquares::kGroup;
      b += ByteSquares::kBBytes;
    } while (--steps);
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kPairs; ++i) {
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Panels; ++p) {
        swap_corners(left[i][p], right[i][p]);
        sums[lower(i)][p] = right[i][p];
        sums[2 * i][p] = left[i][p];
      }
    }
  }
};

}  // namespace
}  // namespace gemmserve::neon

namespace gemmserve::neon_i8mm {

extern constexpr MatrixKernels kernels = {
    neon::kFloats,
    neon::tiled_kernel<neon::ByteSquares>("u8s8_6x16", 64),
    neon::kWords,
};

}  // namespace gemmserve::neon_i8mm
