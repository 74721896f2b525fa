// A matrix kernel (see Block in core/isa.h) made from a description of one multiply-add.
//
// A panel is one vector of sums wide. A tile keeps rows × panels such vectors in registers; at each
// step it loads one vector from each panel, and broadcasts one group from each row. `Op` has:
//
//   Sum                          F32 or I32
//   kA, kGroup                   as in MatrixKernel
//   kABytes, kBBytes             what one step takes from a row and from a panel
//   kRows, kPanels               the largest tile; tiles of fewer rows span more panels
//   load_a(p), load_b(p)         the operands of a step
//   multiply_add(sum, a, b)
#pragma once

#include "core/isa.h"
#include "core/memory.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
// Several instruction sets share a layer, and each needs its own copy of all this.
namespace {

// Fetches weights into the second-level cache, a few lines of each panel at a time.
struct Prefetcher {
  const uint8_t* next;
  size_t pace;  // bytes a step

  template <size_t Steps, size_t Panels, size_t Lines>
  GEMMSERVE_INLINE void fetch(size_t panel_stride) {
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Panels * Lines; ++i) {
      __builtin_prefetch(next + i / Lines * panel_stride + i % Lines * kCacheLine, 0, 2);
    }
    next += Steps * pace;
  }
};

// Adds one or more steps to a tile. An `Op` that walks the depth in another way specializes this.
template <class Op>
struct DepthLoop {
  template <class Sum, size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void run(Sum (&sums)[Rows][Panels], const uint8_t* a, size_t a_stride,
                                   const uint8_t* b, size_t panel_stride, size_t steps,
                                   Prefetcher& ahead) {
    const auto step = [&]() __attribute__((always_inline)) {
      decltype(Op::load_b(b)) columns[Panels];
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Panels; ++p) columns[p] = Op::load_b(b + p * panel_stride);
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        const auto group = Op::load_a(a + r * a_stride);
        GEMMSERVE_UNROLL
        for (size_t p = 0; p < Panels; ++p) {
          sums[r][p] = Op::multiply_add(sums[r][p], group, columns[p]);
        }
      }
      a += Op::kABytes;
      b += Op::kBBytes;
    };
    constexpr size_t kSteps = Rows * Panels * Op::kABytes > 48 ? 2 : 4;
    // Tall tiles come at least two to a column.
    constexpr size_t kBytes = kSteps * Op::kBBytes / (2 * Rows > Op::kRows ? 2 : 1);
    for (; steps >= kSteps; steps -= kSteps) {
      ahead.fetch<kSteps, Panels, divide_up(kBytes, kCacheLine)>(panel_stride);
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kSteps; ++i) step();
    }
#pragma GCC unroll 1
    for (; steps > 0; --steps) step();
  }
};

template <class Op, size_t Rows, size_t Panels>
GEMMSERVE_INLINE void multiply_tile(const Block& block, size_t row, size_t panel,
                                    Prefetcher& ahead) {
  using Sum = typename Op::Sum;
  const size_t a_stride = block.a_stride, panel_stride = block.panel_stride;
  const size_t sums_stride = block.sums_stride;
  const uint8_t* a = block.a + row * a_stride;
  const uint8_t* b = block.b + panel * panel_stride;
  uint8_t* const out = block.sums + row * sums_stride + panel * sizeof(Sum);

  Sum sums[Rows][Panels] = {};
  DepthLoop<Op>::run(sums, a, a_stride, b, panel_stride, block.depth / Op::kGroup, ahead);
  GEMMSERVE_UNROLL
  for (size_t r = 0; r < Rows; ++r) {
    GEMMSERVE_UNROLL
    for (size_t p = 0; p < Panels; ++p) store(out + r * sums_stride + p * sizeof(Sum), sums[r][p]);
  }
}

// `count` tiles of `rows` rows, one below the other.
template <class Op, size_t Rows, size_t Panels>
__attribute__((noinline)) void multiply_tiles(const Block& block, size_t row, size_t panel,
                                              size_t rows, size_t count, Prefetcher& prefetcher) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_tiles<Op, Rows - 1, Panels>(block, row, panel, rows, count, prefetcher);
  }
  Prefetcher ahead = prefetcher;
  for (; count > 0; --count, row += Rows) multiply_tile<Op, Rows, Panels>(block, row, panel, ahead);
  prefetcher = ahead;
}

// All rows of `Panels` panels. `next` is the start of the panels that will follow them.
template <class Op, size_t Rows, size_t Panels>
GEMMSERVE_INLINE void multiply_column(const Block& block, size_t panel, const uint8_t* next) {
  constexpr size_t kLead = 512, kLargestColumn = 512 << 10;
  // Tiles of nearly equal height, since a last one of a row or two would wait on its own sums.
  const uint32_t all = block.rows, tiles = divide_up(all, Rows), rows = all / tiles,
                 taller = all % tiles;
  // Several tiles share the fetching of the next column. A single one streams its own.
  Prefetcher ahead{next, uint32_t(Op::kBBytes + tiles - 1) / tiles};
  if (tiles == 1 || Panels * block.panel_stride > kLargestColumn) {
    ahead.fetch<0, Panels, kLead / kCacheLine>(block.panel_stride);
    ahead = {block.b + panel * block.panel_stride + kLead, Op::kBBytes};
  }
  if (taller) multiply_tiles<Op, Rows, Panels>(block, 0, panel, rows + 1, taller, ahead);
  multiply_tiles<Op, Rows, Panels>(block, taller * (rows + 1), panel, rows, tiles - taller, ahead);
}

template <class Op, size_t Rows, size_t Panels>
void multiply_panels(const Block& block, size_t panel) {
  for (; panel + Panels <= block.panels; panel += Panels) {
    multiply_column<Op, Rows, Panels>(block, panel,
                                      block.b + (panel + Panels) * block.panel_stride);
  }
  if constexpr (Panels > 1) {
    if (panel < block.panels) multiply_panels<Op, Op::kRows, (Panels + 1) / 2>(block, panel);
  }
}

template <class Op>
void multiply(const Block& block) {
  constexpr size_t kFewRows = Op::kRows / 3;
  if (block.rows <= kFewRows) return multiply_panels<Op, kFewRows, 2 * Op::kPanels>(block, 0);
  multiply_panels<Op, Op::kRows, Op::kPanels>(block, 0);
}

template <class Op>
constexpr MatrixKernel tiled_kernel(const char* name, size_t macs_per_cycle) {
  return {name, multiply<Op>, Op::kA, kLanes, Op::kGroup, Op::kGroup, 1, Op::kRows, macs_per_cycle};
}

// The multiply-adds that every layer has.

template <size_t Rows, size_t Panels>
struct Floats {
  using Sum = F32;
  static constexpr Operands kA = Operands::kFloat32;
  static constexpr size_t kGroup = 1, kABytes = 4, kBBytes = kVectorBytes;
  static constexpr size_t kRows = Rows, kPanels = Panels;
  static GEMMSERVE_INLINE F32 load_a(const uint8_t* a) { return splat<F32>(load<float>(a)); }
  static GEMMSERVE_INLINE F32 load_b(const uint8_t* b) { return load<F32>(b); }
  static GEMMSERVE_INLINE F32 multiply_add(F32 sum, F32 a, F32 b) { return dot(sum, a, b); }
};

template <size_t Rows, size_t Panels>
struct Words {
  using Sum = I32;
  static constexpr Operands kA = Operands::kInt16;
  static constexpr size_t kGroup = 2, kABytes = 4, kBBytes = kVectorBytes;
  static constexpr size_t kRows = Rows, kPanels = Panels;
  static GEMMSERVE_INLINE I16 load_a(const uint8_t* a) { return I16(splat<I32>(load<int32_t>(a))); }
  static GEMMSERVE_INLINE I16 load_b(const uint8_t* b) { return load<I16>(b); }
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, I16 a, I16 b) { return dot(sum, a, b); }
};

// For an instruction set to complete with a multiply_add of four uint8 by four int8.
template <size_t Rows, size_t Panels>
struct ByteQuads : Words<Rows, Panels> {
  static constexpr Operands kA = Operands::kUint8;
  static constexpr size_t kGroup = 4;
};

// The weights stay 8 bits in memory, and widen as they are loaded.
template <size_t Rows, size_t Panels>
struct WidenedBytes : Words<Rows, Panels> {
  static constexpr size_t kBBytes = kVectorBytes / 2;
  static GEMMSERVE_INLINE I16 load_b(const uint8_t* b) {
    return widen_to_words(reinterpret_cast<const int8_t*>(b));
  }
};

}  // namespace
}  // namespace gemmserve::GEMMSERVE_LAYER
