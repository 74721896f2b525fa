// The steps of kernels/transformer_steps.py, but for attention.

// The whole work-group must call it, as with `combine`.
INLINE float fold_halves(float partial, local float* shares) {
  shares[get_local_id(0)] = partial;
  barrier(CLK_LOCAL_MEM_FENCE);
  local const float* team = shares + (get_local_id(0) & -PARTIAL_SUMS);
  float16 sixteen = vload16(0, team) + vload16(1, team);
  barrier(CLK_LOCAL_MEM_FENCE);
  float8 eight = sixteen.lo + sixteen.hi;
  float4 four = eight.lo + eight.hi;
  float2 two = four.lo + four.hi;
  return two.x + two.y;
}

typedef struct {
  Teams teams;
  float epsilon;
} Normalize;

KERNEL(THREADS)
normalize_rows(global const float* input, global const float* scale, global const float* bias,
               global float* output, Normalize p) {
  local float shares[THREADS];
  Member m = join(p.teams);
  uint start = m.row * m.length;
  float sum = 0, count = p.teams.length;
  EACH_OF_ROW(i, m) sum += input[start + i];
  float mean = fold_halves(sum, shares) / count, squares = 0;
  EACH_OF_ROW(i, m) squares = fma(input[start + i] - mean, input[start + i] - mean, squares);
  float factor = 1.0f / sqrt(fold_halves(squares, shares) / count + p.epsilon);
  EACH_OF_ROW(i, m) {
    float x = (input[start + i] - mean) * factor;
    if (scale) x *= scale[i];
    if (bias) x += bias[i];
    output[start + i] = canonical(x);
  }
}

// A task is a work-group's stretch of the flat input, which holds whole blocks.
#define STRETCH 512

typedef struct {
  Span span;
  Divisor width;
  uint size, block;
  int type, has_gelu;
} Hadamard;

KERNEL(THREADS)
hadamard(global const void* input, global const void* gate, global const float* balance,
         global float* output, Hadamard p) {
  local float values[STRETCH];
  uint start = (p.span.first + get_group_id(0)) * STRETCH;
  uint count = start < p.size ? min(p.size - start, (uint)STRETCH) : 0;
  for (uint i = get_local_id(0); i < count; i += THREADS) {
    float x = load_float(input, start + i, p.type);
    if (p.has_gelu) x = short_gelu(x);
    if (gate) x *= load_float(gate, start + i, p.type);
    values[i] = x * balance[modulo(start + i, p.width)];
  }
  for (uint distance = 1; distance < p.block; distance *= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint pair = get_local_id(0); pair < count / 2; pair += THREADS) {
      uint i = 2 * pair - (pair & (distance - 1));
      float first = values[i], second = values[i + distance];
      values[i] = first + second;
      values[i + distance] = first - second;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint i = get_local_id(0); i < count; i += THREADS) output[start + i] = values[i];
}

KERNEL(THREADS)
quantize_rotated(global const float* input, global uchar* output, global float* scales,
                 global uint* failure, QuantizeRows p) {
  local long shares[THREADS];
  Member m = join(p.teams);
  uint start = m.row * m.length;
  float factor = 1.0f / find_row_scale(input + start, m, scales, failure, p.number, shares);
  EACH_OF_ROW(i, m) output[start + i] = round_into(input[start + i] * factor, 128, 0, 255);
}

typedef struct {
  Span span;
  Divisor depth, heads;
  uint turned;
  int type;
} Rotary;

KERNEL(THREADS)
rotary(global const void* input, global const float* angles, global void* output, Rotary p) {
  uint i = own_task(p.span), row = i;
  if (i >= p.span.end) return;
  uint d = split_off(&row, p.depth), head = split_off(&row, p.heads), middle = p.depth.value / 2;
  float x = load_float(input, i, p.type);
  if (head < p.turned) {
    global const float* angle = angles + row * p.depth.value + d;
    float other = load_float(input, d < middle ? i + middle : i - middle, p.type);
    x = canonical(d < middle ? x * angle[0] - other * angle[middle]
                             : x * *(angle - middle) + other * angle[0]);
  }
  if (p.type == FLOAT16) {
    store(output, i, INT16, pack_halves(x, 0));
  } else {
    store(output, i, FLOAT32, as_int(x));
  }
}

enum { POOL_FIRST, POOL_LAST, POOL_MAX, POOL_MEAN, POOL_ROOT_MEAN };

typedef struct {
  Span span;
  Divisor width;
  int pooling;
} PoolSequences;

KERNEL(THREADS)
pool_sequences(global const float* input, global const int* ends, global const int* skipped,
               global float* output, PoolSequences p) {
  uint i = own_task(p.span), sequence = i;
  if (i >= p.span.end) return;
  input += split_off(&sequence, p.width);
  uint first = (sequence ? ends[sequence - 1] : 0) + (skipped ? skipped[sequence] : 0);
  uint end = ends[sequence];
  if (p.pooling <= POOL_LAST) {
    output[i] = input[(p.pooling == POOL_FIRST ? first : end - 1) * p.width.value];
    return;
  }
  float best = -INFINITY, sum = 0, count = end - first;
#pragma unroll 16  // so that many loads are under way
  for (uint row = first; row < end; row++) {
    float x = input[row * p.width.value];
    best = x > best ? x : best;
    sum += x;
  }
  float divisor = p.pooling == POOL_MEAN ? count : sqrt(count);
  output[i] = p.pooling == POOL_MAX ? best : canonical(sum / divisor);
}
