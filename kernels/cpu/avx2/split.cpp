// The products with tamed weights. See split.h.
#include "avx2/split.h"

#include "core/memory.h"
#include "simd/tiles.h"

namespace gemmserve::avx2 {
namespace {

// In each lane, the weights of `Vectors` vectors meet.
template <size_t Vectors>
struct TamedBytes {
  using Sum = I32;
  static constexpr size_t kGroup = 4 * Vectors, kABytes = kGroup, kBBytes = Vectors * kVectorBytes;
  static constexpr size_t kRows = 4, kPanels = 2;

  struct Weights {
    __m256i vectors[Vectors];
  };

  static GEMMSERVE_INLINE const uint8_t* load_a(const uint8_t* a) { return a; }
  static GEMMSERVE_INLINE Weights load_b(const uint8_t* b) {
    Weights weights;
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) weights.vectors[v] = load<__m256i>(b + v * kVectorBytes);
    return weights;
  }
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, const uint8_t* a, const Weights& b) {
    I16 lanes{};
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      lanes += I16(_mm256_maddubs_epi16(_mm256_set1_epi32(load<int32_t>(a + 4 * v)), b.vectors[v]));
    }
    return dot(sum, lanes, splat<I16>(1));
  }
};

using Twos = TamedBytes<1>;
using Fours = TamedBytes<2>;

void multiply_fours(const Block& block, const Outliers& of_twos, const Outliers& of_fours) {
  const size_t panel_size = block.depth * kLanes;
  Block tamed = block;
  tamed.panel_stride = spread(panel_size + kVectorBytes);
  const Scratch copies(Fours::kPanels * tamed.panel_stride);
  tamed.b = copies.data();
  for (size_t panel = 0; panel < block.panels; panel += Fours::kPanels) {
    tamed.panels = min(Fours::kPanels, block.panels - panel);
    tamed.sums = block.sums + panel * sizeof(I32);
    for (size_t p = 0; p < tamed.panels; ++p) {
      uint8_t* const copy = copies.data() + p * tamed.panel_stride;
      const uint8_t* const original = block.b + (panel + p) * block.panel_stride;
      for (size_t i = 0; i < panel_size; i += kVectorBytes) store(copy + i, load<U8>(original + i));
      move_outliers(copy, of_twos.from_column((panel + p) * kLanes), kOutlierUnit);
      move_outliers(copy, of_fours.from_column((panel + p) * kLanes), -kOutlierUnit);
    }
    const uint8_t* const next = block.b + (panel + Fours::kPanels) * block.panel_stride;
    Prefetcher ahead({next, next + Fours::kPanels * block.panel_stride}, turns_of<Fours>(tamed),
                     false);
    if (tamed.panels == Fours::kPanels) {
      multiply_column<Fours, Fours::kRows, Fours::kPanels>(tamed, 0, ahead);
    } else {
      multiply_column<Fours, Fours::kRows, 1>(tamed, 0, ahead);
    }
  }
}

void multiply_split(const Block& block, const uint8_t* transposed, const Outliers& of_twos,
                    const Outliers& of_fours) {
  if (of_fours.starts) {
    multiply_fours(block, of_twos, of_fours);
  } else {
    multiply<Twos>(block);
  }
  add_outliers(block, transposed, of_fours.starts ? of_fours : of_twos);
}

}  // namespace

extern constexpr SplitKernel split_kernel = {
    {"u8s8_split2_4x16", nullptr, Operands::kUint8, 4, 8, 1, Twos::kRows, 28},
    {"u8s8_split4_4x16", nullptr, Operands::kUint8, 4, 8, 1, 16, 32},
    take_outliers,
    transpose_bands,
    multiply_split,
};

}  // namespace gemmserve::avx2
