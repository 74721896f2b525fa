// What tiled kernels share to take their sums through the stage.
//
// Sums pass through local memory in slabs, with rows SLAB_PITCH chunks apart. That detour gives
// each work-item whole blocks and coalesced stores, whatever the layout of the sums in registers.

// clang-format off
#define WITH_CONSTANT(name, value, statement) { const int name = value; statement; }

// Runs a statement in which `known` is the form, as a constant.
#define WITH_FORM(form, known, statement)                                                  \
  if (!IS_GPU || FLOAT_SUMS || form == FORM_ANY) WITH_CONSTANT(known, FORM_ANY, statement) \
  else if (form == FORM_FLOAT) WITH_CONSTANT(known, FORM_FLOAT, statement)                 \
  else if (form == FORM_RESIDUAL) WITH_CONSTANT(known, FORM_RESIDUAL, statement)           \
  else if (form == FORM_FIXED) WITH_CONSTANT(known, FORM_FIXED, statement)                 \
  else if (form == FORM_FLOAT16) WITH_CONSTANT(known, FORM_FLOAT16, statement)             \
  else if (form == FORM_FLOAT32) WITH_CONSTANT(known, FORM_FLOAT32, statement)             \
  else WITH_CONSTANT(known, FORM_INT32, statement)
// clang-format on

INLINE Block read_block(local const uint4* corner) {
  Block block;
  UNROLL for (int r = 0; r < 4; r++) set_row(&block, r, as_int4(corner[r * SLAB_PITCH]));
  return block;
}

// A column's place in a table of the tile's columns, such that reading fours meets no conflicts.
INLINE uint table_place(uint column) { return column % 4 * (TILE_N / 4) + column / 4; }

INLINE RawColumn load_tile_column(StageBuffers b, Tile tile, int offset, Product p) {
  Columns place = columns_at(tile, offset, p);
  return load_column(b, place.channel, place.weight_row);
}

INLINE Columns read_columns(local const Column* table, Tile tile, uint offset, Product p) {
  Columns columns = columns_at(tile, offset, p);
  UNROLL for (int c = 0; c < 4; c++) columns.at[c] = table[table_place(c) + offset / 4];
  classify(&columns, p.stage);
  return columns;
}

INLINE void fetch_residual_early(StageBuffers b, Tile tile, Product p) {
  int size = p.stage.form == FORM_FLOAT32 ? 4 : p.stage.has_residual;  // of an element
  if (!NVIDIA || !size) return;
#pragma nounroll
  for (int i = get_local_id(0); i < min(TILE_M, p.rows - tile.row); i += FEEDERS) {
    for (int line = 0; line < TILE_N; line += size == 4 ? 32 : 128) {
      uint index = rows_at(tile, i, p).index * p.stage.pitch + columns_at(tile, line, p).channel;
      fetch_early((global const uchar*)b.addend + (size_t)index * size);
    }
  }
}
