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
#define WARPS_DOWN (TILE_M / PART_M)
#define SLAB_PITCH (TILE_N / 4 + 2)  // the spare words spread a fragment's rows over the banks

typedef struct {
  Sum at[PART_M / 16][PART_N / 8][4];
} Sums;

INLINE uint lane(void) { return (uint)get_local_id(0) % 32; }
INLINE uint warp_row(void) { return (uint)get_local_id(0) / 32 % WARPS_DOWN * PART_M; }
INLINE uint warp_column(void) { return (uint)get_local_id(0) / 32 / WARPS_DOWN * PART_N; }

INLINE uint address_of(local const uint4* memory) { return (uint)(size_t)memory; }

INLINE uint swizzled(uint row, uint chunk) {
  return row * ROW_BYTES + 16 * (chunk ^ row * TILE_K / 8 % TILE_K);
}

// Starts copying a chunk, or zeros in its place.
#define copy_chunk(CACHE, to, from, exists)                                \
  __asm__ volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async." CACHE \
                   ".shared.global [%0], [%1], 16, p; }" ::"r"(to),        \
                   "l"(from), "r"((int)(exists))                           \
                   : "memory")

// Starts the copies of one step as one group, which is empty past the last step. What lies past an
// edge is not read at all: these copies bypass the first cache, and repeated reads of one line
// would queue at the second.
INLINE void fetch(uint stage, int step, const Feed* feed, Product p) {
  if (step < count_steps(p)) {
    int wanted = step * TILE_K + feed_chunk(), k = min(wanted, p.depth - 1);
    int rows = wanted == k ? feed->rows_left : 0, columns = wanted == k ? feed->columns_left : 0;
    uint to = stage + swizzled(feed_row(0), feed_chunk());
    if (p.gathers) {
      Tap tap = locate_tap(k, p);
      UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
        InputRow row = feed->rows[i];
        bool inside = is_inside(row.corner, tap.dy, tap.dx, p.window);
        global const uint4* from = feed->input + (row.chunk + tap.chunk);
        copy_chunk(INPUT_CACHE, to + i * PASS_BYTES, inside ? from : feed->padding,
                   (i * ROWS_PER_PASS < rows) & (inside | (p.padding != 0)));
      }
    } else {
      UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
        copy_chunk("cg", to + i * PASS_BYTES, feed->input + (feed->rows[i].chunk + k),
                   i * ROWS_PER_PASS < rows);
      }
    }
    UNROLL for (int i = 0; i < WEIGHT_PASSES; i++) {
      copy_chunk(WEIGHT_CACHE, to + (INPUT_PASSES + i) * PASS_BYTES,
                 feed->weights + (feed->columns[i] + k), i * ROWS_PER_PASS < columns);
    }
  }
  PTX("cp.async.commit_group;");
}

INLINE void fill_pipeline(int steps, const Feed* feed, local uint4* memory, Product p) {
#pragma nounroll
  for (int i = 0; i < steps; i++) fetch(address_of(memory) + i * STAGE_BYTES, i, feed, p);
}

INLINE uint next_stage(uint offset) {
  return offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
}

INLINE void clear(Sums* sums) {
  UNROLL for (int i = 0; i < PART_M / 16; i++) UNROLL for (int j = 0; j < PART_N / 8; j++) {
    UNROLL for (int n = 0; n < 4; n++) sums->at[i][j][n] = 0;
  }
}

// A lane holds two neighbours in one row of each fragment, and the two that lie 8 rows below.
INLINE void spill_warp(const Sums* sums, uint first_row, local uint4* memory) {
  local uint2* to = (local uint2*)(memory + (first_row + lane() / 4) * SLAB_PITCH) +
                    warp_column() / 2 + lane() % 4;
  UNROLL for (int i = 0; i < PART_M / 8; i++) UNROLL for (int j = 0; j < PART_N / 8; j++) {
    const Sum* pair = &sums->at[i / 2][j][i % 2 * 2];
    to[8 * i * 2 * SLAB_PITCH + 4 * j] = (uint2)(pair[0], pair[1]);
  }
}
