// GEMM and convolution: one work-group makes one TILE_M × TILE_N tile of the output.
//
// One of the multiply_*.cl files supplies the arithmetic, in LOCAL_CHUNKS of local memory:
//
//   begin      starts whatever loads it can
//   multiply   fills `Sums`, and ends on a barrier
//   spill      writes one slab of them, as wide as the tile, to local memory

// The first of the four columns that a work-item takes through the stage.
INLINE int own_column(void) { return (uint)get_local_id(0) % (TILE_N / 4) * 4; }

INLINE void emit_slab(int form, local const uint4* slab, local const Column* table, StageBuffers b,
                      Tile tile, int first_row, Product p) {
  assume_form(form, &b, &p.stage);
  Columns columns = read_columns(table, tile, own_column(), p);
  int end = min(SLAB_ROWS, p.rows - tile.row - first_row);
#pragma nounroll
  for (int row = (uint)get_local_id(0) / (TILE_N / 4) * 4; row < end;
       row += 16 * THREADS / TILE_N) {
    Rows rows = rows_at(tile, first_row + row, p);
    int4 residual = FLOAT_SUMS ? 0 : load_residual(b, p.stage, rows, columns);
    emit(read_block(slab + row * SLAB_PITCH + own_column() / 4), residual, b, p.stage, rows,
         columns);
  }
}

KERNEL(THREADS)
tiled(global const uint4* input, global const uint4* weights, global const uint4* padding,
      STAGE_ARGUMENTS, Product p) {
  local uint4 memory[LOCAL_CHUNKS];
  local Column column_table[TILE_N];
  if (p.span.end == 0) return;
  StageBuffers buffers = STAGE_BUFFERS;
  Tile tile = locate_tile(p.span.first + (uint)get_group_id(0), TILE_M, TILE_N, p);
  Feed feed = open_feed(input, weights, padding, tile, p);
  begin(&feed, memory, p);
  // What the stage will need is read while the first operands are on their way.
#pragma nounroll
  for (int i = get_local_id(0); i < TILE_N; i += THREADS) {
    column_table[table_place(i)] = derive_column(load_tile_column(buffers, tile, i, p), p.stage);
  }
  fetch_residual_early(buffers, tile, p);
  Sums sums;
  multiply(&sums, &feed, memory, p);
#pragma nounroll
  for (int slab = 0; slab < TILE_M / SLAB_ROWS; slab++) {
    spill(&sums, slab, memory);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own_column() < p.columns - tile.column) {
      WITH_FORM(p.stage.form, known,
                emit_slab(known, memory, column_table, buffers, tile, slab * SLAB_ROWS, p))
    }
    if (TILE_M > SLAB_ROWS) barrier(CLK_LOCAL_MEM_FENCE);
  }
}
