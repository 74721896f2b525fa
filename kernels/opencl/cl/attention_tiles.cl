// Quantizes attention's keys and values, and stores them in tiles of 32 rows, in just the order in
// which lanes hand them to `multiply_bytes`. It is built once for each DEPTH of a head: 32 or 64.
//
// Tiles pay no heed to where sequences end, so they need no padding. A neighbour's rows, or bytes
// that nothing has written, get no weight.
//
// Sums are exact, so the order of keys and of channels is free. It is chosen so that lane 4·g + t
// has, for queries g and g + 8, quarter t of the channels and keys 8·t to 8·t + 7 of a tile. Its
// weights are then already its part of the next product.

#define KEYS 32
#define WORDS (DEPTH / 16)             // of a quarter of a head's bytes, or an eighth of its halves
#define TILE_WORDS (KEYS * DEPTH / 4)  // of keys. As many of values follow
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

#if DEPTH == 64
typedef uint4 Vector;
typedef uint2 HalfVector;
#else
typedef uint2 Vector;
typedef uint HalfVector;
#endif

typedef union {
  Vector whole;
  HalfVector halves[2];
  uint at[WORDS];
} Words;

// A head's lowest values and steps in one sequence, for keys and then for values.
typedef struct {
  float4 lowest[DEPTH / 4], step[DEPTH / 4];
} Ranges;

// One head of one sequence.
typedef struct {
  int2 rows;  // the sequence's start and end
  uint sequence, head;
} Head;

// A work-group takes one of those, and half of it has the keys. A work-item takes an eighth of the
// channels, of eight rows at a time.
#define ROWS_AT_ONCE (THREADS / 2)

// Rows outside the sequence repeat its first or last.
INLINE void load_eight(Words* x, global const Vector* column, int row, int2 rows, uint pitch) {
  EACH(i, 8) x[i].whole = column[clamp(row + i, rows.x, rows.y - 1) * pitch];
}

INLINE bool holds(int2 rows, int row) { return (row >= rows.x) & (row < rows.y); }

INLINE void widen(Words* low, Words* high, Words lower, Words higher) {
  EACH(w, WORDS) {
    low->at[w] = lesser_halves(low->at[w], lower.at[w]);
    high->at[w] = greater_halves(high->at[w], higher.at[w]);
  }
}

INLINE float4 four_channels(Words x, int four) {
  return unpack_halves4((uint2)(x.at[2 * four], x.at[2 * four + 1]));
}

// Rows 8·t + 2·j and the next are columns 2·t and 2·t + 1 of the tile's product j.
INLINE void store_keys(float4 levels[8][WORDS / 2], global uint* tile, int row, int2 rows) {
  global HalfVector* own = (global HalfVector*)tile + (uint)row % KEYS * 2 + get_local_id(0) % 8;
  EACH(i, 8) {
    Words bytes;
    EACH(four, WORDS / 2) bytes.at[four] = lowest_bytes(levels[i][four]);
    if (holds(rows, row + i)) own[i / 2 * 64 + i % 2 * 8] = bytes.halves[0];
  }
}

// Four rows of one channel.
INLINE uint down(float4 levels[8][WORDS / 2], int row, int channel) {
  int bits[4];
  EACH(i, 4) bits[i] = element(as_int4(levels[row + i][channel / 4]), channel % 4);
  return lowest_bytes(as_float4((int4)(bits[0], bits[1], bits[2], bits[3])));
}

// Channel n of an eighth is that eighth's column in product n. A lane reads two products at once.
INLINE void store_values(float4 levels[8][WORDS / 2], global uint* tile, int row, int2 rows) {
  global uint4* own = (global uint4*)tile + get_local_id(0) % 8 * 4 + (uint)row % KEYS / 8;
  if (holds(rows, row) && holds(rows, row + 7)) {
    UNROLL for (int n = 0; n < DEPTH / 8; n += 2) {
      own[16 * n] = (uint4)(down(levels, 0, n), down(levels, 4, n), down(levels, 0, n + 1),
                            down(levels, 4, n + 1));
    }
    return;
  }
  EACH(i, 8) EACH(n, DEPTH / 8) {
    global uchar* bytes = (global uchar*)(own + n / 2 * 32) + n % 2 * 8;
    if (holds(rows, row + i)) bytes[i] = element(as_int4(levels[i][n / 4]), n % 4);
  }
}

// The whole work-group must call it.
INLINE void quantize_head(Head h, global const Vector* input, global uint* tiles,
                          global Ranges* ranges, global uint* failure, local Vector* shares,
                          Attention p) {
  uint item = get_local_id(0), part = item / ROWS_AT_ONCE, eighth = item % 8;
  uint pitch = 3 * p.heads.value * 8;
  int2 rows = h.rows;
  int first_row = (rows.x & -8) + item % ROWS_AT_ONCE - eighth;
  input += ((1 + part) * p.heads.value + h.head) * 8 + eighth;

  Words x[8], low, high;
  low.whole = 0x7c007c00, high.whole = 0xfc00fc00;  // infinities
#pragma nounroll
  for (int row = first_row; row < rows.y; row += ROWS_AT_ONCE) {
    load_eight(x, input, row, rows, pitch);
    EACH(i, 8) widen(&low, &high, x[i], x[i]);
  }
  shares[item] = low.whole, shares[THREADS + item] = high.whole;
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH(i, ROWS_AT_ONCE / 8) {
    uint other = part * ROWS_AT_ONCE + 8 * i + eighth;
    Words lower = {shares[other]}, higher = {shares[THREADS + other]};
    widen(&low, &high, lower, higher);
  }

  float4 lowest[WORDS / 2], ratio[WORDS / 2];
  ranges += (h.sequence * p.heads.value + h.head) * 2 + part;
  EACH(four, WORDS / 2) {
    lowest[four] = four_channels(low, four);
    float4 span = four_channels(high, four) - lowest[four];
    ratio[four] = (float4)(ratio_to(255, span.x), ratio_to(255, span.y), ratio_to(255, span.z),
                           ratio_to(255, span.w));
    if (item % ROWS_AT_ONCE < 8) {
      ranges->lowest[eighth * WORDS / 2 + four] = lowest[four];
      ranges->step[eighth * WORDS / 2 + four] = span * (1.0f / 255);
      if (!isfinite(greatest_size(0, span))) report(failure, p.number);
    }
  }

#pragma nounroll
  for (int row = first_row; row < rows.y; row += ROWS_AT_ONCE) {
    load_eight(x, input, row, rows, pitch);
    float4 levels[8][WORDS / 2];
    EACH(i, 8) EACH(four, WORDS / 2) {
      levels[i][four] = (four_channels(x[i], four) - lowest[four]) * ratio[four] + ROUNDER;
    }
    size_t place = (uint)row / KEYS * p.heads.value + h.head;
    global uint* tile = tiles + (2 * place + part) * TILE_WORDS;
    if (part == 0) {
      store_keys(levels, tile, row, rows);
    } else {
      store_values(levels, tile, row, rows);
    }
  }
}
