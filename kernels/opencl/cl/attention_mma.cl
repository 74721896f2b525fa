// IntegerAttention on NVIDIA's tensor cores, built once for each DEPTH of a head: 32 or 64.
//
// The first kernel quantizes keys and values, and stores them in tiles of 32 rows, in just the
// order in which lanes hand them to `multiply_bytes`. In the second, a warp takes 16 queries of one
// head through those tiles twice: for the largest score, and then for the sums.
//
// Tiles pay no heed to where sequences end, so they need no padding. A neighbour's rows, or bytes
// that nothing has written, get no weight.
//
// Sums are exact, so the order of keys and of channels is free. It is chosen so that lane 4·g + t
// has, for queries g and g + 8, quarter t of the channels and keys 8·t to 8·t + 7 of a tile. Its
// weights are then already its part of the next product.

#define KEYS 32
#define WARP_QUERIES 16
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

// The queries of each sequence are cut into pieces, one for a warp. This is the number of its
// first. It leaves some numbers unused, but needs no sum over the sequences before.
INLINE uint first_piece(uint start, uint sequence) { return start / WARP_QUERIES + sequence; }

// ------------------------------------------------------------------------------ keys and values
// A work-group is one head of a sequence, and half of it has the keys. A work-item takes an eighth
// of the channels, of eight rows at a time.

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

// A task is a sequence. `pieces` gets, for each piece of queries, its sequence's start, end and
// number.
KERNEL(THREADS)
quantize_tiles(global const Vector* input, global const int* ends, global uint* tiles,
               global Ranges* ranges, global int4* pieces, global uint* failure, Attention p) {
  local Vector lows[THREADS], highs[THREADS];
  if (p.span.end == 0) return;
  uint item = get_local_id(0), sequence = get_group_id(0), head = split_off(&sequence, p.heads);
  sequence += p.span.first;
  int2 rows = (int2)(sequence ? ends[sequence - 1] : 0, ends[sequence]);
  uint part = item / ROWS_AT_ONCE, eighth = item % 8, pitch = 3 * p.heads.value * 8;
  int first_row = (rows.x & -8) + item % ROWS_AT_ONCE - eighth;
  input += ((1 + part) * p.heads.value + head) * 8 + eighth;
  if (head == 0) {
    uint end = first_piece(rows.y, sequence + 1);
#pragma nounroll
    for (uint i = first_piece(rows.x, sequence) + item; i < end; i += THREADS) {
      pieces[i] = (int4)(rows, sequence, 0);
    }
  }

  Words x[8], low, high;
  low.whole = 0x7c007c00, high.whole = 0xfc00fc00;  // infinities
#pragma nounroll
  for (int row = first_row; row < rows.y; row += ROWS_AT_ONCE) {
    load_eight(x, input, row, rows, pitch);
    EACH(i, 8) widen(&low, &high, x[i], x[i]);
  }
  lows[item] = low.whole, highs[item] = high.whole;
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH(i, ROWS_AT_ONCE / 8) {
    uint other = part * ROWS_AT_ONCE + 8 * i + eighth;
    Words lower = {lows[other]}, higher = {highs[other]};
    widen(&low, &high, lower, higher);
  }

  float4 lowest[WORDS / 2], ratio[WORDS / 2];
  ranges += (sequence * p.heads.value + head) * 2 + part;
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
    size_t place = (uint)row / KEYS * p.heads.value + head;
    global uint* tile = tiles + (2 * place + part) * TILE_WORDS;
    if (part == 0) {
      store_keys(levels, tile, row, rows);
    } else {
      store_values(levels, tile, row, rows);
    }
  }
}

// -------------------------------------------------------------------------------------- queries

// A lane's share of its two queries.
typedef struct {
  Words levels[2];
  float scale[2];
  int place[2];  // their rows, or past the end the last one
  int first;     // of the warp
  int2 rows;     // the start and end of the sequence
} Queries;

INLINE uint own_quarter(void) { return (uint)get_local_id(0) % 4; }

INLINE float greatest_of_quarters(float x) {
  x = greater(x, exchange(x, 1));
  return greater(x, exchange(x, 2));
}

// Returns its scale, which is not finite if any of the query is not.
INLINE float quantize_query(Words* levels, global const uint4* query, global const Ranges* keys,
                            Attention p) {
  float4 x[WORDS];
  EACH(i, WORDS / 2) {
    uint4 halves = query[own_quarter() * WORDS / 2 + i];
    x[2 * i] = unpack_halves4(halves.lo), x[2 * i + 1] = unpack_halves4(halves.hi);
  }
  float size = 0;
  EACH(w, WORDS) size = greatest_size(size, x[w] *= keys->step[own_quarter() * WORDS + w]);
  size = greatest_of_quarters(size);
  float ratio = ratio_to(127, size);
  EACH(w, WORDS) levels->at[w] = lowest_bytes(x[w] * ratio + ROUNDER);
  return size * (1.0f / 127) * p.scale;
}

// By query and key. Each sum starts from the bits of ROUNDER, so it needs no conversion.
INLINE void multiply_keys(float sums[2][8], const Queries* q, global const uint* tile) {
  Words keys[4];
  EACH(j, 4) keys[j].whole = ((global const Vector*)tile + (uint)get_local_id(0) % 32)[32 * j];
  EACH(j, 4) {
    int4 c = as_int(ROUNDER);
    UNROLL for (int w = 0; w < WORDS; w += 2) {
      const uint *upper = q->levels[0].at + w, *lower = q->levels[1].at + w;
      uint4 a = (uint4)(upper[0], lower[0], upper[1], lower[1]);
      c = multiply_bytes(a, true, (uint2)(keys[j].at[w], keys[j].at[w + 1]), c);
    }
    sums[0][2 * j] = as_float(c.x), sums[0][2 * j + 1] = as_float(c.y);
    sums[1][2 * j] = as_float(c.z), sums[1][2 * j + 1] = as_float(c.w);
  }
}

// Whether every query sees all of the tile that starts with this key.
INLINE bool sees_all(int key, const Queries* q, Attention p) {
  int farthest = max(key + KEYS - 1 - q->first, q->first + WARP_QUERIES - 1 - key);
  return (key >= q->rows.x) & (key + KEYS <= q->rows.y) & (farthest <= p.reach);
}

// Turns that tile's sums into scores.
INLINE void score(float x[2][8], int key, const Queries* q, global const float* bias, Attention p) {
  int own = key + 8 * own_quarter();
  if (bias) {
    EACH(r, 2) EACH(i, 8) {
      x[r][i] = fma(x[r][i] - ROUNDER, q->scale[r], bias_at(bias, own + i - q->place[r], p));
    }
  } else {
    EACH(r, 2) EACH(i, 8) x[r][i] = (x[r][i] - ROUNDER) * q->scale[r];
  }
  if (sees_all(key, q, p)) return;
  EACH(r, 2) {
    int first = max(q->rows.x, q->place[r] - p.reach),
        end = min(q->rows.y, q->place[r] + p.reach + 1);
    uint seen = (1 << clamp(end - own, 0, 8)) - (1 << clamp(first - own, 0, 8));  // a bit for each
    EACH(i, 8) x[r][i] = seen >> i & 1 ? x[r][i] : -INFINITY;
  }
}

// The weights' upper and lower bytes are multiplied apart.
typedef struct {
  int4 upper[DEPTH / 8], lower[DEPTH / 8];
  int4 upper_total, lower_total;
} Sums;

INLINE void add_values(Sums* sums, float exponents[2][8], const uint4* values) {
  uint upper[4], lower[4];
  EACH(n, 4) {
    uint weights[4];
    EACH(i, 4) weights[i] = weight_of(exponents[n % 2][n / 2 * 4 + i]);
    uint first = pick_bytes(weights[0], weights[1], 0x5140);
    uint second = pick_bytes(weights[2], weights[3], 0x5140);
    lower[n] = pick_bytes(first, second, 0x5410), upper[n] = pick_bytes(first, second, 0x7632);
  }
  uint4 high = (uint4)(upper[0], upper[1], upper[2], upper[3]);
  uint4 low = (uint4)(lower[0], lower[1], lower[2], lower[3]);
  EACH(n, DEPTH / 8) {
    uint2 b = n % 2 ? values[n / 2].hi : values[n / 2].lo;
    sums->upper[n] = multiply_bytes(high, false, b, sums->upper[n]);
    sums->lower[n] = multiply_bytes(low, false, b, sums->lower[n]);
  }
  sums->upper_total = multiply_bytes(high, false, (uint2)0x01010101, sums->upper_total);
  sums->lower_total = multiply_bytes(low, false, (uint2)0x01010101, sums->lower_total);
}

INLINE float joined(int4 upper, int4 lower, int i) {
  return (float)((ulong)(uint)element(upper, i) * 256 + (uint)element(lower, i));
}

INLINE void store_averages(const Sums* sums, int r, global const Ranges* values,
                           global uint4* output) {
  float factor = 1.0f / joined(sums->upper_total, sums->lower_total, 2 * r);
  uint words[2 * WORDS];
  EACH(w, WORDS) {
    float x[4];
    EACH(i, 4) {
      int n = (4 * w + i) % (DEPTH / 8), column = (4 * w + i) / (DEPTH / 8);
      x[i] = joined(sums->upper[n], sums->lower[n], 2 * r + column) * factor;
    }
    uint four = own_quarter() * WORDS + w;
    float4 y = fma((float4)(x[0], x[1], x[2], x[3]), values->step[four], values->lowest[four]);
    words[2 * w] = pack_halves(y.x, y.y), words[2 * w + 1] = pack_halves(y.z, y.w);
  }
  EACH(i, WORDS / 2) {
    const uint* w = words + 4 * i;
    output[own_quarter() * WORDS / 2 + i] = (uint4)(w[0], w[1], w[2], w[3]);
  }
}

// A task is a piece of queries for each warp of a work-group, with all their heads.
KERNEL(THREADS)
attend_to_tiles(global const uint4* input, global const float* bias, global uint4* output,
                global const uint* tiles, global const Ranges* ranges, global const int4* pieces,
                global uint* failure, Attention p) {
  if (p.span.end == 0) return;
  uint task = get_group_id(0), head = split_off(&task, p.heads), heads = p.heads.value;
  uint piece = (p.span.first + task) * (THREADS / 32) + (uint)get_local_id(0) / 32;
  if (piece >= first_piece(p.rows, p.sequences)) return;
  int4 found = pieces[piece];
  uint sequence = found.z;
  Queries q;
  q.rows = found.xy;
  q.first = q.rows.x + (piece - first_piece(q.rows.x, sequence)) * WARP_QUERIES;
  if (q.first >= q.rows.y) return;
  ranges += (sequence * heads + head) * 2;
  if (bias) bias += head * (2 * p.bias_middle + 1);
  int own_first = q.first + (uint)get_local_id(0) % 32 / 4;
  EACH(r, 2) {
    q.place[r] = min(own_first + 8 * r, q.rows.y - 1);
    uint at = (q.place[r] * 3 * heads + head) * (DEPTH / 8);
    q.scale[r] = quantize_query(&q.levels[r], input + at, ranges, p);
  }
  if (!isfinite(q.scale[0] + q.scale[1])) report(failure, p.number);

  int first = max(q.first - p.reach, q.rows.x) & -KEYS;
  int end = min(q.first + WARP_QUERIES + p.reach, q.rows.y);
  tiles += (size_t)((uint)first / KEYS * heads + head) * 2 * TILE_WORDS;
  uint stride = heads * 2 * TILE_WORDS;

  // In most tiles, the largest sum gives the largest score.
  float x[2][8], largest[2] = {-INFINITY, -INFINITY}, largest_sum[2] = {0, 0};
  global const uint* tile = tiles;
#pragma nounroll
  for (int key = first; key < end; key += KEYS, tile += stride) {
    multiply_keys(x, &q, tile);
    if (!bias && sees_all(key, &q, p)) {
      EACH(r, 2) EACH(i, 8) largest_sum[r] = as_float(max(as_int(largest_sum[r]), as_int(x[r][i])));
    } else {
      score(x, key, &q, bias, p);
      EACH(r, 2) EACH(i, 8) largest[r] = fmax(largest[r], x[r][i]);
    }
  }
  EACH(r, 2) {
    if (largest_sum[r] > 0) largest[r] = fmax(largest[r], (largest_sum[r] - ROUNDER) * q.scale[r]);
    largest[r] = greatest_of_quarters(largest[r]);
  }

  Sums sums;
  sums.upper_total = sums.lower_total = 0;
  EACH(n, DEPTH / 8) sums.upper[n] = sums.lower[n] = 0;
#pragma nounroll
  for (int key = first; key < end; key += KEYS, tiles += stride) {
    multiply_keys(x, &q, tiles);
    uint4 values[WORDS];
    global const uint4* own =
        (global const uint4*)(tiles + TILE_WORDS) + (uint)get_local_id(0) % 32;
    EACH(w, WORDS) values[w] = own[32 * w];
    score(x, key, &q, bias, p);
    EACH(r, 2) EACH(i, 8) x[r][i] -= largest[r];
    add_values(&sums, x, values);
  }
  EACH(r, 2) {
    uint at = (q.place[r] * heads + head) * (DEPTH / 8);
    if (own_first + 8 * r < q.rows.y) store_averages(&sums, r, ranges + 1, output + at);
  }
}
