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

// What the stage needs of a column, for any number of rows.
typedef struct {
  uint offset;          // all that may be added to its sums with wrapping
  int saturating_bias;  // and what may not, which is nearly always 0
  int multiplier;       // or the bits of a float stage's scale
  int exponent;         // or the bits of a float stage's bias
} __attribute__((aligned(16))) Column;

// Four neighbouring columns.
typedef struct {
  uint channel;     // the first one's place in a row of the output
  uint weight_row;  // and among the packed weights
  int count;        // how many exist, from 1 up
  bool is_vector;   // in every row they are one aligned access
  bool saturates;
  Column at[4];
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

INLINE Column load_column(StageBuffers b, Stage s, uint channel, uint weight_row) {
  Column column = {0, 0, as_int(1.0f), 0};
  if (b.multipliers) column.multiplier = b.multipliers[channel];
  global const int* exponents = b.bias ? (global const int*)b.bias : b.exponents;
  if (exponents) column.exponent = exponents[channel];
#if !FLOAT_SUMS
  int bias = b.sum_bias ? b.sum_bias[channel] : 0;
  uint sum = b.column_sums ? b.column_sums[weight_row] : 0;
  column.saturating_bias = abs(bias) > (uint)s.headroom ? bias : 0;
  column.offset = (bias - column.saturating_bias) - s.zero_point_in * sum;
#endif
  return column;
}

// The flags of columns whose other fields are set.
INLINE void classify(Columns* columns, Stage s) {
  columns->is_vector = columns->count >= 4 && (s.pitch | columns->channel) % 4 == 0;
  columns->saturates = false;
  UNROLL for (int c = 0; c < 4; c++) columns->saturates |= columns->at[c].saturating_bias != 0;
}

// Completes columns whose places are set.
INLINE Columns load_columns(StageBuffers b, Stage s, Columns columns) {
  UNROLL for (int c = 0; c < 4; c++) {
    int i = min(c, columns.count - 1);
    columns.at[c] = load_column(b, s, columns.channel + i, columns.weight_row + i);
  }
  classify(&columns, s);
  return columns;
}

INLINE bool is_whole(Rows rows, Columns columns) { return rows.count >= 4 && columns.is_vector; }

// Moves every row up by one, so that a loop can visit them without a variable index.
INLINE void shift_rows(Block* x, int4 last) {
  UNROLL for (int r = 0; r < 3; r++) set_row(x, r, row_of(x, r + 1));
  set_row(x, 3, last);
}

INLINE Block load_block(global const void* data, int type, Stage s, Rows rows, Columns columns) {
  uint index = rows.index * s.pitch + columns.channel;
  Block x = {{{0}}};
  if (is_whole(rows, columns)) {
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
  if (is_whole(rows, columns)) {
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
  EACH_OF_BLOCK(r, c) x->at[r][c] += columns.at[c].offset;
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
    EACH_OF_BLOCK(r, c) x->at[r][c] = add_sat(x->at[r][c], columns.at[c].saturating_bias);
  }
}

// Both fixed-point rules as one multiply-add and one shift. DOUBLE's two roundings are two
// constants added beforehand, less 2^31 where its ties go down. The left shift has been done.
INLINE int scale_fixed_point(int x, int rule, Column column) {
  int bits = max(-column.exponent, 0);
  bool twice = rule == RULE_DOUBLE && bits > 0;
  long rounding = (1L << (30 + bits)) + (twice ? 1L << 30 : 0);
  rounding = multiply_add_wide(x & INT_MIN, twice, rounding);
  return (int)(multiply_add_wide(x, column.multiplier, rounding) >> (31 + bits));
}

// clamp(x + zero_point, low, high), without overflow.
INLINE int to_level(int x, Stage s) {
  return min(max(x, sub_sat(s.low, s.zero_point)), sub_sat(s.high, s.zero_point)) + s.zero_point;
}

INLINE void requantize(Block* x, Stage s, Columns columns) {
  if (s.rule == RULE_FLOAT) {
    EACH_OF_BLOCK(r, c) {
      float scaled = (float)x->at[r][c] * as_float(columns.at[c].multiplier);
      x->at[r][c] = round_into(scaled, s.zero_point, s.low, s.high);
    }
    return;
  }
  // SINGLE shifts too: whatever saturates here is far outside an int16 either way.
  if (s.shifts_left) {
    EACH_OF_BLOCK(r, c) x->at[r][c] = sat32(x->at[r][c] * (1L << max(columns.at[c].exponent, 0)));
  }
  EACH_OF_BLOCK(r, c)
  x->at[r][c] = to_level(scale_fixed_point(x->at[r][c], s.rule, columns.at[c]), s);
}

// A block of bytes as one word a row. Nothing waits for a whole block until it is unpacked.
INLINE int4 load_words(global const void* data, Stage s, Rows rows, Columns columns) {
  if (is_whole(rows, columns)) {
    global const int* first =
        (global const int*)data + (rows.index * s.pitch + columns.channel) / 4;
    uint pitch = (uint)s.pitch / 4;
    return (int4)(first[0], first[pitch], first[2 * pitch], first[3 * pitch]);
  }
  Block x = load_block(data, UINT8, s, rows, columns);
  int4 words = 0;
  UNROLL for (int r = 0; r < 4; r++) words =
      (int4)(words.yzw, as_int(convert_uchar4(row_of(&x, r))));
  return words;
}

INLINE void add_residual(Block* x, int4 words, Stage s) {
  int sign = s.addend_type == INT8 ? 128 : 0;
  words ^= (int)(sign * 0x01010101u);
  Block other;
  UNROLL for (int r = 0; r < 4; r++)
      set_row(&other, r, convert_int4(as_uchar4(element(words, r))) - sign);
  if (s.addend_is_a) {
    EACH_OF_BLOCK(r, c) x->at[r][c] = quantized_sum(other.at[r][c], x->at[r][c], s.sum);
  } else {
    EACH_OF_BLOCK(r, c) x->at[r][c] = quantized_sum(x->at[r][c], other.at[r][c], s.sum);
  }
}

INLINE void emit_requantized(Block x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  int4 residual = b.addend ? load_words(b.addend, s, rows, columns) : (int4)0;
  requantize(&x, s, columns);
  if (b.addend) add_residual(&x, residual, s);
  if (b.table) EACH_OF_BLOCK(r, c) x.at[r][c] = b.table[x.at[r][c] & 255];
  store_block(x, b.output, s.type == INT16 ? INT16 : UINT8, s, rows, columns);
}

INLINE void finish_floats(Block* x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  float y[4][4];
  int4 row_scale = as_int(1.0f);
  if (b.row_scales) row_scale = load_up_to4(b.row_scales, rows.index, rows.count, FLOAT32);
  EACH_OF_BLOCK(r, c) {
    float sum = FLOAT_SUMS ? as_float(x->at[r][c]) : (float)x->at[r][c];
    y[r][c] = sum * (as_float(element(row_scale, r)) * as_float(columns.at[c].multiplier));
  }
  if (b.addend) {
    Block other = load_block(b.addend, FLOAT32, s, rows, columns);
    EACH_OF_BLOCK(r, c) y[r][c] += s.beta * as_float(other.at[r][c]);
  }
  if (b.bias) EACH_OF_BLOCK(r, c) y[r][c] += as_float(columns.at[c].exponent);
  EACH_OF_BLOCK(r, c) x->at[r][c] = as_int(bound(y[r][c], s.float_low, s.float_high));
}

// Takes a block of sums through the stage and into the output.
INLINE_ON_GPU void emit(Block x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (!FLOAT_SUMS) centre(&x, b, rows, columns);
  if (FLOAT_SUMS || s.type == FLOAT32) {
    finish_floats(&x, b, s, rows, columns);
  } else if (s.type == INT32) {
    EACH_OF_BLOCK(r, c) x.at[r][c] = to_level(x.at[r][c], s);
  } else {
    emit_requantized(x, b, s, rows, columns);
    return;
  }
  store_block(x, b.output, INT32, s, rows, columns);
}
