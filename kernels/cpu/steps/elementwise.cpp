// Elementwise. A register is an array that holds a stretch of elements, and each instruction is a
// loop over such arrays. They stay in the first-level cache, and choosing a loop costs little.
#include <array>
#include <cmath>

#include "steps/curves.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// A multiple of the usual numbers of channels, so that their parameters are spread out only once.
constexpr size_t kStretch = 384;
constexpr size_t kTurn = 4 * kLanes;  // of a loop. Arrays have room for whole turns
constexpr size_t kMostInputs = 8;

// clang-format off
enum class Op : int32_t {
  kAdd, kSubtract, kMultiply, kDivide, kFma, kSqrt, kMin, kMax, kRound, kLess, kEqual, kToInt,
  kToLevel, kSigmoid, kTanh, kHardSwish, kGelu, kGeluTanh,
  kIntAdd, kIntSubtract, kIntMultiply, kIntDivide, kIntMin, kIntMax, kIntClamp, kIntLess, kIntEqual,
  kToFloat, kMul32, kRoundShift, kShiftLeft, kShiftRight,
  kAnd, kOr, kXor, kSelect, kRequire
};
// clang-format on

struct Instruction {
  Op op;
  int32_t target, a, b, c;
};

GEMMSERVE_INLINE F32 root(F32 x) {
  for (size_t i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

GEMMSERVE_INLINE F32 whole(F32 x) {
  const F32 shift = magnitude(x) < 0x1p23f ? splat<F32>(0x1p23f) : F32{};
  return F32(I32(magnitude(x) + shift - shift) | (I32(x) & INT32_MIN));
}

GEMMSERVE_INLINE I32 truncated(F32 x) {
  const I32 fits = magnitude(x) < 0x1p31f;
  const I32 end = ((I32(x) >> 31) ^ INT32_MAX) & (x == x);
  return fits ? __builtin_convertvector(fits ? x : F32{}, I32) : end;
}

GEMMSERVE_INLINE I32 level(F32 x) {
  return round_to_int(min(max(x, splat<F32>(-0x1p24f)), splat<F32>(0x1p24f)));
}

GEMMSERVE_INLINE I32 quotient(I32 a, I32 b) {
  const I32 special = (b == 0) | (b == -1);
  return special ? a * b : a / (special ? splat<I32>(1) : b);
}

GEMMSERVE_INLINE I32 mul32(I32 a, I32 b) {
  const I32 rounded = high_product(a, b) * 2 + I32(((U32(a) * U32(b) >> 30) + 1) >> 1);
  return rounded == INT32_MIN ? splat<I32>(INT32_MAX) : rounded;
}

GEMMSERVE_INLINE I32 round_shift(I32 x, I32 bits) {
  const I32 mask = I32((splat<U32>(1) << U32(bits)) - 1);
  return (x >> bits) - ((x & mask) > (mask >> 1) - (x >> 31));
}

template <class V>
GEMMSERVE_INLINE V tidy(V x) {
  if constexpr (std::is_same_v<V, F32>) return canonical(x);
  return x;
}

// The arrays of one instruction.
struct Registers {
  // Sets each vector of the target to `function(a, b, c)`, which takes vectors of type V.
  template <class V, class Function>
  void each(Function function) const {
    const Registers at = *this;
#pragma GCC unroll 1
    for (size_t first = 0; first < at.count; first += kTurn) {
      decltype(function(V{}, V{}, V{})) results[4];
      GEMMSERVE_UNROLL
      for (size_t v = 0, i = first; v < 4; ++v, i += kLanes) {
        results[v] = tidy(function(load<V>(at.a + i), load<V>(at.b + i), load<V>(at.c + i)));
      }
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < 4; ++v) store(at.target + first + v * kLanes, results[v]);
    }
  }

  int32_t* target;
  const int32_t *a, *b, *c;
  size_t count;
};

#define OF(V, result) \
  registers.each<V>([](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { return result; })

// clang-format off
void execute(Op op, const Registers& registers) {
  switch (op) {
    case Op::kAdd:         return OF(F32, a + b);
    case Op::kSubtract:    return OF(F32, a - b);
    case Op::kMultiply:    return OF(F32, a * b);
    case Op::kDivide:      return OF(F32, a / b);
    case Op::kFma:         return OF(F32, fma(a, b, c));
    case Op::kSqrt:        return OF(F32, root(a));
    case Op::kMin:         return OF(F32, a == a ? min(a, b) : a);
    case Op::kMax:         return OF(F32, a == a ? max(a, b) : a);
    case Op::kRound:       return OF(F32, whole(a));
    case Op::kLess:        return OF(F32, (a < b) & 1);
    case Op::kEqual:       return OF(F32, (a == b) & 1);
    case Op::kToInt:       return OF(F32, truncated(a));
    case Op::kToLevel:     return OF(F32, level(a) + I32(b));
    case Op::kSigmoid:     return OF(F32, sigmoid(a));
    case Op::kTanh:        return OF(F32, tanh(a));
    case Op::kHardSwish:   return OF(F32, hard_swish(a));
    case Op::kGelu:        return OF(F32, gelu(a));
    case Op::kGeluTanh:    return OF(F32, gelu_tanh(a));
    case Op::kIntAdd:      return OF(I32, a + b);
    case Op::kIntSubtract: return OF(I32, a - b);
    case Op::kIntMultiply: return OF(I32, a * b);
    case Op::kIntDivide:   return OF(I32, quotient(a, b));
    case Op::kIntMin:      return OF(I32, min(a, b));
    case Op::kIntMax:      return OF(I32, max(a, b));
    case Op::kIntClamp:    return OF(I32, min(max(a, b), c));
    case Op::kIntLess:     return OF(I32, (a < b) & 1);
    case Op::kIntEqual:    return OF(I32, (a == b) & 1);
    case Op::kToFloat:     return OF(I32, I32(to_float(a)));
    case Op::kMul32:       return OF(I32, mul32(a, b));
    case Op::kRoundShift:  return OF(I32, round_shift(a, b & 31));
    case Op::kShiftLeft:   return OF(U32, a << (b & 31));
    case Op::kShiftRight:  return OF(I32, a >> (b & 31));
    case Op::kAnd:         return OF(I32, a & b);
    case Op::kOr:          return OF(I32, a | b);
    case Op::kXor:         return OF(I32, a ^ b);
    case Op::kSelect:      return OF(I32, a != 0 ? b : c);
    case Op::kRequire:     return OF(I32, a);
  }
}
// clang-format on

#undef OF

bool has_zero(const int32_t* values, size_t count) {
  U32 least = splat<U32>(1);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) least = min(least, load<U32>(values + i));
  return any(least == 0) || std::find(values + i, values + count, 0) < values + count;
}

// The values fit the type.
template <class T>
void narrow(const int32_t* values, size_t count, T* to) {
  size_t i = 0;
  for (; sizeof(T) == 1 && i + kTurn <= count; i += kTurn) {
    const auto low = [&](size_t v) { return load<I32>(values + i + v * kLanes) & 0xff; };
    store(to + i, to_bytes(low(0), low(1), low(2), low(3), I16{}));
  }
  std::copy(values + i, values + count, to + i);
}

// An input, as the output's flat elements see it.
class Source {
 public:
  Source(const Fields& fields, const std::string& path)
      : operand_(fields.operand(path)), type_(fields.type(path)) {
    const Shape own = fields.shape(path), whole = fields.shape("output");
    for (size_t axis = own.size(), stride = 1, size = 1; axis-- > 0; stride *= own[axis]) {
      size *= whole[axis];
      if (own[axis] > 1) period_ = size;
      const size_t step = own[axis] > 1 ? stride : 0;
      if (!axes_.empty() && axes_.back().length * axes_.back().stride == step) {
        axes_.back().length *= whole[axis];
      } else {
        axes_.push_back({whole[axis], step});
      }
    }
  }

  // A stretch of it: where it lies, or else in `buffer`. `held` tells which stretch that holds.
  const int32_t* read(const Run& run, size_t first, size_t count, int32_t* buffer,
                      size_t& held) const {
    const bool dense = axes_.size() == 1 && axes_[0].stride == 1;
    if (dense && size_of(type_) == 4 && count % kTurn == 0 && first + count <= period_) {
      return run.at<int32_t>(operand_) + first;
    }
    const size_t phase = first % period_;
    if (std::exchange(held, phase) == phase) return buffer;
    with_integer_type(
        type_, [&](auto zero) { spread(run.at<decltype(zero)>(operand_), first, count, buffer); });
    return buffer;
  }

 private:
  struct Axis {
    size_t length, stride;
  };

  // It may write up to a vector too much.
  template <class T>
  void spread(const T* data, size_t first, size_t count, int32_t* to) const {
    const size_t rank = axes_.size();
    size_t place[8] = {}, offset = 0;
    for (size_t axis = 0; axis < rank; first /= axes_[axis++].length) {
      place[axis] = first % axes_[axis].length;
      offset += place[axis] * axes_[axis].stride;
    }
    const Axis inner = axes_[0];
    while (count) {
      const size_t piece = min(count, inner.length - place[0]);
      if (inner.stride) {
        size_t i = 0;
        for (; i + kLanes <= piece; i += kLanes)
          store(to + i, widen_first(data + offset + i, kLanes));
        if (i < piece) store(to + i, widen_first(data + offset + i, piece - i));
      } else {
        const I32 value = splat<I32>(load<T>(data + offset));
        for (size_t i = 0; i < piece; i += kLanes) store(to + i, value);
      }
      to += piece, count -= piece;
      offset -= std::exchange(place[0], 0) * inner.stride;
      for (size_t axis = 1; axis < rank; ++axis) {
        offset += axes_[axis].stride;
        if (++place[axis] < axes_[axis].length) break;
        offset -= std::exchange(place[axis], 0) * axes_[axis].stride;
      }
    }
  }

  Operand operand_;
  Type type_;
  std::vector<Axis> axes_;  // innermost first
  size_t period_ = 1;       // after so many of the output's elements, it repeats
};

class Elementwise final : public Step {
 public:
  explicit Elementwise(const Fields& fields)
      : output_(fields.operand("output")),
        type_(fields.type("output")),
        size_(fields.live_size("output")),
        code_(fields.array<Instruction>("code")),
        constants_(fields.array<int32_t>("constants")),
        instructions_(fields.shape("code")[0]),
        constant_count_(fields.size("constants")),
        failure_{fields.text("label"), fields.text("complaint")} {
    for (size_t i = 0; i < fields.length("inputs"); ++i) {
      sources_.emplace_back(fields, "inputs." + std::to_string(i));
    }
    for (size_t i = 0; i < instructions_; ++i) {
      registers_ = max(registers_, size_t(code_[i].target) + 1);
    }
  }

  std::string kernel() const override { return "elementwise"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_), cycles = size * (instructions_ + 4) / 4;
    run.threads.for_ranges(size, kStretch, cycles,
                           [&](size_t begin, size_t end) { compute(run, begin, end); });
  }

 private:
  static constexpr ptrdiff_t kPitch = kStretch + 16;

  void compute(const Run& run, size_t begin, size_t end) const {
    // Constants lie before the first register, so that an operand's number is its place.
    const Scratch scratch(4 * kPitch * (constant_count_ + registers_));
    int32_t* const file = scratch.data<int32_t>() + kPitch * constant_count_;
    for (ptrdiff_t i = 0; i < ptrdiff_t(constant_count_); ++i) {
      std::fill_n(file + kPitch * ~i, round_up(min(kStretch, end - begin), kTurn), constants_[i]);
    }
    std::array<const int32_t*, kMostInputs> inputs;
    std::array<size_t, kMostInputs> held;
    held.fill(SIZE_MAX);
    const auto operand = [&](int32_t place) -> const int32_t* {
      return size_t(place) < sources_.size() ? inputs[place] : file + kPitch * place;
    };
    for (size_t first = begin; first < end; first += kStretch) {
      const size_t count = min(kStretch, end - first);
      for (size_t i = 0; i < sources_.size(); ++i) {
        inputs[i] = sources_[i].read(run, first, count, file + kPitch * i, held[i]);
      }
      const bool direct = size_of(type_) == 4 && count % kTurn == 0;
      int32_t* result = nullptr;
      for (size_t i = 0; i < instructions_; ++i) {
        const auto [op, target, a, b, c] = code_[i];
        if (op == Op::kRequire && has_zero(operand(b), count)) throw failure_;
        const bool last = i + 1 == instructions_;
        result = direct && last ? run.at<int32_t>(output_) + first : file + kPitch * target;
        if (op == Op::kRequire && result == operand(a)) continue;
        execute(op, {result, operand(a), operand(b), operand(c), count});
      }
      if (direct) continue;
      with_integer_type(type_, [&](auto zero) {
        narrow(result, count, run.at<decltype(zero)>(output_) + first);
      });
    }
  }

  std::vector<Source> sources_;
  Operand output_;
  Type type_;
  Length size_;
  const Instruction* code_;
  const int32_t* constants_;
  size_t instructions_, constant_count_, registers_ = 0;
  BadValue failure_;
};

}  // namespace

Step* make_elementwise(const Fields& fields, const Isa&) { return new Elementwise(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
