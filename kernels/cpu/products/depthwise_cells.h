// The 32-bit cells of depthwise.cpp. Each holds one channel of `kTaps` lines, for one `dot`.
//
// `join` makes vectors of cells from as many channels of each line, and may read those of one more
// if their number is odd. Integers are made unsigned with `flip`.
#pragma once

#include <utility>

#include "simd.h"

#ifdef GEMMSERVE_AVX512_LAYER
#include "avx512_vnni/dot.h"
#endif

namespace gemmserve::GEMMSERVE_LAYER {

struct FloatCells {
  using Input = float;
  using Weight = float;
  using Cells = F32;
  using Sum = F32;
  static constexpr const char* kName = "depthwise_f32";
  static constexpr size_t kTaps = 1;

  template <size_t Vectors>
  static GEMMSERVE_INLINE void join(const uint8_t* const (&lines)[kTaps], U8,
                                    F32 (&cells)[Vectors]) {
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) cells[v] = load<F32>(lines[0] + v * kVectorBytes);
  }
};

struct WordCells {
  using Input = uint8_t;
  using Weight = int16_t;
  using Cells = I16;
  using Sum = I32;
  static constexpr const char* kName = "depthwise_s16";
  static constexpr size_t kTaps = 2;

  template <size_t Vectors>
  static GEMMSERVE_INLINE void join(const uint8_t* const (&lines)[kTaps], U8 flip,
                                    I16 (&cells)[Vectors]) {
    constexpr auto kBytes = std::make_index_sequence<sizeof(Half)>();
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      const Half upper = load<Half>(lines[0] + v / 2 * sizeof(Half)) ^ load<Half>(&flip);
      const Half lower = load<Half>(lines[1] + v / 2 * sizeof(Half)) ^ load<Half>(&flip);
      cells[v] = v % 2 ? zip<kLanes>(upper, lower, kBytes) : zip<0>(upper, lower, kBytes);
    }
  }

 private:
  using Half = uint8_t __attribute__((vector_size(kVectorBytes / 2)));

  template <size_t First, size_t... I>
  static GEMMSERVE_INLINE I16 zip(Half a, Half b, std::index_sequence<I...>) {
    const Half pairs = __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * sizeof(Half))...);
    return widen_to_words(reinterpret_cast<const uint8_t*>(&pairs));
  }
};

#ifdef GEMMSERVE_AVX512_LAYER
// Only for a CPU with VNNI.
struct ByteCells {
  using Input = uint8_t;
  using Weight = int8_t;
  using Cells = U8;
  using Sum = I32;
  static constexpr const char* kName = "depthwise_u8s8";
  static constexpr size_t kTaps = 4;

  template <size_t Vectors>
  static GEMMSERVE_INLINE void join(const uint8_t* const (&lines)[kTaps], U8 flip,
                                    U8 (&cells)[Vectors]) {
    const auto read = [&](size_t i) {
      return Vectors > 2 ? load<U8>(lines[i]) : U8(_mm512_castsi256_si512(load<__m256i>(lines[i])));
    };
    U8 all[4];
    interleave({read(0), read(1), read(2), read(3)}, all);
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) cells[v] = all[v] ^ flip;
  }
};
#else
using ByteCells = WordCells;
#endif

}  // namespace gemmserve::GEMMSERVE_LAYER
