// Convolution in which each output channel reads one input channel. A work-item makes 4 channels
// of 4 pixels. The weights are [taps][output channels], and keep their type.

typedef struct {
  Span span;
  int pixels, channels;  // of the output
  Divisor blocks_across, multiplier;
  Window window;
  int input_channels, input_type, weight_type, input_zero_point;
  Stage stage;
} Depthwise;

INLINE int4 read_channels(global const void* input, uint pixel, int channel, int type,
                          Depthwise p) {
  uint start = pixel * p.input_channels;
  if (p.multiplier.value == 1) {
    return load_up_to4(input, start + channel, p.channels - channel, type);
  }
  int4 values = 0;
#pragma nounroll
  for (int c = 0; c < 4; c++) {
    uint source = quotient(min(channel + c, p.channels - 1), p.multiplier);
    values = (int4)(values.yzw, load(input, start + source, type));
  }
  return values;
}

// Tells the compiler which types cannot occur.
INLINE int operand_type(int type) { return FLOAT_SUMS ? FLOAT32 : type == INT8 ? INT8 : UINT8; }

KERNEL(THREADS)
depthwise(global const void* input, global const void* weights, STAGE_ARGUMENTS, Depthwise p) {
  uint index = own_task(p.span);
  if (index >= p.span.end) return;
  int channel = 4 * split_off(&index, p.blocks_across), count = p.channels - channel;
  Rows rows = {4 * index, 0, p.pixels - 4 * index};
  Corner corners[4];
  UNROLL for (int r = 0; r < 4; r++) {
    corners[r] = corner_of(rows.index + min(r, rows.count - 1), p.window);
  }
  int4 weight_zero_point = 0;
  if (weight_zero_points)
    weight_zero_point = load_up_to4(weight_zero_points, channel, count, INT32);

  Block block = {{{0}}};
  for (int y = 0; y < p.window.size_y; y++) {
    for (int x = 0; x < p.window.size_x; x++) {
      uint dy = y * p.window.dilation_y, dx = x * p.window.dilation_x;
      uint tap = (y * p.window.size_x + x) * p.channels + channel;
      int4 b = load_up_to4(weights, tap, count, operand_type(p.weight_type));
      UNROLL for (int r = 0; r < 4; r++) {
        int4 a = p.input_zero_point;
        if (is_inside(corners[r], dy, dx, p.window)) {
          uint pixel = corners[r].pixel + dy * p.window.width + dx;
          a = read_channels(input, pixel, channel, operand_type(p.input_type), p);
        }
        int4 sum = row_of(&block, r);
#if FLOAT_SUMS
        set_row(&block, r, as_int4(fma(as_float4(a), as_float4(b), as_float4(sum))));
#else
        set_row(&block, r, mad24(a - p.input_zero_point, b - weight_zero_point, sum));
#endif
      }
    }
  }
  StageBuffers buffers = STAGE_BUFFERS;
  Columns columns = {channel, 0, count};
  emit_alone(block, buffers, p.stage, rows, columns);
}
