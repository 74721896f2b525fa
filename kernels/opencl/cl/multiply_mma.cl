// A tile's 8-bit sums by mma.sync, for NVIDIA GPUs from Ampere on. It stays within the 48 KiB of
// local memory that OpenCL grants.

#define WARPS_DOWN (TILE_M / PART_M)
#define SLAB_ROWS PART_M
#define LOCAL_CHUNKS MAX(STAGE_BYTES / 16 * STAGES, SLAB_ROWS * SLAB_PITCH)

INLINE uint warp_row(void) { return (uint)get_local_id(0) / 32 % WARPS_DOWN * PART_M; }
INLINE uint warp_column(void) { return (uint)get_local_id(0) / 32 / WARPS_DOWN * PART_N; }

// Starts the copies of one step as one group, which is empty past the last step.
INLINE void fetch(uint stage, int step, const Feed* feed, Product p) {
  if (step < count_steps(p)) {
    fetch_input(stage, step, feed, p);
    uint to = stage + swizzled(TILE_M + feed_row(0), feed_chunk());
    UNROLL for (int i = 0; i < WEIGHT_PASSES; i++) {
      uint chunk = weight_chunk(feed->columns[i], step * TILE_K + feed_chunk(), p);
      copy_chunk(to + i * PASS_BYTES, feed->weights + chunk,
                 i * ROWS_PER_PASS < feed->columns_left);
    }
  }
  PTX("cp.async.commit_group;");
}

INLINE void fill_pipeline(int steps, const Feed* feed, local uint4* memory, Product p) {
#pragma nounroll
  for (int i = 0; i < steps; i++) fetch(address_of(memory) + i * STAGE_BYTES, i, feed, p);
}

INLINE uint next_stage(uint offset) {
  return offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
}

// Four matrices of 8 rows by one chunk. Each lane names one of the 32 rows.
INLINE void load_matrices(uint* words, uint address) {
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
}

INLINE void multiply_fragment(Sum* sums, const uint* a, const uint* b, bool is_unsigned) {
#define MMA(type)                                                                            \
  __asm__ volatile("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
                   ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                   : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])              \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (is_unsigned) {
    MMA("u8");
  } else {
    MMA("s8");
  }
}

INLINE void multiply_stage(Sums* sums, uint stage, bool is_unsigned) {
  UNROLL for (int k = 0; k < TILE_K; k += 2) {
    uint input = stage + swizzled(warp_row() + lane() % 16, k + lane() / 16);
    uint column = warp_column() + lane() % 8 + lane() / 16 * 8;
    uint weights = stage + swizzled(TILE_M + column, k + lane() / 8 % 2);
    uint a[PART_M / 16][4], b[PART_N / 16][4];
    UNROLL for (int i = 0; i < PART_M / 16; i++) load_matrices(a[i], input + 16 * i * ROW_BYTES);
    UNROLL for (int j = 0; j < PART_N / 16; j++) load_matrices(b[j], weights + 16 * j * ROW_BYTES);
    UNROLL for (int i = 0; i < PART_M / 16; i++) UNROLL for (int j = 0; j < PART_N / 8; j++) {
      multiply_fragment(sums->at[i][j], a[i], &b[j / 2][j % 2 * 2], is_unsigned);
    }
  }
}

INLINE void begin(const Feed* feed, local uint4* memory, Product p) {
  fill_pipeline(STAGES - 1, feed, memory, p);
}

INLINE void multiply_as(bool is_unsigned, Sums* sums, const Feed* feed, local uint4* memory,
                        Product p) {
  uint base = address_of(memory), reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  clear(sums);
#pragma nounroll
  for (int step = 0; step < count_steps(p); step++) {
    __asm__ volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    fetch(base + writing, step + STAGES - 1, feed, p);
    multiply_stage(sums, base + reading, is_unsigned);
    reading = next_stage(reading), writing = next_stage(writing);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void multiply(Sums* sums, const Feed* feed, local uint4* memory, Product p) {
  if (p.is_unsigned) {
    multiply_as(true, sums, feed, memory, p);
  } else {
    multiply_as(false, sums, feed, memory, p);
  }
}

INLINE void spill(const Sums* sums, int slab, local uint4* memory) {
  if (warp_row() == slab * SLAB_ROWS) spill_warp(sums, 0, PART_N, memory + warp_column() / 4);
}
