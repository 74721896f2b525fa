// Float32 products with few rows or few columns. A sum's terms must be added in order, so the depth
// cannot be shared out as in skinny.cl; only the loading can.
//
// A team of 16 work-items makes one block of 4 × 4, with a sum for each member. In every step each
// member brings one chunk of every row and column to local memory, and then all go through them.

#define TEAM 16
#define STEPS_AHEAD 4  // how early weights are called into the cache

// The spare chunk spreads rows and columns over the banks.
typedef struct {
  uint4 input[4][TEAM + 1], weights[4][TEAM + 1];
} Panels;

KERNEL(THREADS)
skinny(global const uint4* input, global const uint4* weights, STAGE_ARGUMENTS, Product p) {
  local Panels all_panels[THREADS / TEAM];
  local int sums[THREADS];
  if (p.span.end == 0) return;
  uint item = get_local_id(0), member = item % TEAM;
  local Panels* panels = all_panels + item / TEAM;
  uint index = p.span.first + (uint)get_global_id(0) / TEAM;
  Tile tile = locate_tile(min(index, p.span.end - 1), 4, 4, p);
  int height = min(p.rows - tile.row, 4), own_row = min((int)member / 4, height - 1);

  InputRow rows[4];
  uint columns[4];
  UNROLL for (int i = 0; i < 4; i++) {
    rows[i] = input_row(tile, i, p);
    columns[i] = weight_start(tile, i, p);
  }
  // A step's loads are on their way while the step before is multiplied.
  Sum sum = 0;
  for (int start = 0; start < p.depth + TEAM; start += TEAM) {
    int k = start + member, ahead = k + STEPS_AHEAD * TEAM;
    Tap tap = locate_tap(k, p);
    uint4 a[4], b[4];
    UNROLL for (int i = 0; i < 4; i++) {
      b[i] = read_weights(weights, columns[i], k, p);
      a[i] = i < height ? read_input(input, rows[i], tap, k, p) : (uint4)0;
      if (ahead < p.depth) {
        fetch_early((global const uchar*)&weights[weight_chunk(columns[i], ahead, p)]);
      }
    }
    if (start > 0) {
      UNROLL for (int i = 0; i < TEAM; i++) {
        sum = dot_add_chunks(panels->input[own_row][i], panels->weights[member % 4][i], sum);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < 4; i++) {
      panels->weights[i][member] = b[i];
      if (i < height) panels->input[i][member] = a[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  sums[item] = as_int(sum);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (member == 0 && index < p.span.end) {
    Block block;
    EACH_OF_BLOCK(r, c) block.at[r][c] = sums[item + 4 * r + c];
    StageBuffers buffers = STAGE_BUFFERS;
    emit_alone(block, buffers, p.stage, rows_at(tile, 0, p), columns_at(tile, 0, p));
  }
}
