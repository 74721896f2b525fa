// The integer LSTM of docs/arithmetic.md. The rows of a batch never meet, so one work-group takes
// a row through all steps of time, and a barrier is all that separates one step from the next.

enum { GATE_FORGET, GATE_CELL, GATE_OUTPUT, GATE_INPUT };

INLINE int sat16(long x) { return (int)clamp(x, -32768L, 32767L); }
INLINE int mul16(int a, int b) { return clamp((a * b + 16384) >> 15, -32768, 32767); }

// e^a in Q0.15, for a up to 0.
INLINE int exp_q15(int a, int integer_bits) {
  int quarter = 1 << (13 - integer_bits), low = (a & (quarter - 1)) - quarter;
  int quarters = (low - a) >> (13 - integer_bits);
  int t = low * (1 << integer_bits) + 4096, t2 = mul16(t, t);
  int p = away(mul16(away(mul16(t2, t2), 2) + mul16(t2, t), 10923) + t2, 1);
  int y = sat16(28918 + mul16(28918, t + p));
  const int factors[7] = {25520, 19875, 12055, 4435, 600, 11, 0};
  UNROLL for (int bit = 0; bit < 7; bit++) y = quarters >> bit & 1 ? mul16(y, factors[bit]) : y;
  return a == 0 ? 32767 : quarters >= 128 ? 0 : y;
}

// 2 / (1 + y) in Q2.13.
INLINE int reciprocal_q13(int y) {
  int d = (y + 32768) >> 1, r = 23130 + mul16(d, -15420);
  UNROLL for (int i = 0; i < 3; i++) r += 4 * mul16(r, 8192 - mul16(d, r));
  return r;
}

INLINE int sigmoid_q15(int z) {
  int p = sat16(2 * reciprocal_q13(exp_q15(min(z, -z), 3)));
  return z > 0 ? p : z < 0 ? 32767 - p : 16384;
}

INLINE int tanh_q15(int z, int integer_bits) {
  int magnitude = sat16(4 * (reciprocal_q13(exp_q15(min(z, -z), integer_bits + 1)) - 8192));
  return z > 0 ? magnitude : z < 0 ? -magnitude : 0;
}

// A multiplier and an exponent.
INLINE int2 inverse_square_root(int v) {
  if (v <= 1) return (int2)(INT_MAX, 0);
  int exponent = -11;
  for (; v >= 1 << 29; exponent--) v /= 4;
  for (; v < 1 << 27; exponent++) v *= 4;
  int t = away(v >> 1, 1), r = 1 << 28;
  UNROLL for (int i = 0; i < 5; i++) {
    int cube = sat32(64L * mul32(mul32(r, r), r));
    r = sat32(8 * ((long)mul32(3 << 27, r) - mul32(t, cube)));
  }
  return (int2)(mul32(r, 1518500250) << max(exponent, 0), min(exponent, 0));
}

typedef struct {
  int multiplier, exponent;
} Scale;

INLINE long scaled(int x, Scale by) { return double_rounding(x, by.multiplier, by.exponent); }

typedef struct {
  Scale recurrent, peephole, norm;
  int variance_floor;
} Gate;

typedef struct {
  Span span;  // of the steps of time
  int batch, gates, cells, outputs;
  int output_zero_point, hidden_zero_point;
  int cell_exponent, cell_low, cell_high, output_low, output_high;
  Scale hidden, projection;
  uint scratch_pitch;  // in chunks
} Lstm;

INLINE int chunks_of(int length) { return (length + 15) / 16; }

// Σ weights[row]·(vector − zero_point). The weights are [chunks][rows], padded with zeros.
INLINE int row_product(global const uint4* weights, int row, int rows, global const char* vector,
                       int length, int zero_point) {
  Sum products = 0, weight_sum = 0;
  for (int k = 0; k < chunks_of(length); k++) {
    uint4 chunk = weights[(uint)k * rows + row];
    products = dot_add_chunks(chunk, ((global const uint4*)vector)[k], products);
    weight_sum = dot_add_chunks(chunk, 0x01010101, weight_sum);
  }
  return products - weight_sum * zero_point;
}

// A work-item keeps to the same cells throughout, so only the states that feed products, and the
// sums of a layer norm, need barriers.
#define EACH_OWN(i, count) for (int i = get_local_id(0); i < (count); i += THREADS)

// Without weights it changes nothing.
INLINE void normalize_gate(global short* z, global const short* weights, global const int* bias,
                           int start, int cells, Gate gate, local long* shares) {
  int count = weights ? cells : 0, team = weights ? THREADS : 1;
  long sum = 0, squares = 0;
  EACH_OWN(i, count) sum += z[start + i], squares += z[start + i] * z[start + i];
  sum = combine(sum, false, team, shares);
  squares = combine(squares, false, team, shares);
  if (count == 0) return;
  long mean = 1024 * sum / cells;
  long variance = (squares * ((1 << 20) / cells) - mean * mean) / (1 << 20);
  int2 by = inverse_square_root(variance < 1 ? gate.variance_floor : (int)variance);
  EACH_OWN(i, count) {
    long unit = double_rounding((int)(1024 * z[start + i] - mean), by.x, by.y);
    long weighted = away(unit * weights[start + i] + bias[start + i], 10);
    z[start + i] = sat16(scaled(sat32(weighted), gate.norm));
  }
}

INLINE int next_cell(global const short* z, int i, int cell, Lstm p) {
  int forget = sigmoid_q15(z[GATE_FORGET * p.cells + i]);
  int admit = p.gates == 3 ? 32767 - forget : sigmoid_q15(z[GATE_INPUT * p.cells + i]);
  int candidate = tanh_q15(z[GATE_CELL * p.cells + i], 3);
  int sum = away(forget * cell, 15) + away(admit * candidate, 30 + p.cell_exponent);
  return clamp(sum, p.cell_low, p.cell_high);
}

INLINE int next_hidden(int output_gate, int cell, Lstm p) {
  int product = sigmoid_q15(output_gate) * tanh_q15(cell, 15 + p.cell_exponent);
  return (int)clamp(scaled(product, p.hidden) + p.hidden_zero_point, -128L, 127L);
}

KERNEL(THREADS)
lstm(global const short* gate_inputs, global const uint4* weights, global const Gate* gates,
     global const short* peephole, global const short* norm_weights, global const int* norm_bias,
     global const uint4* projection, global const int* projection_bias,
     global const char* first_state, global const short* first_cell, global uint4* scratch,
     global char* output, global char* last_state, global short* last_cell, Lstm p) {
  local long shares[THREADS];
  uint row = get_group_id(0);
  global char* state = (global char*)(scratch + row * p.scratch_pitch);
  global char* hidden = state + 16 * chunks_of(p.outputs);
  global short* z = (global short*)(hidden + 16 * chunks_of(p.cells));
  global short* cell = last_cell + row * p.cells;
  if (p.span.first == 0) {  // a later span finds the states where the one before left them
    EACH_OWN(i, 16 * chunks_of(p.outputs)) {
      state[i] = i < p.outputs ? first_state[row * p.outputs + i] : 0;
    }
    EACH_OWN(i, 16 * chunks_of(p.cells)) hidden[i] = 0;
    EACH_OWN(i, p.cells) cell[i] = first_cell[row * p.cells + i];
  }

  for (uint step = p.span.first; step < p.span.end; step++) {
    uint moment = step * p.batch + row;
    barrier(CLK_GLOBAL_MEM_FENCE);
    // The output gate comes last, because its peephole reads the new cell.
    for (int turn = 0; turn < p.gates; turn++) {
      int g = turn == p.gates - 1 ? GATE_OUTPUT : turn == GATE_OUTPUT ? GATE_INPUT : turn;
      int start = g * p.cells;
      Gate gate = gates[g];
      EACH_OWN(i, p.cells) {
        if (g == GATE_OUTPUT) cell[i] = next_cell(z, i, cell[i], p);
        int sum = row_product(weights, start + i, p.gates * p.cells, state, p.outputs,
                              p.output_zero_point);
        int from_input = gate_inputs[moment * p.gates * p.cells + start + i];
        int value = sat16(from_input + scaled(sum, gate.recurrent));
        if (peephole) value = sat16(value + scaled(peephole[start + i] * cell[i], gate.peephole));
        z[start + i] = value;
      }
      normalize_gate(z, norm_weights, norm_bias, start, p.cells, gate, shares);
    }
    EACH_OWN(i, p.cells) hidden[i] = next_hidden(z[GATE_OUTPUT * p.cells + i], cell[i], p);
    barrier(CLK_GLOBAL_MEM_FENCE);
    EACH_OWN(i, p.outputs) {
      long value;
      if (projection) {
        int sum = row_product(projection, i, p.outputs, hidden, p.cells, p.hidden_zero_point);
        if (projection_bias) sum = add_sat(sum, projection_bias[i]);
        value = scaled(sum, p.projection) + p.output_zero_point;
        value = clamp(value, (long)p.output_low, (long)p.output_high);
      } else {
        value = hidden[i];
      }
      state[i] = output[moment * p.outputs + i] = last_state[row * p.outputs + i] = value;
    }
  }
}
