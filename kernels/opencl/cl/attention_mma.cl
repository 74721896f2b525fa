// IntegerAttention on NVIDIA's tensor cores. A warp takes 16 queries of one head through the tiles
// of attention_tiles.cl twice: for the largest score, and then for the sums.

#define WARP_QUERIES 16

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
INLINE float quantize_query(Words* levels, const uint4* halves, global const Ranges* keys,
                            Attention p) {
  float4 x[WORDS];
  EACH(w, WORDS) x[w] = unpack_halves4(w % 2 ? halves[w / 2].hi : halves[w / 2].lo);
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

// The tiles that a warp's queries see.
typedef struct {
  global const uint* words;
  uint stride;
  int key, end;  // the row that the first starts with, and the end of the keys
} Tiles;

#define EACH_TILE(t) _Pragma("nounroll") for (; t.key < t.end; t.key += KEYS, t.words += t.stride)

INLINE void find_largest(float* largest, const Queries* q, Tiles tiles, global const float* bias,
                         Attention p) {
  int largest_sum[2] = {0, 0};  // in most tiles, it gives the largest score
  largest[0] = largest[1] = -INFINITY;
  EACH_TILE(tiles) {
    float x[2][8];
    multiply_keys(x, q, tiles.words);
    if (!bias && sees_all(tiles.key, q, p)) {
      EACH(r, 2) EACH(i, 8) largest_sum[r] = max(largest_sum[r], as_int(x[r][i]));
    } else {
      score(x, tiles.key, q, bias, p);
      EACH(r, 2) EACH(i, 8) largest[r] = fmax(largest[r], x[r][i]);
    }
  }
  EACH(r, 2) {
    if (largest_sum[r])
      largest[r] = fmax(largest[r], (as_float(largest_sum[r]) - ROUNDER) * q->scale[r]);
    largest[r] = greatest_of_quarters(largest[r]);
  }
}

INLINE void sum_values(Sums* sums, const float* largest, const Queries* q, Tiles tiles,
                       global const float* bias, Attention p) {
  sums->upper_total = sums->lower_total = 0;
  EACH(n, DEPTH / 8) sums->upper[n] = sums->lower[n] = 0;
  EACH_TILE(tiles) {
    float x[2][8];
    multiply_keys(x, q, tiles.words);
    uint4 values[WORDS];
    global const uint4* own = (global const uint4*)(tiles.words + TILE_WORDS);
    EACH(w, WORDS) values[w] = (own + (uint)get_local_id(0) % 32)[32 * w];
    score(x, tiles.key, q, bias, p);
    EACH(r, 2) EACH(i, 8) x[r][i] -= largest[r];
    add_values(sums, x, values);
  }
}

// For a warp, and the queries from row `first` on.
INLINE void attend(Head h, int first, global const uint4* input, global const float* bias,
                   global uint4* output, global const uint* all_tiles, global const Ranges* ranges,
                   global uint* failure, Attention p) {
  uint heads = p.heads.value, stride = heads * 2 * TILE_WORDS;
  int key = max(first - p.reach, h.rows.x) & -KEYS,
      end = min(first + WARP_QUERIES + p.reach, h.rows.y);
  all_tiles += (size_t)((uint)key / KEYS) * stride + h.head * 2 * TILE_WORDS;
  Tiles tiles = {all_tiles, stride, key, end};
  ranges += (h.sequence * heads + h.head) * 2;
  if (bias) bias += h.head * (2 * p.bias_middle + 1);

  Queries q;
  q.first = first, q.rows = h.rows;
  int own_first = first + (uint)get_local_id(0) % 32 / 4;
  uint4 halves[2][WORDS / 2];
  EACH(r, 2) {
    q.place[r] = min(own_first + 8 * r, h.rows.y - 1);
    uint at = (q.place[r] * 3 * heads + h.head) * (DEPTH / 8) + own_quarter() * WORDS / 2;
    EACH(i, WORDS / 2) halves[r][i] = (input + at)[i];
  }
  EACH(r, 2) q.scale[r] = quantize_query(&q.levels[r], halves[r], ranges, p);
  if (!isfinite(q.scale[0] + q.scale[1])) report(failure, p.number);

  float largest[2];
  Sums sums;
  find_largest(largest, &q, tiles, bias, p);
  sum_values(&sums, largest, &q, tiles, bias, p);
  EACH(r, 2) {
    uint at = (q.place[r] * heads + h.head) * (DEPTH / 8);
    if (own_first + 8 * r < h.rows.y) store_averages(&sums, r, ranges + 1, output + at);
  }
}

INLINE Head head_of(uint sequence, uint head, global const int* ends) {
  Head h = {(int2)(sequence ? ends[sequence - 1] : 0, ends[sequence]), sequence, head};
  return h;
}

// All of one head, for a work-group. `shares` has room for two for each work-item.
INLINE void attend_alone(Head h, global const uint4* input, global const float* bias,
                         global uint4* output, global uint* tiles, global Ranges* ranges,
                         global uint* failure, local Vector* shares, Attention p) {
  uint row = min(h.rows.x + (int)get_local_id(0), h.rows.y - 1);
  fetch_early((global const uchar*)(input + (row * 3 * p.heads.value + h.head) * (DEPTH / 8)));
  quantize_head(h, (global const Vector*)input, tiles, ranges, failure, shares, p);
  barrier(CLK_GLOBAL_MEM_FENCE);
#pragma nounroll
  for (int first = h.rows.x + (uint)get_local_id(0) / 32 * WARP_QUERIES; first < h.rows.y;
       first += THREADS / 32 * WARP_QUERIES) {
    attend(h, first, input, bias, output, tiles, ranges, failure, p);
  }
}
