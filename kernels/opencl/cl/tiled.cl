// GEMM and convolution: one work-group makes one TILE_M × TILE_N tile of the output.
//
// One of the multiply_*.cl files supplies the arithmetic:
//
//   multiply   fills `Sums`, using LOCAL_CHUNKS of local memory, and ends on a barrier
//   spill      writes SLAB_ROWS rows of them to local memory, SLAB_PITCH chunks apart
//
// The detour through local memory gives the stage whole rows, so its stores are coalesced, and
// lets one rolled copy of it serve every layout of sums.

KERNEL(THREADS)
tiled(global const uint4* input, global const uint4* weights, STAGE_ARGUMENTS, Product p) {
  local uint4 unaligned[LOCAL_CHUNKS];
  if (get_group_id(0) >= p.tiles) return;
  local uint4* memory = align_memory(unaligned);
  Tile tile = locate_tile(get_group_id(0), TILE_M, TILE_N, p);
  Sums sums;
  multiply(&sums, input, weights, tile, memory, p);

  StageBuffers buffers = STAGE_BUFFERS;
  int across = get_local_id(0) % (TILE_N / 4), down = get_local_id(0) / (TILE_N / 4);
  Columns columns = columns_at(tile, 4 * across, buffers, p);
  int height = 4 * across < p.columns - tile.column ? p.rows - tile.row : 0;
#pragma nounroll
  for (int slab = 0; slab < TILE_M / SLAB_ROWS; slab++) {
    spill(&sums, slab, memory);
    barrier(CLK_LOCAL_MEM_FENCE);
    int end = min(SLAB_ROWS, height - slab * SLAB_ROWS);
#pragma nounroll
    for (int row = 4 * down; row < end; row += 16 * THREADS / TILE_N) {
      Block block;
      UNROLL for (int r = 0; r < 4; r++) {
        set_row(&block, r, as_int4(memory[(row + r) * SLAB_PITCH + across]));
      }
      emit(block, buffers, p.stage, rows_at(tile, slab * SLAB_ROWS + row, p), columns);
    }
    if (TILE_M > SLAB_ROWS) barrier(CLK_LOCAL_MEM_FENCE);
  }
}
