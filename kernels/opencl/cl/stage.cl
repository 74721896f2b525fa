// The output stage of kernels/stage.py, shared by every product kernel.
//
// It takes sums in blocks of 4 rows by 4 columns. Its options are arguments, not build options;
// each is tested once a block, which keeps the tests cheap beside the arithmetic.

typedef struct {
  int type, pitch;    // of the output
  int zero_point_in;  // the input's, which multiplies the column sums
  int headroom;       // a bias of at most this magnitude cannot saturate
  int rule, shifts_left, zero_point, low, high;
  int addend_type, addend_is_a;
  QuantizedSum sum;
  float beta, float_low, float_high;
} Stage;

#define STAGE_ARGUMENTS                                                                          \
  global void *output, global const int *multipliers, global const int *exponents,               \
      global const int *weight_zero_points, global const int *column_sums,                       \
      global const int *row_sums, global const int *row_zero_points, global const int *sum_bias, \
      global const void *addend, global const uchar *table, global const float *row_scales,      \
      global const float *bias

#define STAGE_BUFFERS                                                                            \
  {output,   multipliers, exponents, weight_zero_points, column_sums, row_sums, row_zero_points, \
   sum_bias, addend,      table,     row_scales,         bias}

typedef struct {
  global void* output;
  global const int* multipliers;  // or the bits of a float stage's scales
  global const int* exponents;
  global const int* weight_zero_points;
  global const int* column_sums;  // of the packed weights
  global const int* row_sums;     // of the input less its zero point
  global const int* row_zero_points;
  global const int* sum_bias;
  global const void* addend;
  global const uchar* table;
  global const float* row_scales;
  global const float* bias;
} StageBuffers;

// Four neighbouring columns, and what the stage needs of them for any number of rows.
typedef struct {
  uint channel;     // the first one's place in a row of the output
  uint weight_row;  // and among the packed weights
  int count;        // how many exist, from 1 up
  uint4 offset;     // all that may be added to the sums with wrapping
  bool saturates;   // the bias is not part of that
  int4 multiplier, exponent;
  float4 bias;
} Columns;

// Four neighbouring rows.
typedef struct {
  uint index;      // the first one's place in the output
  uint sum_index;  // and among the row sums, where each group of a convolution has its own
  int count;
} Rows;

typedef struct {
  int at[4][4];
} Block;

#define EACH_OF_BLOCK(r, c) UNROLL for (int r = 0; r < 4; r++) UNROLL for (int c = 0; c < 4; c++)

INLINE int element(int4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

INLINE int4 row_of(const Block* x, int r) {
  return (int4)(x->at[r][0], x->at[r][1], x->at[r][2], x->at[r][3]);
}

INLINE void set_row(Block* x, int r, int4 values) {
  UNROLL for (int c = 0; c < 4; c++) x->at[r][c] = element(values, c);
}

INLINE int4 load_or_zeros(global const void* data, uint index, int count) {
  return data ? load_up_to4(data, index, count, INT32) : (int4)0;
}

INLINE Columns load_columns(StageBuffers b, Stage s, uint channel, uint weight_row, int count) {
  Columns columns = {channel, weight_row, count};
  columns.multiplier = load_or_zeros(b.multipliers, channel, count);
  columns.bias = as_float4(load_or_zeros(b.bias, channel, count));
#if !FLOAT_SUMS
  columns.exponent = load_or_zeros(b.exponents, channel, count);
  int4 bias = load_or_zeros(b.sum_bias, channel, count);
  uint4 sums = as_uint4(load_or_zeros(b.column_sums, weight_row, count));
  columns.saturates = any(abs(bias) > (uint)s.headroom);
  columns.offset = as_uint4(columns.saturates ? (int4)0 : bias) - (uint)s.zero_point_in * sums;
#endif
  return columns;
}

// Whether each row of a block is one aligned access.
INLINE bool is_whole(Stage s, Rows rows, Columns columns) {
  return rows.count >= 4 && columns.count >= 4 && (s.pitch | columns.channel) % 4 == 0;
}

// Moves every row up by one, so that a loop can visit them without a variable index.
INLINE void shift_rows(Block* x, int4 last) {
  UNROLL for (int r = 0; r < 3; r++) set_row(x, r, row_of(x, r + 1));
  set_row(x, 3, last);
}

INLINE Block load_block(global const void* data, int type, Stage s, Rows rows, Columns columns) {
  uint index = rows.index * s.pitch + columns.channel;
  Block x = {{{0}}};
  if (is_whole(s, rows, columns)) {
    UNROLL for (int r = 0; r < 4; r++) set_row(&x, r, load4(data, index + r * s.pitch, type));
    return x;
  }
#pragma nounroll
  for (int r = 0; r < 4; r++) {
    uint at = index + min(r, rows.count - 1) * s.pitch;
    shift_rows(&x, load_up_to4(data, at, columns.count, type));
  }
  return x;
}

INLINE void store_block(Block x, global void* data, int type, Stage s, Rows rows, Columns columns) {
  uint index = rows.index * s.pitch + columns.channel;
  if (is_whole(s, rows, columns)) {
    UNROLL for (int r = 0; r < 4; r++) store4(data, index + r * s.pitch, type, row_of(&x, r));
    return;
  }
#pragma nounroll
  for (int r = 0; r < min(rows.count, 4); r++) {
    store_up_to4(data, index + r * s.pitch, columns.count, type, row_of(&x, 0));
    shift_rows(&x, 0);
  }
}

INLINE void subtract_outer_product(Block* x, int4 by_row, int4 by_column) {
  EACH_OF_BLOCK(r, c) x->at[r][c] -= (uint)element(by_row, r) * element(by_column, c);
}

// From sums of raw values to sums of values less their zero points, plus the bias.
INLINE void centre(Block* x, StageBuffers b, Rows rows, Columns columns) {
  EACH_OF_BLOCK(r, c) x->at[r][c] += (uint)element(as_int4(columns.offset), c);
  if (b.row_zero_points) {
    subtract_outer_product(x, load_up_to4(b.row_zero_points, rows.index, rows.count, INT32),
                           load_up_to4(b.column_sums, columns.weight_row, columns.count, INT32));
  }
  if (b.row_sums) {
    int4 zero_points = load_up_to4(b.weight_zero_points, columns.channel, columns.count, INT32);
    int4 sums = load_up_to4(b.row_sums, rows.sum_index, rows.count, INT32);
    subtract_outer_product(x, sums, zero_points);
  }
  if (columns.saturates) {
    int4 bias = load_up_to4(b.sum_bias, columns.channel, columns.count, INT32);
    EACH_OF_BLOCK(r, c) x->at[r][c] = add_sat(x->at[r][c], element(bias, c));
  }
}

// Both fixed-point rules as one multiply-add and one shift: DOUBLE's two roundings are two
// constants added beforehand. The left shift has been done.
INLINE int scale_fixed_point(int x, int rule, int multiplier, int exponent) {
  int bits = max(-exponent, 0);
  bool twice = rule == RULE_DOUBLE && bits > 0;
  long positive = (1L << (30 + bits)) + (twice ? 1L << 30 : 0);
  long negative = positive - (twice ? 1L << 31 : 0);
  return (int)(((long)x * multiplier + (x < 0 ? negative : positive)) >> (31 + bits));
}

INLINE void requantize(Block* x, Stage s, Columns columns) {
  if (s.rule == RULE_FLOAT) {
    EACH_OF_BLOCK(r, c) {
      float scaled = (float)x->at[r][c] * as_float(element(columns.multiplier, c));
      x->at[r][c] = round_into(scaled, s.zero_point, s.low, s.high);
    }
    return;
  }
  // SINGLE shifts too: whatever saturates here is far outside an int16 either way.
  if (s.shifts_left) {
    EACH_OF_BLOCK(r, c) {
      x->at[r][c] = sat32(x->at[r][c] * (1L << max(element(columns.exponent, c), 0)));
    }
  }
  EACH_OF_BLOCK(r, c) {
    int scaled = scale_fixed_point(x->at[r][c], s.rule, element(columns.multiplier, c),
                                   element(columns.exponent, c));
    x->at[r][c] = clamp(scaled, s.low - s.zero_point, s.high - s.zero_point) + s.zero_point;
  }
}

INLINE void emit_bytes(Block x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (b.addend) {
    Block other = load_block(b.addend, s.addend_type == INT8 ? INT8 : UINT8, s, rows, columns);
    if (s.addend_is_a) {
      EACH_OF_BLOCK(r, c) x.at[r][c] = quantized_sum(other.at[r][c], x.at[r][c], s.sum);
    } else {
      EACH_OF_BLOCK(r, c) x.at[r][c] = quantized_sum(x.at[r][c], other.at[r][c], s.sum);
    }
  }
  if (b.table) EACH_OF_BLOCK(r, c) x.at[r][c] = b.table[x.at[r][c] & 255];
  store_block(x, b.output, UINT8, s, rows, columns);
}

INLINE void finish_floats(Block* x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  float y[4][4];
  int4 row_scale = as_int(1.0f);
  if (b.row_scales) row_scale = load_up_to4(b.row_scales, rows.index, rows.count, FLOAT32);
  int4 scale = b.multipliers ? columns.multiplier : (int4)as_int(1.0f);
  EACH_OF_BLOCK(r, c) {
    float sum = FLOAT_SUMS ? as_float(x->at[r][c]) : (float)x->at[r][c];
    y[r][c] = sum * (as_float(element(row_scale, r)) * as_float(element(scale, c)));
  }
  if (b.addend) {
    Block other = load_block(b.addend, FLOAT32, s, rows, columns);
    EACH_OF_BLOCK(r, c) y[r][c] += s.beta * as_float(other.at[r][c]);
  }
  if (b.bias) EACH_OF_BLOCK(r, c) y[r][c] += as_float(element(as_int4(columns.bias), c));
  EACH_OF_BLOCK(r, c) x->at[r][c] = as_int(bound(y[r][c], s.float_low, s.float_high));
}

// Takes a block of sums through the stage and into the output.
INLINE void emit(Block x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (!FLOAT_SUMS) centre(&x, b, rows, columns);
  if (FLOAT_SUMS || s.type == FLOAT32) {
    finish_floats(&x, b, s, rows, columns);
  } else if (s.type == INT32) {
    EACH_OF_BLOCK(r, c) { x.at[r][c] = clamp(add_sat(x.at[r][c], s.zero_point), s.low, s.high); }
  } else {
    requantize(&x, s, columns);
    if (s.type == INT16) {
      store_block(x, b.output, INT16, s, rows, columns);
    } else {
      emit_bytes(x, b, s, rows, columns);
    }
    return;
  }
  store_block(x, b.output, INT32, s, rows, columns);
}
