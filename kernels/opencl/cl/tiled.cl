// GEMM and convolution: one work-group makes one TILE_M × TILE_N tile of the output.
//
// One of the multiply_*.cl files supplies the arithmetic, in LOCAL_CHUNKS of local memory:
//
//   begin      starts whatever loads it can
//   multiply   fills `Sums`, and ends on a barrier
//   spill      writes SLAB_ROWS rows of them to local memory, SLAB_PITCH chunks apart
//
// The detour through local memory gives the stage whole rows, so its stores are coalesced, and
// lets a rolled loop serve every layout of sums.

// The first of the four columns that a work-item takes through the stage.
INLINE int own_column(void) { return (uint)get_local_id(0) % (TILE_N / 4) * 4; }

// Reads what the stage will need, while the first operands are on their way.
INLINE void prepare_stage(local Column* table, Tile tile, StageBuffers b, Product p) {
#pragma nounroll
  for (int i = get_local_id(0); i < TILE_N; i += THREADS) {
    Columns place = columns_at(tile, i, p);
    table[i] = load_column(b, p.stage, place.channel, place.weight_row);
  }
  if (NVIDIA && b.addend && p.stage.type <= INT8) {
#pragma nounroll
    for (int i = get_local_id(0); i < min(TILE_M, p.rows - tile.row); i += THREADS) {
      UNROLL for (int line = 0; line < TILE_N; line += 128) {
        uint index = rows_at(tile, i, p).index * p.stage.pitch + columns_at(tile, line, p).channel;
        fetch_early((global const uchar*)b.addend + index);
      }
    }
  }
}

// `rows` are those from the slab's first on. `all_whole` promises a multiple of four.
INLINE void emit_slab(local const uint4* slab, StageBuffers b, Stage s, Rows rows, Columns columns,
                      bool all_whole) {
  int first = (uint)get_local_id(0) / (TILE_N / 4) * 4;
#pragma nounroll
  for (int row = first; row < min(SLAB_ROWS, rows.count); row += 16 * THREADS / TILE_N) {
    Block block;
    UNROLL for (int r = 0; r < 4; r++) {
      set_row(&block, r, as_int4(slab[(row + r) * SLAB_PITCH + own_column() / 4]));
    }
    Rows four = {rows.index + row, rows.sum_index + row, all_whole ? 4 : rows.count - row};
    emit(block, b, s, four, columns);
  }
}

// Most products use none of the stage's rare options. Spelling that out gives them a short copy of
// it, with few branches to wait on.
INLINE void emit_slab_quickly(local const uint4* slab, StageBuffers b, Stage s, Rows rows,
                              Columns columns) {
  bool is_rare = b.row_zero_points || b.row_sums || b.table || b.row_scales || s.shifts_left ||
                 s.type == INT16 || columns.saturates;
  if (!IS_GPU || is_rare || !columns.is_vector || min(SLAB_ROWS, rows.count) % 4) {
    emit_slab(slab, b, s, rows, columns, false);
    return;
  }
  b.row_zero_points = b.row_sums = 0, b.table = 0, b.row_scales = 0;
  s.shifts_left = 0, s.type = s.type <= INT16 ? UINT8 : s.type == INT32 ? INT32 : FLOAT32;
  columns.saturates = false, columns.is_vector = true;
  emit_slab(slab, b, s, rows, columns, true);
}

KERNEL(THREADS)
tiled(global const uint4* input, global const uint4* weights, global const uint4* padding,
      STAGE_ARGUMENTS, Product p) {
  local uint4 unaligned[LOCAL_CHUNKS];
  local Column column_table[TILE_N];
  if (get_group_id(0) >= p.tiles) return;
  local uint4* memory = align_memory(unaligned);
  StageBuffers buffers = STAGE_BUFFERS;
  Tile tile = locate_tile(get_group_id(0), TILE_M, TILE_N, p);
  Feed feed = open_feed(input, weights, padding, tile, p);
  begin(&feed, memory, p);
  prepare_stage(column_table, tile, buffers, p);
  Sums sums;
  multiply(&sums, &feed, memory, p);
#pragma nounroll
  for (int slab = 0; slab < TILE_M / SLAB_ROWS; slab++) {
    spill(&sums, slab, memory);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own_column() < p.columns - tile.column) {
      Columns columns = columns_at(tile, own_column(), p);
      UNROLL for (int c = 0; c < 4; c++) columns.at[c] = column_table[own_column() + c];
      classify(&columns, p.stage);
      emit_slab_quickly(memory, buffers, p.stage, rows_at(tile, slab * SLAB_ROWS, p), columns);
    }
    if (TILE_M > SLAB_ROWS) barrier(CLK_LOCAL_MEM_FENCE);
  }
}
