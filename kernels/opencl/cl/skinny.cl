// 8-bit products with few rows or few columns, whose cost is reading the other operand once.
//
// A team of 2^team_bits work-items makes one block of 4 × 4. Its members read neighbouring chunks
// of depth straight from global memory, and add up their shares at the end.

KERNEL(THREADS)
skinny(global const uint4* input, global const uint4* weights, STAGE_ARGUMENTS, Product p) {
  local int4 shares[4][THREADS];
  if (p.span.end == 0) return;
  int item = get_local_id(0), team = 1 << p.team_bits, member = item & (team - 1);
  uint index = p.span.first + (uint)(get_global_id(0) >> p.team_bits);
  Tile tile = locate_tile(min(index, p.span.end - 1), 4, 4, p);
  int height = p.rows - tile.row;

  InputRow rows[4];
  uint columns[4];
  UNROLL for (int i = 0; i < 4; i++) {
    rows[i] = input_row(tile, i, p);
    columns[i] = weight_start(tile, i, p);
  }
  Sum sums[4][4] = {{0}};
  for (int k = member; k < p.depth; k += team) {
    Tap tap = locate_tap(k, p);
    uint4 a[4], b[4];
    UNROLL for (int c = 0; c < 4; c++) b[c] = weights[weight_chunk(columns[c], k, p)];
    if (k + 2 * team < p.depth) {
      UNROLL for (int c = 0; c < 4; c++)
          fetch_early((global const uchar*)&weights[weight_chunk(columns[c], k + 2 * team, p)]);
    }
    UNROLL for (int r = 0; r < 4; r++) {
      a[r] = r < height ? read_input(input, rows[r], tap, k, p) : (uint4)0;
    }
    UNROLL for (int r = 0; r < 4; r++) {
      if (r < height) {
        UNROLL for (int c = 0; c < 4; c++) {
          sums[r][c] = dot_add_chunks(as_signed(a[r], p), b[c], sums[r][c]);
        }
      }
    }
  }

  Block block;
  EACH_OF_BLOCK(r, c) block.at[r][c] = as_int(sums[r][c]);
  for (int distance = team / 2; distance > 0; distance /= 2) {
    if (member >= distance && member < 2 * distance) {
      UNROLL for (int r = 0; r < 4; r++) shares[r][item] = row_of(&block, r);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < distance) {
      UNROLL for (int r = 0; r < 4; r++) {
        int4 own = row_of(&block, r), other = shares[r][item + distance];
        set_row(&block, r, as_int4(as_uint4(own) + as_uint4(other)));
      }
    }
  }
  if (member == 0 && index < p.span.end) {
    StageBuffers buffers = STAGE_BUFFERS;
    emit_alone(block, buffers, p.stage, rows_at(tile, 0, p), columns_at(tile, 0, p));
  }
}
