// Elementwise of kernels/tensor_steps.py. A work-item runs the instructions for one element.

#define MOST_INPUTS 8
#define MOST_REGISTERS 24

// clang-format off
enum {
  OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE, OP_FMA, OP_SQRT, OP_MIN, OP_MAX, OP_ROUND, OP_LESS,
  OP_EQUAL, OP_TO_INT, OP_TO_LEVEL, OP_SIGMOID, OP_TANH, OP_HARD_SWISH, OP_GELU, OP_GELU_TANH,
  OP_INT_ADD, OP_INT_SUBTRACT, OP_INT_MULTIPLY, OP_INT_DIVIDE, OP_INT_MIN, OP_INT_MAX, OP_INT_CLAMP,
  OP_INT_LESS, OP_INT_EQUAL, OP_TO_FLOAT, OP_MUL32, OP_ROUND_SHIFT, OP_SHIFT_LEFT, OP_SHIFT_RIGHT,
  OP_AND, OP_OR, OP_XOR, OP_SELECT, OP_REQUIRE
};

INLINE float float_result(int op, float a, float b, float c) {
  switch (op) {
    case OP_ADD:        return a + b;
    case OP_SUBTRACT:   return a - b;
    case OP_MULTIPLY:   return a * b;
    case OP_DIVIDE:     return a / b;
    case OP_FMA:        return fma(a, b, c);
    case OP_SQRT:       return sqrt(a);
    case OP_MIN:        return a < b || isnan(a) ? a : b;
    case OP_MAX:        return a > b || isnan(a) ? a : b;
    case OP_ROUND:      return copysign(rint(a), a);
    case OP_SIGMOID:    return apply_curve(a, SIGMOID, 0);
    case OP_TANH:       return apply_curve(a, TANH, 0);
    case OP_HARD_SWISH: return apply_curve(a, HARD_SWISH, 0);
    case OP_GELU:       return apply_curve(a, GELU, 0);
    default:            return apply_curve(a, GELU_TANH, 0);
  }
}

INLINE int to_level(float x) { return (int)rint(x > -0x1p24f ? fmin(x, 0x1p24f) : -0x1p24f); }

INLINE int execute(int op, int a, int b, int c) {
  switch (op) {
    case OP_LESS:         return as_float(a) < as_float(b);
    case OP_EQUAL:        return as_float(a) == as_float(b);
    case OP_TO_INT:       return isnan(as_float(a)) ? 0 : sat32(rounded_to_long(as_float(a)));
    case OP_TO_LEVEL:     return (uint)to_level(as_float(a)) + b;
    case OP_INT_ADD:      return (uint)a + b;
    case OP_INT_SUBTRACT: return (uint)a - b;
    case OP_INT_MULTIPLY: return (uint)a * b;
    case OP_INT_DIVIDE:   return b == 0 || b == -1 ? (int)((uint)a * b) : a / b;
    case OP_INT_MIN:      return min(a, b);
    case OP_INT_MAX:      return max(a, b);
    case OP_INT_CLAMP:    return min(max(a, b), c);
    case OP_INT_LESS:     return a < b;
    case OP_INT_EQUAL:    return a == b;
    case OP_TO_FLOAT:     return as_int((float)a);
    case OP_MUL32:        return mul32(a, b);
    case OP_ROUND_SHIFT:  return (int)away(a, b & 31);
    case OP_SHIFT_LEFT:   return (uint)a << (b & 31);
    case OP_SHIFT_RIGHT:  return a >> (b & 31);
    case OP_AND:          return a & b;
    case OP_OR:           return a | b;
    case OP_XOR:          return a ^ b;
    case OP_SELECT:       return a ? b : c;
    case OP_REQUIRE:      return a;
    default: return as_int(canonical(float_result(op, as_float(a), as_float(b), as_float(c))));
  }
}
// clang-format on

typedef struct {
  int op, target, a, b, c;
} Instruction;

typedef struct {
  Span span;
  int type, rank, inputs, instructions;
  int types[8];
  Divisor lengths[8];  // the innermost axis first
  uint number;
} Elementwise;

// `strides` is [input][axis].
KERNEL(THREADS)
elementwise(global const void* x0, global const void* x1, global const void* x2,
            global const void* x3, global const void* x4, global const void* x5,
            global const void* x6, global const void* x7, global const uint* strides,
            global const Instruction* code, global const int* constants, global void* output,
            global uint* failure, Elementwise p) {
  uint task = own_task(p.span), rest = task, from[MOST_INPUTS] = {0};
  if (task >= p.span.end) return;
  UNROLL for (int axis = 0; axis < 8; axis++) {
    if (axis >= p.rank) break;
    uint place = split_off(&rest, p.lengths[axis]);
    UNROLL for (int i = 0; i < MOST_INPUTS; i++) {
      if (i < p.inputs) from[i] += place * strides[i * p.rank + axis];
    }
  }
  global const void* inputs[MOST_INPUTS] = {x0, x1, x2, x3, x4, x5, x6, x7};
  int registers[MOST_REGISTERS], result = 0;
  UNROLL for (int i = 0; i < MOST_INPUTS; i++) {
    if (i < p.inputs) registers[i] = load(inputs[i], from[i], p.types[i]);
  }
#define OPERAND(place) (place < 0 ? constants[~place] : registers[place])
  for (int i = 0; i < p.instructions; i++) {
    Instruction next = code[i];
    int a = OPERAND(next.a), b = OPERAND(next.b), c = OPERAND(next.c);
    if (next.op == OP_REQUIRE && !b) report(failure, p.number);
    registers[next.target] = result = execute(next.op, a, b, c);
  }
  store(output, task, p.type, result);
}
