// GEMM and convolution on Hopper. Work-groups stay for the whole launch and take tiles in turn.
//
// The first four warps only fetch: the input chunk by chunk, and a step's weights as one bulk copy.
// Each further four multiply 64 rows of the tile and take them through the stage, while the next
// tile's operands are already arriving.

// Local memory, in bytes: the ring, a slab for each multiplying warp, and a table of columns for
// each four.
#define SLAB_BYTES (16 * 16 * SLAB_PITCH)
#define TABLE_BYTES (16 * TILE_N)
#define SLABS_AT ((RING_BYTES + 127) / 128 * 128)
#define TABLES_AT (SLABS_AT + TILE_M / 16 * SLAB_BYTES)
#define LOCAL_BYTES (TABLES_AT + TILE_M / 64 * TABLE_BYTES)

// The first lane's value. The assembler then knows that the warp agrees on it, and keeps it and all
// that follows from it in the uniform registers that wgmma reads.
INLINE uint uniform(uint value) {
  __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
  return value;
}

// get_group_id and get_num_groups would each wait for a constant of the driver's.
INLINE uint first_tile(Product p) {
  uint group;
  __asm__("mov.u32 %0, %%ctaid.x;" : "=r"(group));
  return p.span.first + group;
}

INLINE bool next_tile(uint* index, Product p) {
  uint groups;
  __asm__("mov.u32 %0, %%nctaid.x;" : "=r"(groups));
  return (*index += groups) < p.span.end;
}

// ----------------------------------------------------------------------------------- the product

// Columns past the edge keep whatever the stage held. Their sums are never stored.
INLINE void fetch_weights(Ring ring, global const uint4* lines, int columns) {
  __asm__ volatile(SM_90A
                   "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2; "
                   "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                   "[%0], [%1], %2, [%3];"
                   :
                   : "r"(stage_of(ring) + TILE_M * ROW_BYTES), "l"(lines), "r"(columns * ROW_BYTES),
                     "r"(full(ring))
                   : "memory");
}

INLINE void fetch_tile(Ring* ring, const Feed* feed, Tile tile, Product p) {
  global const uint4* lines = feed->weights + weight_start(tile, 0, p);
#pragma nounroll
  for (int step = 0; step < count_steps(p); step++, lines += (uint)p.columns * LINE) {
    await(empty(*ring), ring->is_odd_lap ^ 1);
    if (get_local_id(0) == 0) fetch_weights(*ring, lines, min(TILE_N, p.columns - tile.column));
    fetch_input(stage_of(*ring), step, feed, p);
    __asm__ volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(*ring))
                     : "memory");
    advance(ring);
  }
}

INLINE void fetch_tiles(Ring ring, global const uint4* input, global const uint4* weights,
                        global const uint4* padding, StageBuffers b, Product p) {
  uint index = first_tile(p);
#pragma nounroll
  do {
    Tile tile = locate_tile(index, TILE_M, TILE_N, p);
    Feed feed = open_feed(input, weights, padding, tile, p);
    if (index == first_tile(p)) await_opening();
    fetch_tile(&ring, &feed, tile, p);
    fetch_residual_early(b, tile, p);
  } while (next_tile(&index, p));
}

// The last step is still under way when this returns. It returns that stage's `empty` barrier.
INLINE uint start_multiplying(Sums* sums, Ring* ring, uint row, bool is_unsigned, Product p) {
  clear(sums);
  // A path that skipped this loop would set the sums just before the last wait. The assembler
  // answers that by making every wgmma wait for the one before.
  uint step = 0, previous = 0;
#pragma nounroll
  do {
    await(full(*ring), ring->is_odd_lap);
    PTX("fence.proxy.async.shared::cta;");  // between the input's copies and wgmma
    multiply_stage(sums, *ring, row, is_unsigned);
    PTX(SM_90A "wgmma.wait_group.sync.aligned 1;");
    declare_empty(previous, step > 0);
    previous = empty(*ring);
    advance(ring);
  } while (++step < count_steps(p));
  return previous;
}

INLINE void finish_multiplying(Sums* sums, uint last) {
  // Naming the sums keeps the compiler from reading them any earlier.
  __asm__ volatile(SM_90A "wgmma.wait_group.sync.aligned 0;" : SUM_OPERANDS(sums->at[0])::"memory");
  declare_empty(last, true);
}

// ------------------------------------------------------------------------------- the stage
// A warp takes its 16 rows through a slab of its own, SLAB_COLUMNS at a time: a block for each
// lane.

#define SLABS (TILE_N / SLAB_COLUMNS)

INLINE uint own_column(int slab) { return slab * SLAB_COLUMNS + lane() % 8 * 4; }

// None, past the last column.
INLINE Rows own_rows(Tile tile, int slab, Product p) {
  Rows rows = rows_at(tile, lane() / 8 * 4, p);
  if ((int)own_column(slab) >= p.columns - tile.column) rows.count = 0;
  return rows;
}

INLINE Block take_block(local const uint4* memory) {
  PTX("bar.warp.sync -1;");
  Block block = read_block(memory + lane() / 8 * 4 * SLAB_PITCH + lane() % 8);
  PTX("bar.warp.sync -1;");
  return block;
}

// Registers cannot be indexed, so each slab needs code of its own. Compilers give up on unrolling a
// loop of this size, and would then keep the sums in memory.
// clang-format off
#define EACH_SLAB(slab, statement)                        \
  AS_SLAB(0, slab, statement) AS_SLAB(1, slab, statement) \
  AS_SLAB(2, slab, statement) AS_SLAB(3, slab, statement) \
  AS_SLAB(4, slab, statement) AS_SLAB(5, slab, statement) \
  AS_SLAB(6, slab, statement) AS_SLAB(7, slab, statement)
// clang-format on
#define AS_SLAB(value, slab, statement) \
  if (value < SLABS) WITH_CONSTANT(slab, value % SLABS, statement)

INLINE void spill_slab(int slab, const Sums* sums, local uint4* memory) {
  spill_warp(sums, slab * SLAB_COLUMNS, SLAB_COLUMNS, memory);
}

// Every slab goes by the first one's places, in buffers that start further on. Its addresses are
// then constant offsets from that one's.
INLINE StageBuffers from_slab(int slab, StageBuffers b, Stage s) {
  int size = s.type == FLOAT16 ? 2 : s.type >= INT32 ? 4 : 1;
  b.output = (global uchar*)b.output + slab * SLAB_COLUMNS * size;
  b.addend = (global const uchar*)b.addend + slab * SLAB_COLUMNS * size;
  return b;
}

// What a short form reads beside the sums, well before it is needed. Registers have room for all
// of a residual's bytes, but for only a few slabs of floats.
typedef struct {
  int4 row_scales, residuals[SLABS];
  Block addends[SLABS];
} Operands;

#define FLOAT_SLABS_AHEAD 2

INLINE void load_slab_operands(int slab, Operands* o, StageBuffers b, Tile tile, Product p) {
  Columns columns = columns_at(tile, own_column(0), p);
  classify(&columns, p.stage);
  b = from_slab(slab, b, p.stage);
  o->residuals[slab] = load_residual(b, p.stage, own_rows(tile, slab, p), columns);
  if (p.stage.form == FORM_FLOAT32) {
    o->addends[slab] = load_block(b.addend, FLOAT32, p.stage, own_rows(tile, slab, p), columns);
  }
}

INLINE void load_first_operands(Operands* o, StageBuffers b, Tile tile, Product p) {
  bool is_float = p.stage.form >= FORM_FLOAT16;
  if (is_float) o->row_scales = load_row_scales(b, rows_at(tile, lane() / 8 * 4, p));
  EACH_SLAB(i, if (!is_float || i < FLOAT_SLABS_AHEAD) load_slab_operands(i, o, b, tile, p))
}

INLINE void emit_slab(int slab, const Sums* sums, Operands* o, local uint4* memory,
                      local const Column* table, StageBuffers b, Tile tile, Product p) {
  spill_slab(slab, sums, memory);
  Columns columns = read_columns(table + slab * SLAB_COLUMNS / 4, tile, own_column(0), p);
  columns.saturates = false;
  Rows rows = own_rows(tile, slab, p);
  StageBuffers moved = from_slab(slab, b, p.stage);
  Block block = take_block(memory);
  if (p.stage.form < FORM_FLOAT16) {
    emit(block, o->residuals[slab], moved, p.stage, rows, columns);
    return;
  }
  centre(&block, moved, rows, columns);
  float y[4][4];
  scale_floats(y, &block, o->row_scales, columns);
  if (p.stage.form == FORM_FLOAT32) add_floats(y, o->addends[slab], p.stage);
  finish_floats(y, moved, p.stage, rows, columns);
  if (slab + FLOAT_SLABS_AHEAD < SLABS) load_slab_operands(slab + FLOAT_SLABS_AHEAD, o, b, tile, p);
}

INLINE void emit_in_any_form(const Sums* sums, local uint4* memory, local const Column* table,
                             StageBuffers b, Tile tile, Product p) {
#pragma nounroll
  for (int slab = 0; slab < SLABS; slab++) {
    EACH_SLAB(known, if (1 << slab & 1 << known) spill_slab(known, sums, memory))
    Block block = take_block(memory);
    Rows rows = own_rows(tile, slab, p);
    if (rows.count > 0) {
      Columns columns = read_columns(table, tile, own_column(slab), p);
      emit(block, load_residual(b, p.stage, rows, columns), b, p.stage, rows, columns);
    }
  }
}

// Few tiles have any, so the short forms leave them to this. To be brief, it moves each fragment to
// the front in turn.
INLINE void add_saturating_biases(Sums* sums, local const Column* table) {
#pragma nounroll
  for (int j = 0; j < TILE_N / 8; j++) {
    UNROLL for (int n = 0; n < 4; n++) {
      Column column = table[table_place(lane() % 4 * 2 + n % 2) + 2 * j];
      Sum sum = add_sat((int)(sums->at[0][0][n] + column.offset), column.saturating_bias);
      UNROLL for (int i = 1; i < TILE_N / 8; i++) sums->at[0][i - 1][n] = sums->at[0][i][n];
      sums->at[0][TILE_N / 8 - 1][n] = sum - column.offset;
    }
  }
}

// Waits for all four warps, and tells whether any of their work-items said yes.
INLINE bool meet_warpgroup(uint number, int yes) {
  __asm__ volatile(
      "{ .reg .pred any; setp.ne.b32 any, %0, 0; bar.red.or.pred any, %1, 128, any;"
      "  selp.b32 %0, 1, 0, any; }"
      : "+r"(yes)
      : "r"(number)
      : "memory");
  return yes;
}

// Tells whether any column has a bias that may saturate.
INLINE bool write_table(local Column* table, const RawColumn* raw, uint four, Product p) {
  uint member = (uint)get_local_id(0) % 128;
  int saturates = 0;
  UNROLL for (int i = 0; i < TILE_N; i += 128) {
    Column column = derive_column(raw[i / 128], p.stage);
    saturates |= column.saturating_bias;
    if (i + member < TILE_N) table[table_place(i + member)] = column;
  }
  return uniform(meet_warpgroup(1 + four, saturates));
}

// What the stage needs is loaded first, and put in order during the product's last step.
INLINE void make_tile(Ring* ring, StageBuffers b, Tile tile, uint warp, Product p) {
  tile.row += 16 * warp;
  uint member = (uint)get_local_id(0) % 128, four = warp / 4;
  RawColumn raw[(TILE_N + 127) / 128];
  UNROLL for (int i = 0; i < TILE_N; i += 128) {
    raw[i / 128] = load_tile_column(b, tile, i + member, p);
  }
  Operands operands;
  if (p.stage.form != FORM_ANY) load_first_operands(&operands, b, tile, p);
  local Column* table = (local Column*)(size_t)(ring->memory + TABLES_AT + four * TABLE_BYTES);
  local uint4* slab = (local uint4*)(size_t)(ring->memory + SLABS_AT + warp * SLAB_BYTES);
  meet_warpgroup(1 + four, 0);  // the last tile's table is no longer in use
  Sums sums;
  bool saturates;
#define MULTIPLY(is_unsigned)                                            \
  uint last = start_multiplying(&sums, ring, 16 * warp, is_unsigned, p); \
  saturates = write_table(table, raw, four, p);                          \
  finish_multiplying(&sums, last)
  if (p.is_unsigned) {
    MULTIPLY(true);
  } else {
    MULTIPLY(false);
  }
  if (tile.row >= p.rows) return;
  if (p.stage.form == FORM_ANY) {
    emit_in_any_form(&sums, slab, table, b, tile, p);
  } else {
    // One run of code without a branch, since few warps are there to hide waits.
    if (saturates && p.stage.form < FORM_FLOAT16) add_saturating_biases(&sums, table);
    EACH_SLAB(i, emit_slab(i, &sums, &operands, slab, table, b, tile, p))
  }
}

// ------------------------------------------------------------------------------- the kernels

// Where the sums are many, the fetchers hand most of their registers to the multipliers.
#define SET_REGISTERS(direction, count) \
  if (FETCHER_REGISTERS)                \
  __asm__ volatile(SM_90A "setmaxnreg." direction ".sync.aligned.u32 %0;" ::"n"(count))

INLINE void work_as_fetcher(Ring ring, global const uint4* input, global const uint4* weights,
                            global const uint4* padding, StageBuffers b, Product p) {
  SET_REGISTERS("dec", FETCHER_REGISTERS);
  if (p.gathers | p.is_list) {
    fetch_tiles(ring, input, weights, padding, b, p);
  } else {
    p.gathers = p.is_list = false;  // as constants, they shorten the way to the first load
    fetch_tiles(ring, input, weights, padding, b, p);
  }
  PTX("cp.async.wait_all;");
}

INLINE void work_as_multiplier(Ring ring, uint warp, StageBuffers b, Product p) {
  if (warp == 0 && lane() == 0) open_ring(ring);
  await_opening();
  SET_REGISTERS("inc", MULTIPLIER_REGISTERS);
  uint index = first_tile(p);
#pragma nounroll
  do {
    make_tile(&ring, b, locate_tile(index, TILE_M, TILE_N, p), warp, p);
  } while (next_tile(&index, p));
}

INLINE void work(int form, local uint4* memory, global const uint4* input,
                 global const uint4* weights, global const uint4* padding, StageBuffers b,
                 Product p) {
  if (p.span.end == 0) return;
  assume_form(form, &b, &p.stage);
  Ring ring = {uniform(address_of(align_memory(memory))), 0, 0};
  uint warp = uniform(get_local_id(0) / 32);
  if (warp < FEEDERS / 32) {
    work_as_fetcher(ring, input, weights, padding, b, p);
  } else {
    work_as_multiplier(ring, warp - FEEDERS / 32, b, p);
  }
}

// Each form has a kernel of its own. With one for all, a short launch takes several percent longer.
#define ARGUMENTS                                                                      \
  global const uint4 *input, global const uint4 *weights, global const uint4 *padding, \
      STAGE_ARGUMENTS
#define WORK(form)                               \
  local uint4 memory[(LOCAL_BYTES + 1024) / 16]; \
  StageBuffers buffers = STAGE_BUFFERS;          \
  work(form, memory, input, weights, padding, buffers, p)

KERNEL(THREADS) tiled_any(ARGUMENTS, Product p) { WORK(FORM_ANY); }
KERNEL(THREADS) tiled_int32(ARGUMENTS, Product p) { WORK(FORM_INT32); }
KERNEL(THREADS) tiled_fixed(ARGUMENTS, Product p) { WORK(FORM_FIXED); }
KERNEL(THREADS) tiled_float(ARGUMENTS, Product p) { WORK(FORM_FLOAT); }
KERNEL(THREADS) tiled_residual(ARGUMENTS, Product p) { WORK(FORM_RESIDUAL); }
KERNEL(THREADS) tiled_float16(ARGUMENTS, Product p) { WORK(FORM_FLOAT16); }
KERNEL(THREADS) tiled_float32(ARGUMENTS, Product p) { WORK(FORM_FLOAT32); }
