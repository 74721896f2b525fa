// Float32 products with few rows or few columns. A sum's terms must be added in order, so the depth
// cannot be shared out as in skinny.cl; only the loading can.
//
// A team of 2^team_bits work-items, 16 or more, makes one block of 4 × 4. In every step each member
// brings one chunk of every row and column to local memory. Then the first few, which have a sum
// each, go through them all.

#define STEPS_AHEAD 4   // how early weights are called into the cache
#define CHUNKS_AHEAD 4  // and how early operands leave local memory

// Each fma waits for the one before, so it must not wait for a load too. Without `volatile`,
// compilers move each load back to its use. The count is rounded up, which adds zeros, and a few
// more chunks are read but not used.
INLINE Sum add_terms(local const volatile uint4* row, local const volatile uint4* column, int count,
                     Sum sum) {
  uint4 a[CHUNKS_AHEAD], b[CHUNKS_AHEAD];
  UNROLL for (int j = 0; j < CHUNKS_AHEAD; j++) a[j] = row[j], b[j] = column[j];
#pragma nounroll
  for (int i = CHUNKS_AHEAD; i < count + CHUNKS_AHEAD; i += CHUNKS_AHEAD) {
    UNROLL for (int j = 0; j < CHUNKS_AHEAD; j++) {
      sum = dot_add_chunks(a[j], b[j], sum);
      a[j] = row[i + j], b[j] = column[i + j];
    }
  }
  return sum;
}

KERNEL(THREADS)
skinny(global const uint4* input, global const uint4* weights, STAGE_ARGUMENTS, Product p) {
  // The odd length spreads rows and columns over the banks.
  local uint4 input_chunks[4][THREADS + CHUNKS_AHEAD + 1],
      weight_chunks[4][THREADS + CHUNKS_AHEAD + 1];
  local int sums[THREADS];
  if (p.span.end == 0) return;
  int item = get_local_id(0), team = 1 << p.team_bits, member = item & (team - 1);
  uint index = p.span.first + (uint)(get_global_id(0) >> p.team_bits);
  Tile tile = locate_tile(min(index, p.span.end - 1), 4, 4, p);
  int height = min(p.rows - tile.row, 4);
  local const uint4* own_row = input_chunks[member / 4 % 4] + (item - member);
  local const uint4* own_column = weight_chunks[member % 4] + (item - member);

  InputRow rows[4];
  uint columns[4];
  UNROLL for (int i = 0; i < 4; i++) {
    rows[i] = input_row(tile, i, p);
    columns[i] = weight_start(tile, i, p);
  }
  // A step's loads are on their way while the step before is multiplied.
  Sum sum = 0;
  for (int start = 0; start < p.depth + team; start += team) {
    int k = start + member, ahead = k + STEPS_AHEAD * team;
    Tap tap = locate_tap(k, p);
    uint4 a[4], b[4];
    UNROLL for (int i = 0; i < 4; i++) {
      b[i] = read_weights(weights, columns[i], k, p);
      a[i] = i < height ? read_input(input, rows[i], tap, k, p) : (uint4)0;
      if (ahead < p.depth) {
        fetch_early((global const uchar*)&weights[weight_chunk(columns[i], ahead, p)]);
      }
    }
    if (start > 0 && member < 4 * height) {
      sum = add_terms(own_row, own_column, min(team, p.depth - (start - team)), sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < 4; i++) {
      weight_chunks[i][item] = b[i];
      if (i < height) input_chunks[i][item] = a[i];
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
