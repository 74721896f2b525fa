// A tile's 8-bit sums by wgmma, for NVIDIA's Hopper. Four warps together multiply 64 rows by
// PART_N columns straight from local memory, while their work-items fetch what comes next.
//
// OpenCL's compiler targets sm_90, which lacks wgmma. Those instructions pass through it as
// comments, which compiler.py uncovers once it has retargeted the PTX. library.py spells out the
// long lists SUM_NAMES and SUM_OPERANDS.

#define SM_90A "//sm_90a "

#define SLAB_ROWS TILE_M
#define LOCAL_CHUNKS (MAX(STAGES * STAGE_BYTES / 16, SLAB_ROWS * SLAB_PITCH) + 64)

// With stages to spare, one step's multiplication runs on while the next one starts.
#define OVERLAP (STAGES > 3 ? 1 : 0)
#define AHEAD (STAGES - 1 - OVERLAP)

INLINE local uint4* align_memory(local uint4* memory) {
  return memory + -address_of(memory) % 1024 / 16;
}

// The address, the distance between groups of 8 rows, and the width of the swizzle.
INLINE ulong describe(uint address) {
  uint low = address % (1 << 18) / 16 | 1 << 16;
  return upsample((uint)(8 * TILE_K | (TILE_K == 8 ? 1 : 2) << 30), low);
}

INLINE void multiply_stage(Sums* sums, uint stage) {
  ulong a = describe(stage + warp_row() / 64 * 64 * ROW_BYTES);
  ulong b = describe(stage + (TILE_M + warp_column()) * ROW_BYTES);
  PTX(SM_90A "wgmma.fence.sync.aligned;");
  UNROLL for (int k = 0; k < TILE_K; k += 2) {
    __asm__ volatile(SM_90A "wgmma.mma_async.sync.aligned." SHAPE ".s32." INPUT_TYPE
                            ".s8 " SUM_NAMES ", 1;"
                     : SUM_OPERANDS(sums->at[0])
                     : "l"(a + k), "l"(b + k));
  }
  PTX(SM_90A "wgmma.commit_group.sync.aligned;");
}

INLINE void begin(const Feed* feed, local uint4* memory, Product p) {
  fill_pipeline(AHEAD, feed, memory, p);
}

INLINE void multiply(Sums* sums, const Feed* feed, local uint4* memory, Product p) {
  uint base = address_of(memory), reading = 0, writing = AHEAD * STAGE_BYTES;
  clear(sums);
#pragma nounroll
  for (int step = 0; step < count_steps(p); step++) {
    __asm__ volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
    PTX("fence.proxy.async.shared::cta;");
    barrier(CLK_LOCAL_MEM_FENCE);
    multiply_stage(sums, base + reading);
    fetch(base + writing, step + AHEAD, feed, p);
    __asm__ volatile(SM_90A "wgmma.wait_group.sync.aligned %0;" ::"n"(OVERLAP) : "memory");
    reading = next_stage(reading), writing = next_stage(writing);
  }
  // Naming the sums keeps the compiler from reading them any earlier.
  __asm__ volatile(SM_90A "wgmma.wait_group.sync.aligned 0;" : SUM_OPERANDS(sums->at[0])::"memory");
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void spill(const Sums* sums, int slab, local uint4* memory) {
  spill_warp(sums, warp_row(), memory);
}
