// Arm multiplies by one lane of a register as quickly as by a whole one. So one load brings four
// steps of a row, where simd/tiles.h would broadcast each.
//
// All Arm kernels write their multiplications as volatile assembly, which stays in the order given.
// With intrinsics, GCC and Clang hoist so many loads that the sums spill.
#pragma once

#include "simd/tiles.h"

namespace gemmserve::neon {
namespace {

// `Op` takes four bytes of a row at each step, and has `add_lane<Lane>(sum, row, b)`. Five rows by
// four panels take 29 of the 32 registers, and 20 sums keep four pipes of four cycles busy.
template <class Op>
struct ByLane : Op {};

template <class Op>
struct DepthLoop<ByLane<Op>> {
  template <class Sum, size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void run(Sum (&sums)[Rows][Panels], const uint8_t* a, size_t a_stride,
                                   const uint8_t* b, size_t panel_stride, size_t steps,
                                   Prefetcher&) {
    U8 rows[Rows];
    for (; steps >= 4; steps -= 4, a += 4 * Op::kABytes, b += 4 * Op::kBBytes) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) rows[r] = vld1q_u8(a + r * a_stride);
      step<0>(sums, rows, b, panel_stride);
      step<1>(sums, rows, b, panel_stride);
      step<2>(sums, rows, b, panel_stride);
      step<3>(sums, rows, b, panel_stride);
    }
    for (; steps > 0; --steps, a += Op::kABytes, b += Op::kBBytes) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) rows[r] = U8(Op::load_a(a + r * a_stride));
      step<0>(sums, rows, b, panel_stride);
    }
  }

  template <int Lane, class Sum, size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void step(Sum (&sums)[Rows][Panels], const U8 (&rows)[Rows],
                                    const uint8_t* b, size_t panel_stride) {
    decltype(Op::load_b(b)) columns[Panels];
    GEMMSERVE_UNROLL
    for (size_t p = 0; p < Panels; ++p) {
      columns[p] = Op::load_b(b + p * panel_stride + Lane * Op::kBBytes);
    }
    GEMMSERVE_UNROLL
    for (size_t p = 0; p < Panels; ++p) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r)
        Op::template add_lane<Lane>(sums[r][p], rows[r], columns[p]);
    }
  }
};

}  // namespace
}  // namespace gemmserve::neon
