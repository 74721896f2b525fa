// The steps of kernels/tensor_steps.py that work on the middle axis of [outer, length, inner].

// A task is four neighbours in a row.
typedef struct {
  Span span;
  Divisor quads, count;
  int type, inner, length, is_shared;
} Gather;

KERNEL(THREADS)
gather(global const void* table, global const int* indices, global void* output, Gather p) {
  uint row = own_task(p.span);
  if (row >= p.span.end) return;
  uint column = 4 * split_off(&row, p.quads), outer = row, middle = split_off(&outer, p.count);
  uint entry = outer * p.length + clamp(indices[p.is_shared ? middle : row], 0, p.length - 1);
  int4 values = load_up_to4(table, entry * p.inner + column, p.inner - column, p.type);
  store_up_to4(output, row * p.inner + column, p.inner - column, p.type, values);
}

typedef struct {
  Span span;
  Divisor inner, count;
  uint length, taps;
} Resample;

KERNEL(THREADS)
resample(global const float* input, global const int* taps, global const float* weights,
         global float* output, Resample p) {
  uint task = own_task(p.span), outer = task;
  if (task >= p.span.end) return;
  uint column = split_off(&outer, p.inner), first = split_off(&outer, p.count) * p.taps;
  float sum = 0;
  for (uint t = first; t < first + p.taps; t++) {
    sum = fma(input[(outer * p.length + taps[t]) * p.inner.value + column], weights[t], sum);
  }
  output[task] = canonical(sum);
}

// Of floats or integers, as bits.
INLINE int accumulated(int a, int b, int type, bool multiplies) {
  if (type != FLOAT32) return multiplies ? (uint)a * b : (uint)a + b;
  return as_int(canonical(multiplies ? as_float(a) * as_float(b) : as_float(a) + as_float(b)));
}

// A task is one line along the axis.
typedef struct {
  Span span;
  Divisor inner;
  uint length;
  int type;
} CumulativeSum;

KERNEL(THREADS)
cumulative_sum(global const int* restrict input, global int* restrict output, CumulativeSum p) {
  uint outer = own_task(p.span);
  if (outer >= p.span.end) return;
  uint at = split_off(&outer, p.inner);
  at += outer * p.length * p.inner.value;
  int sum = 0;
#pragma unroll 16  // so that many loads are under way
  for (uint i = 0; i < p.length; i++, at += p.inner.value) {
    output[at] = sum = accumulated(sum, input[at], p.type, false);
  }
}

// Each member of a team holds one of the contract's partial results.
#define PARTIAL_SUMS 32

enum { SUM, PRODUCT, LARGEST, LEAST, ARG_MAX, ARG_MIN };

typedef struct {
  Teams teams;
  Divisor inner;
  int type, reducer;
} ReduceAxis;

INLINE uint line_start(Member m, Divisor inner) {
  uint outer = m.row, column = split_off(&outer, inner);
  return outer * m.length * inner.value + column;
}

// A team has PARTIAL_SUMS members.
KERNEL(THREADS) accumulate(global const void* input, global int* output, ReduceAxis p) {
  local int shares[THREADS];
  Member m = join(p.teams);
  uint start = line_start(m, p.inner);
  bool multiplies = p.reducer == PRODUCT;
  int total = !multiplies ? 0 : p.type == FLOAT32 ? as_int(1.0f) : 1;
  EACH_OF_ROW(i, m) {
    total = accumulated(total, load(input, start + i * p.inner.value, p.type), p.type, multiplies);
  }
  local int* own = shares + get_local_id(0);
  *own = total;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (m.index || !m.length) return;
  for (int step = PARTIAL_SUMS / 2; step; step /= 2) {
    for (int i = 0; i < step; i++) own[i] = accumulated(own[i], own[i + step], p.type, multiplies);
  }
  output[m.row] = *own;
}

// A key is greatest for the wanted element. Its upper half orders values, and its lower, indices.
KERNEL(THREADS) extreme(global const void* input, global void* output, ReduceAxis p) {
  local long shares[THREADS];
  Member m = join(p.teams);
  uint start = line_start(m, p.inner);
  int flip = p.reducer == LEAST || p.reducer == ARG_MIN ? -1 : 0;
  long best = LONG_MIN;
  EACH_OF_ROW(i, m) {
    int x = load(input, start + i * p.inner.value, p.type), order = x ^ flip;
    if (p.type == FLOAT32) {
      order = isnan(as_float(x)) ? INT_MAX : flip_negatives(x == INT_MIN ? 0 : x) ^ flip;
    }
    best = max(best, upsample(order, ~i));
  }
  best = combine(best, true, m.team, shares);
  if (m.index || !m.length) return;
  int value = (int)(best >> 32) ^ flip;
  if (p.type == FLOAT32) value = as_int(canonical(as_float(flip_negatives(value))));
  if (p.reducer >= ARG_MAX) {
    store(output, m.row, INT32, ~(uint)best);
  } else {
    store(output, m.row, p.type, value);
  }
}
