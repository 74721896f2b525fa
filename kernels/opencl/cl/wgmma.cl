// wgmma, of NVIDIA's Hopper: four warps together multiply 64 rows by TILE_N columns, straight from
// local memory.
//
// modules.py spells out the long lists SUM_NAMES and SUM_OPERANDS.

INLINE local uint4* align_memory(local uint4* memory) {
  return memory + -address_of(memory) % 1024 / 16;
}

// A place in a stage, by its address in the first; the distance between groups of 8 rows; and the
// width of the swizzle.
INLINE ulong describe(uint address, uint stage) {
  uint low = (address % (1 << 18) / 16 | 1 << 16) + stage * (STAGE_BYTES / 16);
  return upsample((uint)(8 * LINE | 1 << 30), low);
}

INLINE void multiply_stage(Sums* sums, Ring ring, uint row, bool is_unsigned) {
  ulong a = describe(ring.memory + row / 64 * 64 * ROW_BYTES, ring.stage);
  ulong b = describe(ring.memory + TILE_M * ROW_BYTES, ring.stage);
  PTX(SM_90A "wgmma.fence.sync.aligned;");
  UNROLL for (int k = 0; k < TILE_K; k += 2) {
#define WGMMA(type)                                                                           \
  __asm__ volatile(SM_90A "wgmma.mma_async.sync.aligned." SHAPE ".s32." type ".s8 " SUM_NAMES \
                          ", 1;"                                                              \
                   : SUM_OPERANDS(sums->at[0])                                                \
                   : "l"(a + k), "l"(b + k))
    if (is_unsigned) {
      WGMMA("u8");
    } else {
      WGMMA("s8");
    }
  }
  PTX(SM_90A "wgmma.commit_group.sync.aligned;");
}
