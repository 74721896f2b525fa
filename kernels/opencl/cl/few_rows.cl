// A transformer's product for a few rows, as a task of chain.cl. Its weights are loaded into
// registers first, while its input is still being made.
//
// A warp takes 16 columns, and 2^team_bits warps share their depth. Weights are the first operand
// of `multiply_bytes`, so its "rows" are our columns. Sums are exact, so the order of depth is
// free: a lane's quarter of two multiplications is one chunk.

#define WARPS (THREADS / 32)
#define HELD 8  // chunks of each of a lane's two columns

// By warp and row. The spare word spreads the rows over the banks.
typedef struct {
  int4 at[WARPS][16][5];
} PartialSums;

typedef struct {
  Tile tile;
  uint4 weights[HELD][2];
  Columns columns;  // of the block that the work-item takes through the stage
} Slice;

INLINE uint warp_number(void) { return (uint)get_local_id(0) / 32; }
INLINE uint lane_row(void) { return (uint)get_local_id(0) % 32 / 4; }

// The first of the four chunks that a warp takes in that turn.
INLINE int first_chunk(int turn, Product p) {
  return 4 * ((turn << p.team_bits) + (warp_number() & ((1 << p.team_bits) - 1)));
}

// Each team's 16 × 16 sums are 16 blocks.
INLINE int block_column(void) { return (uint)get_local_id(0) / 16 * 16 + own_quarter() * 4; }

INLINE int slice_width(Product p) { return 16 * WARPS >> p.team_bits; }

INLINE void load_slice(Slice* s, uint number, global const uint4* weights, StageBuffers b,
                       Product p) {
  Tile tile = {0, 0, number * slice_width(p), 0};
  s->tile = tile;
  EACH(j, 2) {
    uint start = weight_start(tile, 16 * (warp_number() >> p.team_bits) + lane_row() + 8 * j, p);
    EACH(i, HELD)
    s->weights[i][j] = read_weights(weights, start, first_chunk(i, p) + own_quarter(), p);
  }
  s->columns = load_columns(b, p.stage, columns_at(tile, block_column(), p));
}

INLINE void multiply_slice(const Slice* s, global const uint4* input, local PartialSums* partial,
                           Product p) {
  uint4 x[HELD][2];
  EACH(j, 2) {
    global const uint4* row =
        input + min(s->tile.row + (int)lane_row() + 8 * j, p.rows - 1) * p.depth;
    EACH(i, HELD) {
      int k = first_chunk(i, p) + own_quarter();
      x[i][j] = k < p.depth ? row[k] : (uint4)0;
    }
  }
  int4 sums[2] = {0, 0};
  EACH(i, HELD) {
    if (first_chunk(i, p) >= p.depth) break;
    uint4 a = s->weights[i][0], b = s->weights[i][1];
    EACH(j, 2) sums[j] = multiply_bytes((uint4)(a.x, b.x, a.y, b.y), true, x[i][j].lo, sums[j]);
    EACH(j, 2) sums[j] = multiply_bytes((uint4)(a.z, b.z, a.w, b.w), true, x[i][j].hi, sums[j]);
  }
  EACH(j, 2) EACH(n, 4) {
    local int* row = (local int*)partial->at[warp_number()][8 * j + 2 * own_quarter() + n % 2];
    row[lane_row() + n / 2 * 8] = element(sums[j], n);
  }
}

// The 16 rows from the tile's first on. The whole work-group must call it.
INLINE void make_rows(const Slice* s, global const uint4* input, StageBuffers b,
                      local PartialSums* partial, Product p) {
  uint team = (uint)get_local_id(0) / 16, first_row = (uint)get_local_id(0) % 16 / 4 * 4;
  Rows rows = rows_at(s->tile, first_row, p);
  int4 row_scales = load_row_scales(b, rows);
  if (block_column() >= min(slice_width(p), p.columns - s->tile.column)) rows.count = 0;
  Block addend;
  if (p.stage.form == FORM_FLOAT32)
    addend = load_block(b.addend, FLOAT32, p.stage, rows, s->columns);
  multiply_slice(s, input, partial, p);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (rows.count <= 0) return;
  Block x = {{{0}}};
#pragma unroll 2
  for (uint warp = team << p.team_bits; warp < (team + 1) << p.team_bits; warp++) {
    EACH(r, 4) set_row(&x, r, row_of(&x, r) + partial->at[warp][first_row + r][own_quarter()]);
  }
  centre(&x, b, rows, s->columns);
  float y[4][4];
  scale_floats(y, &x, row_scales, s->columns);
  if (p.stage.form == FORM_FLOAT32) add_floats(y, addend, p.stage);
  finish_floats(y, b, p.stage, rows, s->columns);
}
