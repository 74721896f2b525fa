// 8-bit products on AMX's tile registers, and the rest as under AVX-512.
//
// Every tile is 16 rows of 64 bytes. Tiles 0 to 3 hold a square of 32 × 32 sums, 4 and 5 its rows
// of `a`, and 6 and 7 its two panels.
#include "simd/tiles.h"

namespace gemmserve::amx {
namespace {

using namespace avx512_vnni;

constexpr size_t kTileRows = 16, kTileBytes = 64;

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

template <bool TwoRows, bool TwoPanels>
void multiply_square(const Block& block, size_t row, size_t panel) {
  const size_t a_stride = block.a_stride, stride = block.sums_stride;
  const size_t panel_stride = block.panel_stride;
  const uint8_t* a = block.a + row * a_stride;
  const uint8_t* b = block.b + panel * panel_stride;
  uint8_t* const upper = block.sums + row * stride + panel * kTileBytes;
  uint8_t* const lower = upper + kTileRows * stride;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (const uint8_t* end = a + block.depth; a < end;
       a += kTileBytes, b += kTileRows * kTileBytes) {
    _tile_loadd(4, a, a_stride);

    _tile_loadd(6, b, kTileBytes);
    _tile_dpbusd(0, 4, 6);
    if (TwoPanels) {
      _tile_loadd(7, b + panel_stride, kTileBytes);
      _tile_dpbusd(1, 4, 7);
    }
    if (TwoRows) {
      _tile_loadd(5, a + kTileRows * a_stride, a_stride);
      _tile_dpbusd(2, 5, 6);
      if (TwoPanels) _tile_dpbusd(3, 5, 7);
    }
  }
  _tile_stored(0, upper, stride);
  if (TwoPanels) _tile_stored(1, upper + kTileBytes, stride);
  if (TwoRows) _tile_stored(2, lower, stride);
  if (TwoRows && TwoPanels) _tile_stored(3, lower + kTileBytes, stride);
}

template <bool TwoPanels>
void multiply_column(const Block& block, size_t panel) {
  size_t row = 0;

  for (; row + kTileRows < block.rows; row += 2 * kTileRows) {
    multiply_square<true, TwoPanels>(block, row, panel);
  }
  if (row < block.rows) multiply_square<false, TwoPanels>(block, row, panel);
}

void multiply_bytes(const Block& block) {
  size_t panel = 0;
  for (; panel + 2 <= block.panels; panel += 2) multiply_column<true>(block, panel);
  if (panel < block.panels) multiply_column<false>(block, panel);
}

}  // namespace

extern constexpr MatrixKernels kernels = {
    tiled_kernel<Floats<6, 4>>("f32_6x64", 30),
    {"u8s8_32x32", multiply_bytes, Operands::kUint8, kLanes, 4, kTileBytes, kTileRows,
     2 * kTileRows, 600, configure_tiles, release_tiles},
    tiled_kernel<Words<6, 4>>("s16_6x64", 55),
};

}  // namespace gemmserve::amx
