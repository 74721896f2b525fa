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
//   kRequantizes                 optional: true for Fusion::kRequantizer
#pragma once

#include "core/isa.h"
#include "core/memory.h"
#include "products/requantizer.h"
#include "simd/prefetcher.h"

namespace gemmserve::GEMMSERVE_LAYER {
// Several instruction sets share a layer, and each needs its own copy of all this.
namespace {

template <class Op>
constexpr size_t kStepsInTurn = Op::kBBytes < kVectorBytes ? 4 : 2;

// About how many turns the loop over the depth takes in a block.
template <class Op>
size_t turns_of(const Block& block) {
  const size_t tiles = divide_up(block.rows, Op::kRows) * divide_up(block.panels, Op::kPanels);
  return tiles * block.run_count * (block.depth / (Op::kGroup * kStepsInTurn<Op>));
}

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
      asm volatile("" ::: "memory");  // or the next step's loads come early, and push sums aside
    };
    constexpr size_t kSteps = kStepsInTurn<Op>;
    ahead.repeat<Panels, kSteps * Op::kBBytes>(steps / kSteps, b, panel_stride,
                                               [&]() __attribute__((always_inline)) {
                                                 GEMMSERVE_UNROLL
                                                 for (size_t i = 0; i < kSteps; ++i) step();
                                               });
#pragma GCC unroll 1
    for (steps %= kSteps; steps > 0; --steps) step();
  }
};

template <class Op, class = void>
constexpr bool kRequantizes = false;
template <class Op>
constexpr bool kRequantizes<Op, std::enable_if_t<Op::kRequantizes>> = true;

// Volatile, so that they are read only once a tile is summed. GCC 13 would otherwise hold them in
// registers all along, and keep a sum on the stack.
const volatile float kLateZero = 0, kLateNan = __builtin_nanf("");

template <class Op, size_t Rows, size_t Panels>
GEMMSERVE_INLINE void multiply_tile(const Block& block, const uint8_t* a, const uint8_t* b,
                                    uint8_t* out, size_t panel, Prefetcher& ahead) {
  using Sum = typename Op::Sum;
  constexpr bool kMayRequantize = kRequantizes<Op> && Panels <= 4;
  const auto* const requantizer = static_cast<const Requantizer*>(block.requantizer);
  Sum sums[Rows][Panels] = {};
  if constexpr (kMayRequantize) {
    if (requantizer) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        GEMMSERVE_UNROLL
        for (size_t p = 0; p < Panels; ++p) sums[r][p] = requantizer->offsets[p];
      }
    }
  }
  const size_t stride = block.sums_stride;
  if constexpr (std::is_same_v<Sum, F32>) {
    if (block.resume) {
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        GEMMSERVE_UNROLL
        for (size_t p = 0; p < Panels; ++p)
          sums[r][p] = load<F32>(out + r * stride + p * sizeof(F32));
      }
    }
  }
  if (block.cold_sums) {  // stores that miss would wait for one another
    GEMMSERVE_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < Panels * kVectorBytes; i += kCacheLine) {
        __builtin_prefetch(out + r * stride + i, 1);
      }
    }
  }
  const DepthRun *run = block.runs, *const end = run + block.run_count;
  do {
    DepthLoop<Op>::run(sums, a + run->a, block.a_stride, b + run->b, block.panel_stride,
                       block.depth / Op::kGroup, ahead);
  } while (++run < end);
  if constexpr (kMayRequantize) {
    if (requantizer) return requantizer->write(sums, out, stride);
  }
  if constexpr (std::is_same_v<Sum, F32>) {
    const F32 zero = splat<F32>(kLateZero), nan = splat<F32>(kLateNan);
    GEMMSERVE_UNROLL
    for (size_t p = 0; p < Panels; ++p) {
      // As `finished_sum` and then the bias, since (sum + 0) + bias is sum + (bias + 0).
      const F32 bias = block.bias ? load<F32>(block.bias + (panel + p) * kLanes) + zero : zero;
      GEMMSERVE_UNROLL
      for (auto& row : sums) {
        const F32 x = row[p] + bias;
        row[p] = x == x ? x : nan;
      }
    }
  }
  GEMMSERVE_UNROLL
  for (size_t r = 0; r < Rows; ++r) {
    GEMMSERVE_UNROLL
    for (size_t p = 0; p < Panels; ++p) store(out + r * stride + p * sizeof(Sum), sums[r][p]);
  }
}

// `count` tiles of `rows` rows, one below the other.
template <class Op, size_t Rows, size_t Panels>
__attribute__((noinline)) void multiply_tiles(const Block& block, size_t row, size_t panel,
                                              size_t rows, size_t count, Prefetcher& ahead) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_tiles<Op, Rows - 1, Panels>(block, row, panel, rows, count, ahead);
  }
  const uint8_t* a = block.a + row * block.a_stride;
  const uint8_t* const b = block.b + panel * block.panel_stride;
  uint8_t* out = block.sums + row * block.sums_stride + panel * kVectorBytes;
  for (; count > 0; --count, a += Rows * block.a_stride, out += Rows * block.sums_stride) {
    multiply_tile<Op, Rows, Panels>(block, a, b, out, panel, ahead);
  }
}

// All rows of `Panels` panels.
template <class Op, size_t Rows, size_t Panels>
GEMMSERVE_INLINE void multiply_column(const Block& block, size_t panel, Prefetcher& ahead) {
  // Tiles of nearly equal height, since a last one of a row or two would wait on its own sums.
  const size_t tiles = divide_up(block.rows, Rows);
  size_t rows = Rows;
  while (rows * tiles > block.rows) --rows;
  const size_t taller = block.rows - rows * tiles;
  if (taller) multiply_tiles<Op, Rows, Panels>(block, 0, panel, rows + 1, taller, ahead);
  multiply_tiles<Op, Rows, Panels>(block, taller * (rows + 1), panel, rows, tiles - taller, ahead);
}

template <class Op, size_t Rows, size_t Panels>
void multiply_panels(const Block& block, size_t panel, Prefetcher& ahead) {
  for (; panel + Panels <= block.panels; panel += Panels) {
    multiply_column<Op, Rows, Panels>(block, panel, ahead);
  }
  if constexpr (Panels > 1) {
    constexpr size_t kFewer = Panels > Op::kPanels ? Op::kPanels : Panels - 1;
    if (panel < block.panels) multiply_panels<Op, Op::kRows, kFewer>(block, panel, ahead);
  }
}

template <class Op>
void multiply(const Block& block) {
  constexpr size_t kFewRows = Op::kRows / 3;
  Prefetcher ahead(block.ahead, turns_of<Op>(block), block.sole && block.rows <= Op::kRows);
  if (block.rows <= kFewRows)
    return multiply_panels<Op, kFewRows, 2 * Op::kPanels>(block, 0, ahead);
  multiply_panels<Op, Op::kRows, Op::kPanels>(block, 0, ahead);
}

template <class Op>
constexpr MatrixKernel tiled_kernel(const char* name, size_t macs_per_cycle) {
  return {name, multiply<Op>, Op::kA, Op::kGroup, Op::kGroup, 1, Op::kRows, macs_per_cycle};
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
