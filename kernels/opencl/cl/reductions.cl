// Steps that combine many elements into one. All combining across work-items is in integers, so
// its order cannot matter.

INLINE long fold(local const long* values, int count, int stride, bool takes_max) {
  long result = values[0];
  for (int i = stride; i < count; i += stride) {
    result = takes_max ? max(result, values[i]) : result + values[i];
  }
  return result;
}

// Combines the values of each team of neighbouring work-items, and gives every member the result.
// The whole work-group must call it, and not under a condition, which PoCL can miscompile.
INLINE long combine(long value, bool takes_max, int team, local long* shares) {
  int member = get_local_id(0) & (team - 1), leaders = min(team, 16);
  local long* own = shares + get_local_id(0);
  *own = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (member < leaders) *own = fold(own, team, leaders, takes_max);
  barrier(CLK_LOCAL_MEM_FENCE);
  value = fold(own - member, leaders, 1, takes_max);
  barrier(CLK_LOCAL_MEM_FENCE);
  return value;
}

// A task is a row, which has a team of 2^team_bits work-items.
typedef struct {
  Span span;
  int length, team_bits;
} Teams;

typedef struct {
  uint row;
  int index, team;
  int length;  // 0 for spare teams, which keep to the barriers but touch nothing
} Member;

INLINE Member join(Teams teams) {
  uint row = teams.span.first + (uint)(get_global_id(0) >> teams.team_bits);
  int team = 1 << teams.team_bits;
  Member member = {row, get_local_id(0) & (team - 1), team,
                   row < teams.span.end ? teams.length : 0};
  return member;
}

#define EACH_OF_ROW(i, member) for (uint i = member.index; i < member.length; i += member.team)

typedef struct {
  Teams teams;
  Divisor inner;
  int type, multiplier, offset;
} Reduce;

KERNEL(THREADS) reduce(global const void* input, global int* output, Reduce p) {
  local long shares[THREADS];
  Member m = join(p.teams);
  uint outer = m.row, inner = split_off(&outer, p.inner);
  uint start = outer * m.length * p.inner.value + inner;
  uint sum = 0;
  EACH_OF_ROW(i, m) sum += load(input, start + i * p.inner.value, p.type == INT8 ? INT8 : UINT8);
  sum = (uint)combine(sum, false, m.team, shares);
  if (m.index == 0 && m.length) output[m.row] = sum * p.multiplier + p.offset;
}

typedef struct {
  Teams teams;
  uint number;
} QuantizeRows;

// Also stores the scale, and reports a row that has none. The whole work-group must call it.
INLINE float find_row_scale(global const float* row, Member m, global float* scales,
                            global uint* failure, uint number, local long* shares) {
  int largest = 0;  // as bits, which put NaN above infinity
  EACH_OF_ROW(i, m) largest = max(largest, as_int(row[i]) & INT_MAX);
  largest = (int)combine(largest, true, m.team, shares);
  float scale = as_float(largest) / 127.0f;
  if (scale < FLT_MIN) scale = 1.0f;
  if (m.index == 0 && m.length) {
    scales[m.row] = scale;
    if (largest >= as_int(INFINITY)) report(failure, number);
  }
  return scale;
}

KERNEL(THREADS)
quantize_rows(global const float* input, global char* output, global float* scales,
              global uint* failure, QuantizeRows p) {
  local long shares[THREADS];
  Member m = join(p.teams);
  uint start = m.row * m.length;
  float scale = find_row_scale(input + start, m, scales, failure, p.number, shares);
  EACH_OF_ROW(i, m) output[start + i] = round_into(input[start + i] / scale, 0, -127, 127);
}

// Between a float's bits and an int that sorts as the float does, either way.
INLINE int flip_negatives(int bits) { return bits < 0 ? bits ^ INT_MAX : bits; }

typedef struct {
  Teams teams;
  float unit;  // of the fixed-point sum
} Softmax;

KERNEL(THREADS) softmax(global const float* input, global float* output, Softmax p) {
  local long shares[THREADS];
  Member m = join(p.teams);
  uint start = m.row * m.length;
  int order = INT_MIN;
  EACH_OF_ROW(i, m) {
    float x = input[start + i];
    order = max(order, isnan(x) ? INT_MAX : flip_negatives(as_int(x)));
  }
  float largest = as_float(flip_negatives((int)combine(order, true, m.team, shares)));
  long total = 0;
  EACH_OF_ROW(i, m) total += (long)(exp_or_zero(input[start + i] - largest, -64.0f) * p.unit);
  float sum = convert_float_rte(combine(total, false, m.team, shares)) / p.unit;
  EACH_OF_ROW(i, m) {
    float share = exp_or_zero(input[start + i] - largest, -64.0f) / sum;
    output[start + i] = canonical(isfinite(largest) ? share : NAN);
  }
}

// One pass of a merge sort that keeps the best k of every run. A row is cut into spans, each of
// which has left a sorted run; at first each element is its own. A work-item counts the keys that
// beat its own in FAN_IN neighbouring runs, and that is its place in their merged run.
#define FAN_IN 16

typedef struct {
  Span span;
  int type;
  uint length, k;
  uint covered;       // how many elements of the row stand behind each run
  Divisor run, runs;  // the room that a run has; how many a row has
  uint merged_run, merged_runs;
} TopK;

// Keys are distinct, and larger for what comes first: the value's order, then the index inverted.
INLINE ulong key_at(global const void* input, global const ulong* keys, uint row, uint place,
                    TopK p) {
  if (keys) return keys[(ulong)row * p.runs.value * p.run.value + place];
  int order = load(input, row * p.length + place, p.type);
  if (p.type == FLOAT32) {
    int magnitude = order & INT_MAX;
    order = magnitude > as_int(INFINITY) ? INT_MIN : order < 0 ? -magnitude : magnitude;
  }
  return upsample((uint)order ^ 0x80000000u, ~place);
}

INLINE uint run_length(uint run, TopK p) { return min(p.run.value, p.length - run * p.covered); }

KERNEL(THREADS)
top_k(global const void* input, global const ulong* keys, global ulong* merged, global void* output,
      global int* indices, TopK p) {
  uint row = own_task(p.span);
  if (row >= p.span.end) return;
  uint rank = split_off(&row, p.run), own = split_off(&row, p.runs);
  if (rank >= run_length(own, p)) return;
  ulong key = key_at(input, keys, row, own * p.run.value + rank, p);
  uint first = own / FAN_IN * FAN_IN, end = min(first + FAN_IN, p.runs.value);
  for (uint run = first; run < end && rank < p.k; run++) {
    uint low = 0, high = run == own ? 0 : run_length(run, p);
    while (low < high) {
      uint middle = (low + high) / 2;
      bool beats = key_at(input, keys, row, run * p.run.value + middle, p) > key;
      low = beats ? middle + 1 : low;
      high = beats ? high : middle;
    }
    rank += low;
  }
  if (rank >= p.k) return;
  if (merged) {
    merged[((ulong)row * p.merged_runs + own / FAN_IN) * p.merged_run + rank] = key;
  } else {
    uint index = ~(uint)key;
    indices[row * p.k + rank] = index;
    store(output, row * p.k + rank, p.type, load(input, row * p.length + index, p.type));
  }
}

// A work-item makes 4 channels of one pixel. Without factors it takes the maximum.
typedef struct {
  Span span;
  int type, channels;
  Divisor quads, plane;  // in a pixel; pixels in an image of the output
  Window window;
  int input_zero_point, output_zero_point, low, high;
} Pool;

#define TAPS_AT_ONCE (IS_GPU ? 9 : 1)

INLINE Pool with_type(Pool p, int type) {
  p.type = type;
  return p;
}

INLINE int4 pool_tap(int4 so_far, int4 x, bool averages, Pool p) {
  if (p.type != FLOAT32) return averages ? so_far + (x - p.input_zero_point) : max(so_far, x);
  if (averages) return as_int4(as_float4(so_far) + as_float4(x));
  return select(so_far, x, as_float4(x) > as_float4(so_far));
}

// Padding is read from a harmless place and then dropped, so that no load waits for a branch.
INLINE int4 scan_window(global const void* input, Corner corner, int channel, bool averages,
                        bool is_vector, Pool p) {
  int4 result = averages ? 0 : p.type == FLOAT32 ? as_int(-INFINITY) : p.low;
  int taps = p.window.size_y * p.window.size_x, y = 0, x = 0;
  for (int tap = 0; tap < taps; tap += TAPS_AT_ONCE) {
    int4 values[TAPS_AT_ONCE];
    bool counts[TAPS_AT_ONCE];
    UNROLL for (int i = 0; i < TAPS_AT_ONCE; i++) {
      uint dy = y * p.window.dilation_y, dx = x * p.window.dilation_x;
      counts[i] = (tap + i < taps) & is_inside(corner, dy, dx, p.window);
      uint at = (counts[i] ? corner.pixel + dy * p.window.width + dx : 0) * p.channels + channel;
      values[i] = is_vector ? load4(input, at, p.type)
                            : load_up_to4(input, at, p.channels - channel, p.type);
      if (++x == p.window.size_x) x = 0, y++;
    }
    UNROLL for (int i = 0; i < TAPS_AT_ONCE; i++) {
      if (counts[i]) result = pool_tap(result, values[i], averages, p);
    }
  }
  return result;
}

KERNEL(THREADS)
pool(global const void* input, global const float* factors, global void* output, Pool p) {
  uint pixel = own_task(p.span);
  if (pixel >= p.span.end) return;
  int channel = 4 * split_off(&pixel, p.quads), count = p.channels - channel;
  Corner corner = corner_of(pixel, p.window);
  // The types of quantized models each get a copy in which the compiler knows them.
  bool is_quick = IS_GPU && p.channels % 4 == 0;
  int4 result;
  if (is_quick && p.type == UINT8) {
    result = scan_window(input, corner, channel, factors != 0, true, with_type(p, UINT8));
  } else if (is_quick && p.type == INT8) {
    result = scan_window(input, corner, channel, factors != 0, true, with_type(p, INT8));
  } else {
    result = scan_window(input, corner, channel, factors != 0, false, p);
  }
  if (factors) {
    float factor = factors[modulo(pixel, p.plane)];
    UNROLL for (int c = 0; c < 4; c++) {
      int mean = p.type == FLOAT32
                     ? as_int(canonical(as_float(result.x) * factor))
                     : round_into((float)result.x * factor, p.output_zero_point, p.low, p.high);
      result = (int4)(result.yzw, mean);
    }
  }
  store_up_to4(output, pixel * p.channels + channel, count, p.type, result);
}
