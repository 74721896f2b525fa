// A ring of STAGES stages in local memory, between warps that fetch and warps that multiply. Each
// stage has two of Hopper's barriers, which lie after the last stage:
//
//   fetchers     wait until it is `empty`, and start copies whose arrival makes it `full`
//   multipliers  wait until it is `full`, multiply, and declare it `empty`

// OpenCL's compiler targets sm_90, which lacks some of Hopper's instructions. They pass through it
// as comments, which compiler.py uncovers once it has retargeted the PTX.
#define SM_90A "//sm_90a "

#define RING_BYTES (STAGES * (STAGE_BYTES + 16))

typedef struct {
  uint memory;  // its address
  uint stage, is_odd_lap;
} Ring;

INLINE uint stage_of(Ring ring) { return ring.memory + ring.stage * STAGE_BYTES; }
INLINE uint full(Ring ring) { return ring.memory + STAGES * STAGE_BYTES + 16 * ring.stage; }
INLINE uint empty(Ring ring) { return full(ring) + 8; }

INLINE void advance(Ring* ring) {
  if (++ring->stage == STAGES) ring->stage = 0, ring->is_odd_lap ^= 1;
}

// For one work-item. If each of several took a stage, they would take turns, and far more slowly.
INLINE void open_ring(Ring ring) {
  UNROLL for (ring.stage = 0; ring.stage < STAGES; ring.stage++) {
    __asm__ volatile("mbarrier.init.shared.b64 [%0], %1; mbarrier.init.shared.b64 [%2], %3;"
                     :
                     : "r"(full(ring)), "n"(FEEDERS + 1), "r"(empty(ring)), "n"(TILE_M / 16)
                     : "memory");
  }
  PTX(SM_90A "fence.mbarrier_init.release.cluster;");
}

// Every work-item comes here once, each at its own place, before it uses the ring.
INLINE void await_opening(void) {
  __asm__ volatile("barrier.sync 0, %0;" ::"n"(THREADS) : "memory");
}

INLINE void await(uint barrier, uint lap) {
  __asm__ volatile(SM_90A
                   "{ .reg .pred done; AGAIN: "
                   "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                   "@!done bra AGAIN; }"
                   :
                   : "r"(barrier), "r"(lap)
                   : "memory");
}

// One lane speaks for the warp.
INLINE void declare_empty(uint barrier, int really) {
  __asm__ volatile(SM_90A
                   "{ .reg .pred speaks; setp.lt.u32 speaks, %1, %2; "
                   "@speaks mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                   :
                   : "r"(barrier), "r"(lane()), "r"(really)
                   : "memory");
}
