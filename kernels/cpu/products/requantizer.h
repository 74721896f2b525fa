// The usual output stage, from int32 sums to 8 bits, for up to four vectors of columns. It is
// inline, so that a kernel can run it on sums that are still in registers.
#pragma once

#include "products/bytes.h"
#include "products/rescale.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Made by Stage::prepare.
struct Requantizer {
  static constexpr size_t kColumns = 4 * kLanes;

  // Quantizers give a dead channel a bias near the end of int32's range, so adding it may wrap.
  // Such a sum keeps the sign of its bias, and as an unsigned number it is clamped to that sign's
  // half.
  template <size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void saturate(I32 (&sums)[Rows][Vectors]) const {
    if (__builtin_expect(!may_wrap, true)) return;
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) sums[r][v] = I32(clamp(U32(sums[r][v]), least[v], most[v]));
    }
  }

  template <Form F, size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void rescale(I32 (&sums)[Rows][Vectors]) const {
    // Column by column, which leaves the most registers to the sums.
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        sums[r][v] = rescalers[v].apply<F>(sums[r][v]);
        if (Rows > 1) pin(sums[r][v]);
      }
    }
  }

  template <size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void store_rows(const I32 (&values)[Rows][Vectors], uint8_t* to,
                                   size_t stride) const {
    const ByteNarrower narrower = narrow;
    const size_t size = width;
    GEMMSERVE_UNROLL
    for (size_t r = 0; r < Rows; ++r, to += stride) {
      I32 row[4] = {};
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) row[v] = values[r][v];
      const U8 bytes = narrower(row);
      // A masked store is slower across cache lines, and holds up a load that follows it.
      if (__builtin_expect(size == Vectors * kLanes, true)) {
        __builtin_memcpy(to, &bytes, Vectors * kLanes);
      } else {
        store_first(to, bytes, size);
      }
    }
  }

  // The sums include `offsets`.
  template <size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void write(I32 (&sums)[Rows][Vectors], uint8_t* to, size_t stride) const {
    saturate(sums);
    with_form(form, [&](auto known) __attribute__((always_inline)) { rescale<known()>(sums); });
    store_rows(sums, to, stride);
  }

  I32 offsets[4];  // the bias, what the input's zero point adds, and any origin
  QuickRescaler rescalers[4];
  ByteNarrower narrow;
  U32 least[4], most[4];
  bool may_wrap;
  size_t width;
  Form form;
  // The same for sums that lie in memory, and lack `offsets`.
  void (*write_rows)(const Requantizer&, Strided sums, Strided bytes, size_t rows);
};

}  // namespace gemmserve::GEMMSERVE_LAYER
