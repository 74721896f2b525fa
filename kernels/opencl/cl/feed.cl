// How a work-group shares out the loads of a tile. Each step takes TILE_K chunks of depth; each
// of the first FEEDERS work-items fetches the same chunk from every ROWS_PER_PASS-th row of both
// operands.

#define ROWS_PER_PASS (FEEDERS / TILE_K)
#define INPUT_PASSES (TILE_M / ROWS_PER_PASS)
#define WEIGHT_PASSES (TILE_N / ROWS_PER_PASS)

#if TILE_M % ROWS_PER_PASS || TILE_N % ROWS_PER_PASS
#error "a tile must be a whole number of passes"
#endif

typedef struct {
  global const uint4 *input, *weights;
  global const uint4* padding;  // a chunk of it, for copies that cannot fill in a value
  int rows_left, columns_left;  // to the edge, from those of the first pass
  InputRow rows[INPUT_PASSES];
  uint columns[WEIGHT_PASSES];
} Feed;

INLINE int feed_row(int pass) { return (uint)get_local_id(0) / TILE_K + pass * ROWS_PER_PASS; }
INLINE int feed_chunk(void) { return (uint)get_local_id(0) % TILE_K; }
INLINE int count_steps(Product p) { return (uint)(p.depth + TILE_K - 1) / TILE_K; }

INLINE Feed open_feed(global const uint4* input, global const uint4* weights,
                      global const uint4* padding, Tile tile, Product p) {
  // Each work-item has its own padding, or the whole device would queue for one line of cache.
  Feed feed = {input, weights, padding + get_local_id(0), p.rows - tile.row - feed_row(0),
               p.columns - tile.column - feed_row(0)};
  UNROLL for (int i = 0; i < INPUT_PASSES; i++) feed.rows[i] = input_row(tile, feed_row(i), p);
  UNROLL for (int i = 0; i < WEIGHT_PASSES; i++) {
    feed.columns[i] = weight_start(tile, feed_row(i), p);
  }
  return feed;
}
