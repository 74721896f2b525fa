#include "neon/matrix.h"

#include "neon/lanes.h"

namespace gemmserve::neon {
namespace {

struct LaneFloats : Floats<kFloats.tile_rows, 4> {
  template <int Lane>
  static GEMMSERVE_INLINE void add_lane(F32& sum, U8 row, F32 b) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(b), "w"(row), "i"(Lane));
  }
};

// Arm widens and adds one product at a time, so loading takes the pairs of a panel apart.
struct LaneWords : Words<kWords.tile_rows, 4> {
  static GEMMSERVE_INLINE I16 load_b(const uint8_t* b) {
    return I16(vqtbl1q_u8(vld1q_u8(b), U8{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
  }
  template <int Lane>
  static GEMMSERVE_INLINE void add_lane(I32& sum, U8 row, I16 b) {
    asm volatile("smlal %0.4s, %1.4h, %2.h[%3]" : "+w"(sum) : "w"(b), "x"(row), "i"(2 * Lane));
    asm volatile("smlal2 %0.4s, %1.8h, %2.h[%3]" : "+w"(sum) : "w"(b), "x"(row), "i"(2 * Lane + 1));
  }
};

// Each product goes to 32 bits before it meets another: twice -128·-128 does not fit 16.
struct BytePairs {
  using Sum = I32;
  static constexpr Operands kA = Operands::kInt8;
  static constexpr size_t kGroup = 2, kBBytes = kGroup * kLanes, kRows = 5, kPanels = 4;
};

template <>
struct DepthLoop<BytePairs> {
  template <size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void run(I32 (&sums)[Rows][Panels], const uint8_t* a, size_t a_stride,
                                   const uint8_t* b, size_t panel_stride, size_t steps,
                                   Prefetcher&) {
    for (; steps > 0; --steps, a += BytePairs::kGroup, b += BytePairs::kBBytes) {
      int8x8_t columns[Panels];
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Panels; ++p) columns[p] = load<int8x8_t>(b + p * panel_stride);
      int16x4_t pair = broadcast(a);
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        // The small cores that lack dot products run in order, so no result is used at once.
        I16 products[Panels];
        GEMMSERVE_UNROLL
        for (size_t p = 0; p < Panels; ++p) {
          asm volatile("smull %0.8h, %1.8b, %2.8b"
                       : "=w"(products[p])
                       : "w"(columns[p]), "w"(pair));
        }
        if (r + 1 < Rows) pair = broadcast(a + (r + 1) * a_stride);
        GEMMSERVE_UNROLL
        for (size_t p = 0; p < Panels; ++p) {
          asm volatile("sadalp %0.4s, %1.8h" : "+w"(sums[r][p]) : "w"(products[p]));
        }
      }
    }
  }

  // The compiler would go by way of a general register.
  static GEMMSERVE_INLINE int16x4_t broadcast(const uint8_t* from) {
    int16x4_t pair;
    asm volatile("ld1r {%0.4h}, %1"
                 : "=w"(pair)
                 : "Q"(*reinterpret_cast<const uint8_t (*)[2]>(from)));
    return pair;
  }
};

}  // namespace

void multiply_floats(const Block& block) { multiply<ByLane<LaneFloats>>(block); }

void multiply_words(const Block& block) { multiply<ByLane<LaneWords>>(block); }

extern constexpr MatrixKernels kernels = {kFloats, tiled_kernel<BytePairs>("s8s8_5x16", 8), kWords};

}  // namespace gemmserve::neon
