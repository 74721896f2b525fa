// The usual output stage, from int32 sums to 8 bits, for up to four vectors of columns. It is
// inline, so that a kernel can run it on sums that are still in registers.
#pragma once

#include "products/bytes.h"
#include "products/rescale.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Has a vector computed by this point, and not later.
GEMMSERVE_INLINE void pin([[maybe_unused]] I32& x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x));
#endif
}

// Made by Stage::prepare.
struct Requantizer {
  static constexpr size_t kColumns = 4 * kLanes;

  // Calls `work` with `form` as a constant.
  template <class Work>
  GEMMSERVE_INLINE void with_form(const Work& work) const {
    if (form == Form::kFloat) return work(std::integral_constant<Form, Form::kFloat>());
    if (form == Form::kFixed) return work(std::integral_constant<Form, Form::kFixed>());
    work(std::integral_constant<Form, Form::kSignedFixed>());
  }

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

  // The sums include `offsets`.
  template <Form F, size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void write_as(const I32 (&sums)[Rows][Vectors], uint8_t* to,
                                 size_t stride) const {
    // Column by column, which leaves the most registers to the sums.
    I32 results[Rows][4] = {};
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        results[r][v] = rescalers[v].apply<F>(sums[r][v]);
        if (Rows > 1) pin(results[r][v]);
      }
    }
    const ByteNarrower narrower = narrow;
    const size_t size = width;
    GEMMSERVE_UNROLL
    for (size_t r = 0; r < Rows; ++r, to += stride) store_first(to, narrower(results[r]), size);
  }

  // These sums lie in memory, and lack `offsets`.
  template <Form F, size_t Vectors>
  GEMMSERVE_INLINE void write_row(const uint8_t* from, uint8_t* to) const {
    I32 sums[1][Vectors];
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v)
      sums[0][v] = load<I32>(from + v * sizeof(I32)) + offsets[v];
    saturate(sums);
    write_as<F>(sums, to, 0);
  }

  template <size_t Rows, size_t Vectors>
  GEMMSERVE_INLINE void write(I32 (&sums)[Rows][Vectors], uint8_t* to, size_t stride) const {
    saturate(sums);
    with_form([&](auto form)
                  __attribute__((always_inline)) { write_as<form()>(sums, to, stride); });
  }

  I32 offsets[4];  // the bias, and what the input's zero point adds
  QuickRescaler rescalers[4];
  ByteNarrower narrow;
  U32 least[4], most[4];
  bool may_wrap;
  size_t width;
  Form form;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
