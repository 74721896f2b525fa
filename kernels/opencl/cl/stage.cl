// The output stage of kernels/stage.py, shared by every product kernel.
//
// It takes sums in blocks of 4 rows by 4 columns. Its options are arguments, not build options.
// Most products use one of a few forms of it, of which tiled kernels hold short copies.

enum { FORM_ANY, FORM_INT32, FORM_FIXED, FORM_FLOAT, FORM_RESIDUAL, FORM_FLOAT16, FORM_FLOAT32 };

// The zero point and the clamp of whole numbers. Those of an int32 output are clamped first.
typedef struct {
  int zero_point, low, high;
  int caps;  // `high` is needed: it is not left to the packing of bytes
} Levels;

typedef struct {
  int form;
  int type, pitch;    // of the output
  int zero_point_in;  // the input's, which multiplies the column sums
  int headroom;       // a bias of at most this magnitude cannot saturate
  int rule;
  int is_coarse;  // a fixed-point multiplier is a quarter or more
  Levels levels;
  int flip;  // XORed into four bytes of output, to make int8 of uint8
  int has_residual;
  int residual_flip;      // the reverse
  float residual_origin;  // what `byte_as_float` makes of a 0
  // The residual sum takes the requantized value first or last. The other ratio is 0.
  float first_ratio, residual_ratio, last_ratio, sum_offset;
  Levels sum_levels;
  float beta, floor, ceiling;  // of a float output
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

// Tells the compiler what a form implies. planning/stage.py picks only forms that hold.
INLINE void assume_form(int form, StageBuffers* b, Stage* s) {
  s->form = form;
  if (form == FORM_ANY) return;
  b->row_zero_points = b->row_sums = 0, b->table = 0;
  if (form >= FORM_FLOAT16) {  // a transformer's, of which the second has an addend
    b->sum_bias = 0;
    if (form == FORM_FLOAT16) b->addend = 0;
    s->type = form == FORM_FLOAT16 ? FLOAT16 : FLOAT32;
    s->has_residual = false, s->beta = 1, s->floor = -INFINITY, s->ceiling = INFINITY;
    return;
  }
  s->is_coarse = s->sum_levels.caps = false;
  s->type = form == FORM_INT32 ? INT32 : UINT8;
  s->rule = form != FORM_FIXED ? RULE_FLOAT : s->rule == RULE_DOUBLE ? RULE_DOUBLE : RULE_SINGLE;
  s->has_residual = s->levels.caps = form == FORM_RESIDUAL;
}

// What the stage needs of a column, for any number of rows.
typedef struct {
  uint offset;          // all that may be added to its sums with wrapping
  int multiplier;       // or the bits of a float stage's scale
  int exponent;         // or the bits of a float stage's bias
  int saturating_bias;  // what may not be added with wrapping, which is nearly always 0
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

#define EACH_ROW(r, rows) UNROLL for (int r = 0; r < 4; r++) if (r < rows.count)

INLINE int4 row_of(const Block* x, int r) {
  return (int4)(x->at[r][0], x->at[r][1], x->at[r][2], x->at[r][3]);
}

INLINE void set_row(Block* x, int r, int4 values) {
  UNROLL for (int c = 0; c < 4; c++) x->at[r][c] = element(values, c);
}

// A column as memory has it. Nothing waits for these loads until `derive_column`.
typedef struct {
  int bias, sum, multiplier, exponent;
} RawColumn;

INLINE RawColumn load_column(StageBuffers b, uint channel, uint weight_row) {
  RawColumn raw = {0, 0, as_int(1.0f), as_int(-0.0f)};  // which change no float
  if (b.multipliers) raw.multiplier = b.multipliers[channel];
  global const int* exponents = b.bias ? (global const int*)b.bias : b.exponents;
  if (exponents) raw.exponent = exponents[channel];
  if (!FLOAT_SUMS && b.sum_bias) raw.bias = b.sum_bias[channel];
  if (!FLOAT_SUMS && b.column_sums) raw.sum = b.column_sums[weight_row];
  return raw;
}

INLINE Column derive_column(RawColumn raw, Stage s) {
  int saturating = abs(raw.bias) > (uint)s.headroom ? raw.bias : 0;
  Column column = {(raw.bias - saturating) - (uint)s.zero_point_in * raw.sum, raw.multiplier,
                   raw.exponent, saturating};
  return column;
}

// The flags of columns whose other fields are set.
INLINE void classify(Columns* columns, Stage s) {
  bool is_aligned = (s.pitch | columns->channel) % 4 == 0;
  columns->is_vector = s.form != FORM_ANY || (columns->count >= 4 && is_aligned);
  columns->saturates = false;
  UNROLL for (int c = 0; c < 4; c++) columns->saturates |= columns->at[c].saturating_bias != 0;
}

// Completes columns whose places are set.
INLINE Columns load_columns(StageBuffers b, Stage s, Columns columns) {
  UNROLL for (int c = 0; c < 4; c++) {
    int i = min(c, columns.count - 1);
    columns.at[c] = derive_column(load_column(b, columns.channel + i, columns.weight_row + i), s);
  }
  classify(&columns, s);
  return columns;
}

// Moves every row up by one, so that a loop can visit them without a variable index.
INLINE void shift_rows(Block* x, int4 last) {
  UNROLL for (int r = 0; r < 3; r++) set_row(x, r, row_of(x, r + 1));
  set_row(x, 3, last);
}

INLINE Block load_block(global const void* data, int type, Stage s, Rows rows, Columns columns) {
  uint index = rows.index * s.pitch + columns.channel;
  Block x = {{{0}}};
  if (columns.is_vector) {
    EACH_ROW(r, rows) set_row(&x, r, load4(data, index + r * s.pitch, type));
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
  if (columns.is_vector) {
    EACH_ROW(r, rows) store4(data, index + r * s.pitch, type, row_of(&x, r));
    return;
  }
#pragma nounroll
  for (int r = 0; r < min(rows.count, 4); r++) {
    store_up_to4(data, index + r * s.pitch, columns.count, type, row_of(&x, 0));
    shift_rows(&x, 0);
  }
}
