// A tile's sums in plain OpenCL C, for float32 and for 8 bits alike.
//
// Each work-item sums PART_M × PART_N of the tile, in squares of 4 × 4 spread evenly over it.
// TILE_K chunks of depth at a time pass through local memory, turned so that one read gives the
// same word of four neighbouring rows:
//
//   panel[chunk][word][row]     spare words after each chunk spread the stores over the banks
//
// There are two such pairs of panels. While one is multiplied, the other's data is on its way.
//
// Neighbouring columns change places on the way in, and change back on the way out. Four-word
// accesses fix which registers are odd and which even, and NVIDIA's are quickest when a sum and the
// weight that it takes differ in that.

#define ITEMS_DOWN (TILE_M / PART_M)
#define ITEMS_ACROSS (TILE_N / PART_N)

// In units of uint4.
#define PLANE(rows) ((rows) + 8 / TILE_K)
#define PANELS (TILE_K * (PLANE(TILE_M) + PLANE(TILE_N)))
#define SLAB_ROWS (4 * ITEMS_DOWN)
#define SLAB_PITCH (TILE_N / 4)
#define LOCAL_CHUNKS MAX(2 * PANELS, SLAB_ROWS * SLAB_PITCH)

typedef struct {
  Sum at[PART_M][PART_N];
} Sums;

// 32 neighbouring work-items form a patch of 4 × 8, which reads the fewest distinct words. Each
// shares its rows or its columns with the next two, which NVIDIA's local memory serves twice as
// fast.
INLINE uint patch_row(void) { return (uint)get_local_id(0) / 16 * 2 + (uint)get_local_id(0) % 2; }
INLINE int item_row(void) { return patch_row() % ITEMS_DOWN; }
INLINE int item_column(void) {
  return (uint)get_local_id(0) / 2 % 8 + patch_row() / ITEMS_DOWN * 8;
}

INLINE void store_turned(local uint4* panel, int rows, int row, uint4 chunk) {
  local uint* words = (local uint*)(panel + feed_chunk() * PLANE(rows)) + row;
  words[0] = chunk.x;
  words[rows] = chunk.y;
  words[2 * rows] = chunk.z;
  words[3 * rows] = chunk.w;
}

INLINE void multiply_panels(Sums* sums, local const uint4* panels) {
  local const uint4* input = panels + item_row();
  local const uint4* weights = panels + TILE_K * PLANE(TILE_M) + item_column();
  UNROLL for (int k = 0; k < 4 * TILE_K; k++) {
    int4 a[PART_M / 4], b[PART_N / 4];
    UNROLL for (int i = 0; i < PART_M / 4; i++) {
      a[i] = as_int4(input[k / 4 * PLANE(TILE_M) + k % 4 * (TILE_M / 4) + i * ITEMS_DOWN]);
    }
    UNROLL for (int j = 0; j < PART_N / 4; j++) {
      b[j] = as_int4(weights[k / 4 * PLANE(TILE_N) + k % 4 * (TILE_N / 4) + j * ITEMS_ACROSS]);
    }
#pragma unroll
    for (int i = 0; i < PART_M; i++) {
#pragma unroll
      for (int n = 0; n < PART_N; n++) {
        int j = i % 2 ? PART_N - 1 - n : n;  // to and fro, so that one operand stays
        Sum* sum = &sums->at[i][j];
        *sum = dot_add(element(a[i / 4], i % 4), element(b[j / 4], j % 4), *sum);
      }
    }
  }
}

INLINE void begin(const Feed* feed, local uint4* memory, Product p) {}

INLINE void multiply(Sums* sums, const Feed* feed, local uint4* memory, Product p) {
  UNROLL for (int i = 0; i < PART_M; i++) UNROLL for (int j = 0; j < PART_N; j++) {
    sums->at[i][j] = 0;
  }

  for (int step = 0; step <= count_steps(p); step++) {
    int k = step * TILE_K + feed_chunk();
    Tap tap = locate_tap(k, p);
    uint4 a[INPUT_PASSES], b[WEIGHT_PASSES];
    UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
      a[i] = read_input(feed->input, feed->rows[i], tap, k, p);
    }
    UNROLL for (int i = 0; i < WEIGHT_PASSES; i++) {
      b[i] = read_weights(feed->weights, feed->columns[i], k, p);
    }

    if (step > 0) multiply_panels(sums, memory + (~step & 1) * PANELS);

    local uint4* next = memory + (step & 1) * PANELS;
    UNROLL for (int i = 0; i < INPUT_PASSES; i++) {
      store_turned(next, TILE_M, feed_row(i), as_signed(a[i], p));
    }
    UNROLL for (int i = 0; i < WEIGHT_PASSES; i++) {
      store_turned(next + TILE_K * PLANE(TILE_M), TILE_N, feed_row(i) ^ 1, b[i]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

INLINE void spill(const Sums* sums, int slab, local uint4* memory) {
  local uint4* to = memory + 4 * item_row() * SLAB_PITCH + item_column();
  UNROLL for (int i = 0; i < PART_M; i++) {
    if (i / 4 != slab) continue;
    UNROLL for (int j = 0; j < PART_N; j += 4) {
      const Sum* four = &sums->at[i][j];
      to[i % 4 * SLAB_PITCH + j / 4 * ITEMS_ACROSS] =
          (uint4)(as_uint(four[1]), as_uint(four[0]), as_uint(four[3]), as_uint(four[2]));
    }
  }
}
