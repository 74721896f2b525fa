// Steps in which a work-item makes one element: movement, conversion and pointwise arithmetic.

typedef struct {
  Span span;
  uint start;
  int type, rank;
  Divisor lengths[8];  // the innermost axis first
  uint strides[8];
} Copy;

KERNEL(THREADS) copy(global const void* input, global void* output, Copy p) {
  uint rest = own_task(p.span), from = p.start;
  if (rest >= p.span.end) return;
  UNROLL for (int axis = 0; axis < 8; axis++) {
    if (axis < p.rank) from += split_off(&rest, p.lengths[axis]) * p.strides[axis];
  }
  store(output, own_task(p.span), p.type, load(input, from, p.type));
}

// Puts the rows of the input into wider rows of the output, through a table if there is one.
typedef struct {
  Span span;
  int type;
  Divisor width;
  uint start, pitch;
} Place;

KERNEL(THREADS)
place(global const void* input, global const void* table, global void* output, Place p) {
  uint row = own_task(p.span);
  if (row >= p.span.end) return;
  int value = load(input, row, p.type);
  if (table) value = load(table, value & (p.type == INT16 ? 65535 : 255), p.type);
  uint column = split_off(&row, p.width);
  store(output, row * p.pitch + p.start + column, p.type, value);
}

typedef struct {
  Span span;
  int input_type, output_type, rule, ties_away;
  Divisor inner, channels, bias_length;
  uint number;
} Convert;

typedef struct {
  int input_zero_point, multiplier, exponent, zero_point, low, high;
} Channel;

// Quantize, Dequantize and Requantize. A float scale travels as the multiplier's bits.
KERNEL(THREADS)
convert(global const void* input, global const Channel* channels, global const int* bias,
        global void* output, global uint* failure, Convert p) {
  uint i = own_task(p.span);
  if (i >= p.span.end) return;
  Channel channel = channels[modulo(quotient(i, p.inner), p.channels)];
  int raw = load(input, i, p.input_type);
  long level;
  if (p.input_type == FLOAT32) {
    float x = as_float(raw) / as_float(channel.multiplier);
    if (isnan(x) && failure) report(failure, p.number);
    x = fmax(x, -INFINITY);
    level = rounded_to_long(p.ties_away ? round(x) : rint(x));
  } else {
    int addend = bias ? bias[modulo(i, p.bias_length)] : 0;
    int x = sat32((long)raw - channel.input_zero_point + addend);
    if (p.output_type == FLOAT32) {
      ((global float*)output)[i] = canonical((float)x * as_float(channel.multiplier));
      return;
    }
    level = rescale(x, p.rule, channel.multiplier, channel.exponent);
  }
  level = clamp(level + channel.zero_point, (long)channel.low, (long)channel.high);
  store(output, i, p.output_type, (int)level);
}

typedef struct {
  Span span;
  Divisor channels;
  float low, high;
  int curve;
  float slope;
} Pointwise;

KERNEL(THREADS)
pointwise(global const float* input, global const float* scale, global const float* addend,
          global const float* bias, global const float* gate, global float* output, Pointwise p) {
  uint i = own_task(p.span);
  if (i >= p.span.end) return;
  uint channel = modulo(i, p.channels);
  float x = input[i];
  if (scale) x *= scale[channel];
  if (addend) x += addend[i];
  if (bias) x += bias[channel];
  x = apply_curve(bound(x, p.low, p.high), p.curve, p.slope);
  output[i] = canonical(gate ? x * gate[i] : x);
}

typedef struct {
  Span span;
  int a_type, b_type;
  QuantizedSum sum;
} Add;

KERNEL(THREADS) add(global const void* a, global const void* b, global uchar* output, Add p) {
  uint i = own_task(p.span);
  if (i < p.span.end) output[i] = quantized_sum(load(a, i, p.a_type), load(b, i, p.b_type), p.sum);
}
