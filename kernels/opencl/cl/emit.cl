// The arithmetic of the output stage. On tensor cores it can cost more than the product, so it is
// written for few instructions, and for those on floats, which NVIDIA's GPUs issue twice as often.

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

// ------------------------------------------------------------------------------- requantizing

// Both fixed-point rules, for an exponent under -1, as one multiply-add and one shift of its upper
// half. DOUBLE's first rounding, and the way its ties go, come to ±2^30 by the sign of x.
INLINE int scale_finely(int x, int rule, Column column) {
  int nudge = rule == RULE_DOUBLE ? INT_MIN / 2 : 0, bits = -1 - column.exponent;
  int lower = (x | INT_MAX) & nudge, upper = (1 << bits >> 1) + (lower >> 31);
  return multiply_add_upper(x, column.multiplier, lower, upper) >> bits;
}

INLINE void scale_fixed_point(Block* x, Stage s, Columns columns) {
  if (!s.is_coarse) {
    EACH_OF_BLOCK(r, c) x->at[r][c] = scale_finely(x->at[r][c], s.rule, columns.at[c]);
    return;
  }
#pragma nounroll
  for (int r = 0; r < 4; r++) {
    UNROLL for (int c = 0; c < 4; c++) {
      long scaled = rescale(x->at[0][c], s.rule == RULE_DOUBLE ? RULE_DOUBLE : RULE_SINGLE,
                            columns.at[c].multiplier, columns.at[c].exponent);
      x->at[0][c] = clamp(scaled, -(1L << 30), 1L << 30);
    }
    shift_rows(x, row_of(x, 0));
  }
}

// Of a float's bits, with ties to even. Results far outside a byte's range need only stay there.
INLINE int nearest(int bits) {
#if TENSOR_CORES
  __asm__("cvt.rni.s32.f32 %0, %1;" : "=r"(bits) : "f"(as_float(bits)));  // merges with the packing
  return bits;
#else
  return max(as_int(as_float(bits) + ROUNDER), 0) - as_int(ROUNDER);
#endif
}

// Saturates four values to uint8.
INLINE int pack_bytes(int4 x) {
#if TENSOR_CORES
  int word;
  __asm__(
      "{ .reg .b32 upper; cvt.pack.sat.u8.s32.b32 upper, %4, %3, 0;"
      "  cvt.pack.sat.u8.s32.b32 %0, %2, %1, upper; }"
      : "=r"(word)
      : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
  return word;
#else
  // Oclgrind applies scalar bounds to the first lane only.
  return as_int(convert_uchar4(clamp(x, (int4)0, (int4)255)));
#endif
}

// A block as one word a row. A block of floats is rounded first.
INLINE int4 pack_block(const Block* x, bool is_float) {
  int4 words = 0;
  UNROLL for (int r = 0; r < 4; r++) {
    int4 row = row_of(x, r);
    if (is_float) row = (int4)(nearest(row.x), nearest(row.y), nearest(row.z), nearest(row.w));
    words = (int4)(words.yzw, pack_bytes(row));
  }
  return words;
}

// Rounds to a whole number, moves that by the zero point, and clamps it.
INLINE int to_level(float x, Levels to) {
  float level = fmax((x + ROUNDER) - (ROUNDER - to.zero_point), (float)to.low);
  return as_int(to.caps ? fmin(level, (float)to.high) : level);
}

// 2^23 plus a byte of the word.
INLINE float byte_as_float(uint word, int byte) {
#if NVIDIA
  __asm__("prmt.b32 %0, %0, 0x4b000000, %1;" : "+r"(word) : "r"(0x7440 + byte));
  return as_float(word);
#else
  return as_float(word >> 8 * byte & 255 | 0x4b000000);
#endif
}

INLINE void add_residual(Block* x, int4 words, Stage s) {
  EACH_OF_BLOCK(r, c) {
    float own = as_float(x->at[r][c]);
    float other = byte_as_float(element(words, r) ^ s.residual_flip, c) - s.residual_origin;
    float sum = fma(other, s.residual_ratio, fma(own, s.first_ratio, s.sum_offset));
    x->at[r][c] = to_level(fma(own, s.last_ratio, sum), s.sum_levels);
  }
}

// Returns the block as bytes, of which int8 have been worked on as uint8. For an int16 output, it
// leaves the values in `x` as floats.
INLINE int4 requantize(Block* x, int4 residual, Stage s, Columns columns) {
  if (s.rule == RULE_FLOAT) {
    EACH_OF_BLOCK(r, c) {
      x->at[r][c] = to_level((float)x->at[r][c] * as_float(columns.at[c].multiplier), s.levels);
    }
  } else {
    scale_fixed_point(x, s, columns);
    EACH_OF_BLOCK(r, c) x->at[r][c] = max(x->at[r][c] + s.levels.zero_point, s.levels.low);
    if (!s.levels.caps) return pack_block(x, false) ^ s.flip;
    EACH_OF_BLOCK(r, c) x->at[r][c] = as_int((float)min(x->at[r][c], s.levels.high));
  }
  if (s.has_residual) add_residual(x, residual, s);
  return pack_block(x, true) ^ s.flip;
}

// ------------------------------------------------------------------------------ the whole stage

INLINE uint word_index(int row, Stage s, Rows rows, Columns columns) {
  return (rows.index + row) * ((uint)s.pitch / 4) + columns.channel / 4;
}

// One word a row. Nothing waits for aligned ones until they are used.
INLINE int4 load_residual(StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (!s.has_residual) return 0;
  if (!columns.is_vector) {
    Block x = load_block(b.addend, UINT8, s, rows, columns);
    return pack_block(&x, false);
  }
  int words[4] = {0};
  EACH_ROW(r, rows) words[r] = ((global const int*)b.addend)[word_index(r, s, rows, columns)];
  return (int4)(words[0], words[1], words[2], words[3]);
}

INLINE void store_bytes(int4 words, StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (columns.is_vector && !b.table) {
    EACH_ROW(r, rows)((global int*)b.output)[word_index(r, s, rows, columns)] = element(words, r);
    return;
  }
  Block x;
  EACH_OF_BLOCK(r, c) x.at[r][c] = element(words, r) >> 8 * c & 255;
  if (b.table) EACH_OF_BLOCK(r, c) x.at[r][c] = b.table[x.at[r][c]];
  store_block(x, b.output, UINT8, s, rows, columns);
}

INLINE void store_halves(Block x, StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (!columns.is_vector) {
    EACH_OF_BLOCK(r, c) x.at[r][c] = pack_halves(as_float(x.at[r][c]), 0);
    store_block(x, b.output, INT16, s, rows, columns);
    return;
  }
  EACH_ROW(r, rows) {
    float4 y = as_float4(row_of(&x, r));
    uint2 words = (uint2)(pack_halves(y.x, y.y), pack_halves(y.z, y.w));
    ((global uint2*)b.output)[word_index(r, s, rows, columns)] = words;
  }
}

// Rows past the last repeat it.
INLINE int4 load_row_scales(StageBuffers b, Rows rows) {
  float at[4];
  UNROLL for (int r = 0; r < 4; r++) at[r] = b.row_scales[rows.index + min(r, rows.count - 1)];
  return as_int4((float4)(at[0], at[1], at[2], at[3]));
}

// A float stage has three parts, so that its callers choose when to load the operands of each.
INLINE void scale_floats(float y[4][4], const Block* x, int4 row_scales, Columns columns) {
  EACH_OF_BLOCK(r, c) {
    // Adding +0 turns -0 into +0.
    float sum = FLOAT_SUMS ? as_float(x->at[r][c]) + 0.0f : (float)x->at[r][c];
    y[r][c] = sum * (as_float(element(row_scales, r)) * as_float(columns.at[c].multiplier));
  }
}

INLINE void add_floats(float y[4][4], Block addend, Stage s) {
  EACH_OF_BLOCK(r, c) y[r][c] += s.beta * as_float(addend.at[r][c]);
}

INLINE void finish_floats(float y[4][4], StageBuffers b, Stage s, Rows rows, Columns columns) {
  if (b.bias || s.form != FORM_ANY) EACH_OF_BLOCK(r, c) y[r][c] += as_float(columns.at[c].exponent);
  Block x;
  EACH_OF_BLOCK(r, c) {
    float bounded = bound(y[r][c], s.floor, s.ceiling);
    x.at[r][c] = as_int(s.form == FORM_FLOAT16 ? bounded : canonical(bounded));
  }
  if (!FLOAT_SUMS && s.type == FLOAT16) {
    store_halves(x, b, s, rows, columns);
  } else {
    store_block(x, b.output, FLOAT32, s, rows, columns);
  }
}

// Takes a block of sums through the stage and into the output.
INLINE_ON_GPU void emit(Block x, int4 residual, StageBuffers b, Stage s, Rows rows,
                        Columns columns) {
  if (!FLOAT_SUMS) centre(&x, b, rows, columns);
  if (FLOAT_SUMS || s.type >= FLOAT32) {
    float y[4][4];
    int4 row_scales = as_int(1.0f);
    if (b.row_scales) row_scales = load_up_to4(b.row_scales, rows.index, rows.count, FLOAT32);
    scale_floats(y, &x, row_scales, columns);
    // Loaded any earlier, it would cost the largest float tile registers that its sums need.
    if (b.addend) add_floats(y, load_block(b.addend, FLOAT32, s, rows, columns), s);
    finish_floats(y, b, s, rows, columns);
    return;
  }
  if (s.type == INT32) {
    EACH_OF_BLOCK(r, c)
    x.at[r][c] = clamp(x.at[r][c], s.levels.low, s.levels.high) + (uint)s.levels.zero_point;
  } else {
    int4 words = requantize(&x, residual, s, columns);
    if (s.type != INT16) {
      store_bytes(words, b, s, rows, columns);
      return;
    }
    EACH_OF_BLOCK(r, c) x.at[r][c] = (int)as_float(x.at[r][c]);
  }
  store_block(x, b.output, s.type == INT16 ? INT16 : INT32, s, rows, columns);
}

// The same for a block whose columns have only their places set.
INLINE void emit_alone(Block x, StageBuffers b, Stage s, Rows rows, Columns places) {
  Columns columns = load_columns(b, s, places);
  emit(x, FLOAT_SUMS ? 0 : load_residual(b, s, rows, columns), b, s, rows, columns);
}
