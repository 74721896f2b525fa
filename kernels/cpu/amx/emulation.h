// The tile instructions in plain C++, for tests. With these, any CPU that has AVX-512 runs the AMX
// path, and a sanitizer sees what it reads and writes.
#pragma once

#include "avx512_vnni/dot.h"

namespace gemmserve::amx::emulation {

using namespace avx512;

inline thread_local I32 tiles[8][16];

inline void load_tile(int tile, const uint8_t* from, size_t stride) {
  for (size_t r = 0; r < 16; ++r) tiles[tile][r] = load<I32>(from + r * stride);
}

inline void store_tile(int tile, uint8_t* to, size_t stride) {
  for (size_t r = 0; r < 16; ++r) store(to + r * stride, tiles[tile][r]);
}

__attribute__((no_sanitize("address", "undefined"))) inline void multiply_add(int sums, int a,
                                                                              int b) {
  for (size_t r = 0; r < 16; ++r) {
    I32 sum = tiles[sums][r];
    for (size_t k = 0; k < 16; ++k) sum = dot(sum, U8(splat<I32>(tiles[a][r][k])), U8(tiles[b][k]));
    tiles[sums][r] = sum;
  }
}

}  // namespace gemmserve::amx::emulation

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _tile_loadconfig(config) static_cast<void>(config)
#define _tile_release() void()
#define _tile_zero(tile) std::memset(emulation::tiles[tile], 0, sizeof emulation::tiles[tile])
#define _tile_loadd emulation::load_tile
#define _tile_stream_loadd emulation::load_tile
#define _tile_stored emulation::store_tile
#define _tile_dpbusd emulation::multiply_add
