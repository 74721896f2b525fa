// 8-bit products on AMX's tile registers, and the rest as under AVX-512.
//
// Every tile is 16 rows of 64 bytes. Tiles 0 to 3 hold a square of 32 × 32 sums, 4 and 5 its rows
// of `a`, and 6 and 7 its two panels. The second-level cache can feed only one of those pairs at
// full speed, so the panels stream past the first level, and leave it to `a`.
#include "avx512_vnni/matrix.h"
#include "core/memory.h"
#include "products/backlog.h"

#ifdef GEMMSERVE_EMULATE_X86
#include "amx/emulation.h"
#endif

namespace gemmserve::amx {
namespace {

using namespace avx512;

constexpr size_t kTileRows = 16, kTileBytes = 64, kTileSize = kTileRows * kTileBytes;
constexpr size_t kFewRows = 4;             // for which tiles gain nothing
constexpr uint32_t kFewestRowsAtOnce = 4;  // of a backlog

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Another library may have used the tiles on this thread since the last time.
void configure_tiles() {
  static constexpr TileConfig kConfig;
  _tile_loadconfig(&kConfig);
}

void release_tiles() { _tile_release(); }

// Calls `meanwhile()` after each step.
template <bool TwoRows, bool TwoPanels, class Meanwhile>
GEMMSERVE_INLINE void multiply_square(const Block& block, size_t row, size_t panel,
                                      const Meanwhile& meanwhile) {
  const size_t a_stride = block.a_stride, stride = block.sums_stride;
  const size_t panel_stride = block.panel_stride, steps = block.depth / kTileBytes;
  const uint8_t* const rows = block.a + row * a_stride;
  const uint8_t* const panels = block.b + panel * panel_stride;
  uint8_t* const upper = block.sums + row * stride + panel * kTileBytes;
  uint8_t* const lower = upper + kTileRows * stride;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (const DepthRun* run = block.runs; run < block.runs + block.run_count; ++run) {
    const uint8_t *a = rows + run->a, *b = panels + run->b;
    for (size_t step = 0; step < steps; ++step, a += kTileBytes, b += kTileSize) {
      _tile_stream_loadd(6, b, kTileBytes);
      _tile_loadd(4, a, a_stride);
      _tile_dpbusd(0, 4, 6);
      if (TwoRows) {
        _tile_loadd(5, a + kTileRows * a_stride, a_stride);
        _tile_dpbusd(2, 5, 6);
      }
      if (TwoPanels) {
        _tile_stream_loadd(7, b + panel_stride, kTileBytes);
        _tile_dpbusd(1, 4, 7);
        if (TwoRows) _tile_dpbusd(3, 5, 7);
      }
      meanwhile();
    }
  }
  _tile_stored(0, upper, stride);
  if (TwoRows) _tile_stored(2, lower, stride);
  if (TwoPanels) _tile_stored(1, upper + kTileBytes, stride);
  if (TwoRows && TwoPanels) _tile_stored(3, lower + kTileBytes, stride);
}

template <bool TwoRows, class Meanwhile>
GEMMSERVE_INLINE void multiply_row(const Block& block, size_t row, const Meanwhile& meanwhile) {
  size_t panel = 0;
  for (; panel + 2 <= block.panels; panel += 2) {
    multiply_square<TwoRows, true>(block, row, panel, meanwhile);
  }
  if (panel < block.panels) multiply_square<TwoRows, false>(block, row, panel, meanwhile);
}

// Fetches weights in several streams at once, which keeps more lines under way than one would.
class Fetcher {
 public:
  Fetcher(Ahead ahead, uint32_t steps)
      : start_(ahead.next),
        stream_size_(round_up(ahead.size() / kStreams, kCacheLine)),
        lines_(stream_size_ / kCacheLine * kStreams),
        lines_each_((lines_ + steps - 1) / steps) {}

  GEMMSERVE_INLINE void step() {
    for (const uint32_t end = min(line_ + lines_each_, lines_); line_ < end; ++line_) {
      const size_t offset = line_ % kStreams * stream_size_ + line_ / kStreams * kCacheLine;
      __builtin_prefetch(start_ + offset, 0, 2);
    }
  }

 private:
  static constexpr uint32_t kStreams = 8;

  const uint8_t* const start_;
  const uint32_t stream_size_, lines_, lines_each_;
  uint32_t line_ = 0;
};

// Spreads the fetching ahead and the backlog evenly over the steps.
void multiply_bytes(const Block& given) {
  auto* const backlog = static_cast<Backlog*>(given.backlog);
  if (!backlog && given.rows <= kFewRows) return avx512_vnni::multiply_bytes(given);
  const Block block = given;
  const size_t squares = divide_up(block.rows, 2 * kTileRows) * divide_up(block.panels, 2);
  const uint32_t steps = squares * block.run_count * block.depth / kTileBytes;
  Fetcher fetcher(block.ahead, steps);
  const uint32_t rows = backlog ? backlog->rows() : 0;
  const uint32_t rows_each = max<uint32_t>((rows + steps - 1) / steps, kFewestRowsAtOnce);
  const uint32_t interval = rows ? steps / ((rows + rows_each - 1) / rows_each) : 0;
  uint32_t countdown = rows ? 1 : steps + 1;
  const auto meanwhile = [&]() __attribute__((always_inline)) {
    fetcher.step();
    if (--countdown) return;
    backlog->requantize(rows_each);
    countdown = interval;
  };
  asm volatile("" ::: "memory");  // GCC does not know that tile loads read memory
  size_t row = 0;
  for (; row + kTileRows < block.rows; row += 2 * kTileRows) {
    multiply_row<true>(block, row, meanwhile);
  }
  if (row < block.rows) multiply_row<false>(block, row, meanwhile);
  asm volatile("" ::: "memory");
}

}  // namespace

extern constexpr MatrixKernels kernels = {
    kFloats,
    {"u8s8_32x32", multiply_bytes, Operands::kUint8, 4, kTileBytes, kTileRows, 2 * kTileRows, 600,
     Fusion::kBacklog, configure_tiles, release_tiles},
    avx512_vnni::kWords,
};

}  // namespace gemmserve::amx
