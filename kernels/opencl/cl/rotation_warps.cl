// QuantizeRotated and QuantizeNormalized in one pass, for blocks of 128 and a GPU with warps.cl.
//
// Eight lanes hold a block in registers, and a work-group as many whole rows as it can: those are a
// task. A lane has four neighbours out of every 32 values, so that the eight read memory in runs.

#define BLOCK 128
#define OCTETS (THREADS / 8)
#define EACH_RUN(run) UNROLL for (int run = 0; run < 4; run++)

typedef struct {
  Span span;
  Divisor blocks;  // of a row
  uint rows, rows_per_task;
  int type, has_gelu;
  float epsilon;
  uint number;
} Rotation;

// Places are counted in fours. Spare lanes repeat the last row, and store nothing.
typedef struct {
  uint row, row_in_task;
  uint column, index;  // of its first run
  bool exists;
} Share;

INLINE Share own_share(uint task, Rotation p) {
  Share s = {0, (uint)get_local_id(0) / 8};
  s.column = split_off(&s.row_in_task, p.blocks) * (BLOCK / 4) + (uint)get_local_id(0) % 8;
  uint first = task * p.rows_per_task;
  uint count = min(p.rows - first, p.rows_per_task);
  s.exists = s.row_in_task < count;
  s.row_in_task = min(s.row_in_task, count - 1);
  s.row = first + s.row_in_task;
  s.index = s.row * p.blocks.value * (BLOCK / 4) + s.column;
  return s;
}

// A warp without a row may leave its kernel. NVIDIA's barriers do not wait for those.
INLINE bool is_spare_warp(Rotation p) {
  return (uint)get_local_id(0) / 32 * 4 >= p.rows_per_task * p.blocks.value;
}

INLINE void load_runs(float4* x, global const void* data, uint index, int type) {
  if (type == FLOAT16) {
    EACH_RUN(run) x[run] = unpack_halves4(as_uint2(((global const ulong*)data + index)[8 * run]));
  } else {
    EACH_RUN(run) x[run] = ((global const float4*)data + index)[8 * run];
  }
}

INLINE void butterfly(float4* first, float4* second) {
  float4 sum = *first + *second;
  *second = *first - *second, *first = sum;
}

INLINE void rotate_block(float4* x) {
  EACH_RUN(run) {
    float4 v = x[run];
    v = (float4)(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    x[run] = (float4)(v.lo + v.hi, v.lo - v.hi);
  }
  UNROLL for (int bit = 1; bit < 8; bit *= 2) {
    float4 sign = get_local_id(0) & bit ? -1.0f : 1.0f;
    EACH_RUN(run) x[run] = fma(x[run], sign, exchange4(x[run], bit));
  }
  butterfly(x, x + 1), butterfly(x + 2, x + 3);
  butterfly(x, x + 2), butterfly(x + 1, x + 3);
}

// Of a row, given that of the lane's values. `sizes` has room for each block's.
INLINE float row_size(float size, local float* sizes, Share s, Rotation p) {
  UNROLL for (int bit = 1; bit < 8; bit *= 2) size = greater(size, exchange(size, bit));
  if (get_local_id(0) % 8 == 0) sizes[get_local_id(0) / 8] = size;
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (uint i = 0; i < OCTETS; i += 8) {
    uint block = min(i + (uint)get_local_id(0) % 8, p.blocks.value - 1);
    size = greater(size, sizes[s.row_in_task * p.blocks.value + block]);
  }
  UNROLL for (int bit = 1; bit < 8; bit *= 2) size = greater(size, exchange(size, bit));
  return size;
}

INLINE void quantize_share(float4* x, const float4* balance, global uint* output,
                           global float* scales, global uint* failure, local float* sizes, Share s,
                           Rotation p) {
  EACH_RUN(run) x[run] *= balance[run];
  rotate_block(x);
  float size = 0;
  EACH_RUN(run) size = greatest_size(size, x[run]);
  size = row_size(size, sizes, s, p);
  if (!s.exists) return;
  float scale = size / 127.0f;
  if (scale < FLT_MIN) scale = 1.0f;
  float factor = 1.0f / scale;
  EACH_RUN(run)(output + s.index)[8 * run] = lowest_bytes(x[run] * factor + (ROUNDER + 128));
  if (s.column == 0) {
    scales[s.row] = scale;
    if (!isfinite(size)) report(failure, p.number);
  }
}

INLINE void rotate_task(uint task, global const void* input, global const void* gate,
                        global const float* balance, global uint* output, global float* scales,
                        global uint* failure, local float* sizes, Rotation p) {
  Share s = own_share(task, p);
  float4 x[4], factors[4];
  load_runs(factors, balance, s.column, FLOAT32);
  load_runs(x, input, s.index, p.type);
  if (p.has_gelu) {
    EACH_RUN(run) {
      float4 v = x[run];
      x[run] = (float4)(short_gelu(v.x), short_gelu(v.y), short_gelu(v.z), short_gelu(v.w));
    }
  }
  if (gate) {
    float4 gates[4];
    load_runs(gates, gate, s.index, p.type);
    EACH_RUN(run) x[run] *= gates[run];
  }
  quantize_share(x, factors, output, scales, failure, sizes, s, p);
}

// Eight lanes hold the contract's 32 partial sums.
INLINE float fold_sums(float4 sums) {
  UNROLL for (int bit = 4; bit > 0; bit /= 2) sums += exchange4(sums, bit);
  return (sums.x + sums.z) + (sums.y + sums.w);
}

// A row's mean, and 1 over its deviation.
INLINE float2 measure_row(local const float4* row, Rotation p) {
  float count = p.blocks.value * BLOCK;
  float4 sums = 0, squares = 0;
  row += get_local_id(0) % 8;
#pragma nounroll
  for (uint block = 0; block < p.blocks.value; block++) {
    EACH_RUN(run) sums += row[block * (BLOCK / 4) + 8 * run];
  }
  float mean = fold_sums(sums) / count;
#pragma nounroll
  for (uint block = 0; block < p.blocks.value; block++) {
    EACH_RUN(run) {
      float4 centred = row[block * (BLOCK / 4) + 8 * run] - mean;
      squares = fma(centred, centred, squares);
    }
  }
  return (float2)(mean, 1.0f / sqrt(fold_sums(squares) / count + p.epsilon));
}

typedef struct {
  float4 copy[OCTETS * BLOCK / 4];
  float2 measures[OCTETS];
  float sizes[OCTETS];
} NormMemory;

// The sums of a row have a fixed order, so one octet takes them from a copy in local memory.
// Without `balance` it only normalizes.
INLINE void normalize_task(uint task, global const float* input, global const float* gain,
                           global const float* bias, global float4* normalized,
                           global const float* balance, global uint* output, global float* scales,
                           global uint* failure, local NormMemory* memory, Rotation p) {
  Share s = own_share(task, p);
  uint octet = (uint)get_local_id(0) / 8, member = (uint)get_local_id(0) % 8;
  float4 x[4], gains[4], biases[4], factors[4];
  load_runs(x, input, s.index, FLOAT32);
  EACH_RUN(run) gains[run] = 1.0f, biases[run] = -0.0f;
  if (gain) load_runs(gains, gain, s.column, FLOAT32);
  if (bias) load_runs(biases, bias, s.column, FLOAT32);
  local float4* own = memory->copy + octet * (BLOCK / 4) + member;
  EACH_RUN(run) own[8 * run] = x[run];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (octet / 4 * 4 < p.rows_per_task) {
    uint row = min(octet, p.rows_per_task - 1);
    float2 measure = measure_row(memory->copy + row * p.blocks.value * (BLOCK / 4), p);
    if (member == 0) memory->measures[octet] = measure;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  float2 measure = memory->measures[s.row_in_task];
  EACH_RUN(run) {
    float4 v = x[run] = (own[8 * run] - measure.x) * measure.y * gains[run] + biases[run];
    v = (float4)(canonical(v.x), canonical(v.y), canonical(v.z), canonical(v.w));
    if (s.exists) (normalized + s.index)[8 * run] = v;
  }
  if (!balance) return;
  load_runs(factors, balance, s.column, FLOAT32);
  quantize_share(x, factors, output, scales, failure, memory->sizes, s, p);
}
