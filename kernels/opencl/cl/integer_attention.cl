// IntegerAttention on any device.

// A task is one column of the input in one sequence.
typedef struct {
  Span span;
  Divisor pitch;
  uint number;
} QuantizeChannels;

// `ranges` gets each one's lowest value and step. Those of queries are not used.
KERNEL(THREADS)
quantize_channels(global const half* input, global const int* ends, global uchar* levels,
                  global float2* ranges, global uint* failure, QuantizeChannels p) {
  uint task = own_task(p.span), sequence = task, pitch = p.pitch.value;
  if (task >= p.span.end) return;
  uint column = split_off(&sequence, p.pitch);
  uint first = (sequence ? ends[sequence - 1] : 0) * pitch + column, end = ends[sequence] * pitch;
  float lowest = INFINITY, highest = -INFINITY;
  for (uint i = first; i < end; i += pitch) {
    float x = vload_half(i, input);
    if (!isfinite(x)) report(failure, p.number);
    lowest = fmin(lowest, x), highest = fmax(highest, x);
  }
  ranges[task] = (float2)(lowest, (highest - lowest) * (1.0f / 255));
  float ratio = ratio_to(255, highest - lowest);
  for (uint i = first; i < end; i += pitch) {
    levels[i] = as_uint((vload_half(i, input) - lowest) * ratio + ROUNDER);
  }
}

INLINE float integer_score(const char* query, float scale, global const uchar* key,
                           global const float* bias, int distance, Attention p) {
  int sum = 0;
  for (int d = 0; d < p.depth; d++) sum += query[d] * key[d];
  return fma((float)sum, scale, bias_at(bias, distance, p));
}

KERNEL(THREADS)
integer_attention(global const half* input, global const int* ends, global const float* bias,
                  global half* output, global const uchar* levels, global const float2* ranges,
                  Attention p) {
  Query q;
  if (!find_query(&q, ends, p)) return;
  int width = p.heads.value * p.depth, start = q.head * p.depth;
  uint own = q.row * 3 * width + start;
  levels += width + start, ranges += (q.sequence * 3 + 1) * width + start;
  if (bias) bias += q.head * (2 * p.bias_middle + 1);

  char query[LARGEST_HEAD];
  ulong sums[LARGEST_HEAD];
  float size = 0;
  for (int d = 0; d < p.depth; d++)
    size = fmax(size, fabs(vload_half(own + d, input) * ranges[d].y));
  float ratio = ratio_to(127, size), scale = size * (1.0f / 127) * p.scale;
  for (int d = 0; d < p.depth; d++) {
    query[d] = as_uint(vload_half(own + d, input) * ranges[d].y * ratio + ROUNDER), sums[d] = 0;
  }

  float largest = -INFINITY;
  for (int key = q.first; key < q.end; key++) {
    global const uchar* k = levels + key * 3 * width;
    largest = fmax(largest, integer_score(query, scale, k, bias, key - q.row, p));
  }
  uint total = 0;
  for (int key = q.first; key < q.end; key++) {
    global const uchar* k = levels + key * 3 * width;
    float exponent = integer_score(query, scale, k, bias, key - q.row, p) - largest;
    uint weight = weight_of(exponent) & 0xffff;
    total += weight;
    for (int d = 0; d < p.depth; d++) sums[d] += weight * k[width + d];
  }

  float factor = 1.0f / convert_float_rte(total);
  for (int d = 0; d < p.depth; d++) {
    float2 range = ranges[width + d];
    float average = fma(convert_float_rte(sums[d]) * factor, range.y, range.x);
    vstore_half_rte(average, q.row * width + start + d, output);
  }
}
