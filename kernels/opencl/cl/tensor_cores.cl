// What the two ways to NVIDIA's tensor cores share: a pipeline of asynchronous copies into local
// memory, and the layout of the sums.
//
// A stage of the pipeline holds the tile's input rows and then its weight rows, TILE_K chunks
// each. Chunks are permuted within a row so that eight rows' worth of any one covers all banks.
// That is also the "swizzle" that wgmma expects, given a start aligned to 1024 bytes.
//
// Each warp sums PART_M × PART_N of the tile, in fragments of 16 × 8.

#define PTX(text) __asm__ volatile(text::: "memory")

#define ROW_BYTES (16 * TILE_K)
#define PASS_BYTES (ROWS_PER_PASS * ROW_BYTES)
#define STAGE_BYTES ((TILE_M + TILE_N) * ROW_BYTES)
#define SLAB_PITCH \
  (SLAB_COLUMNS / 4 + 2)  // the spare words spread a fragment's rows over the banks

typedef struct {
  Sum at[PART_M / 16][PART_N / 8][4];
} Sums;

INLINE uint lane(void) { return (uint)get_local_id(0) % 32; }

INLINE uint address_of(local const uint4* memory) { return (uint)(size_t)memory; }

INLINE uint swizzled(uint row, uint chunk) {
  return row * ROW_BYTES + 16 * (chunk ^ row * TILE_K / 8 % TILE_K);
}

// Starts copying a chunk, or zeros in its place.
INLINE void copy_chunk(uint to, global const uint4* from, int exists) {
  __asm__ volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(exists)
      : "memory");
}

// Starts the copies of one step's input. What lies past an edge is not read at all: these copies
// bypass the first cache, and repeated reads of one line would queue at the second.
INLINE void fetch_input(uint stage, int step, const Feed* feed, Product p) {
  int wanted = step * TILE_K + feed_chunk(), k = min(wanted, p.depth - 1);
  int rows = wanted == k ? feed->rows_left : 0;
  uint to = stage + swizzled(feed_row(0), feed_chunk());
  if (p.gathers) {
    Tap tap = locate_tap(k, p);
    UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
      InputRow row = feed->rows[i];
      bool inside = is_inside(row.corner, tap.dy, tap.dx, p.window);
      global const uint4* from = feed->input + (row.chunk + tap.chunk);
      copy_chunk(to + i * PASS_BYTES, inside ? from : feed->padding,
                 (i * ROWS_PER_PASS < rows) & (inside | (p.padding != 0)));
    }
  } else {
    UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
      copy_chunk(to + i * PASS_BYTES, feed->input + (feed->rows[i].chunk + k),
                 i * ROWS_PER_PASS < rows);
    }
  }
}

INLINE void clear(Sums* sums) {
  UNROLL for (int i = 0; i < PART_M / 16; i++) UNROLL for (int j = 0; j < PART_N / 8; j++) {
    UNROLL for (int n = 0; n < 4; n++) sums->at[i][j][n] = 0;
  }
}

// Writes some of a warp's columns to a slab. A lane holds two neighbours in one row of each
// fragment, and the two that lie 8 rows below.
INLINE void spill_warp(const Sums* sums, int first_column, int columns, local uint4* corner) {
  local uint2* to = (local uint2*)(corner + lane() / 4 * SLAB_PITCH) + lane() % 4;
  UNROLL for (int i = 0; i < PART_M / 8; i++) UNROLL for (int j = 0; j < columns / 8; j++) {
    const Sum* pair = &sums->at[i / 2][first_column / 8 + j][i % 2 * 2];
    to[8 * i * 2 * SLAB_PITCH + 4 * j] = (uint2)(pair[0], pair[1]);
  }
}
