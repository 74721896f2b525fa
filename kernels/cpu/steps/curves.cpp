// Pointwise and Softmax. docs/arithmetic.md fixes the order of every operation here.
#include <cmath>

#include "steps/chunks.h"
#include "steps/curves.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

enum class Curve { kIdentity, kSigmoid, kTanh, kHardSwish, kLeakyRelu, kGelu, kGeluTanh };

class Pointwise final : public Step {
 public:
  explicit Pointwise(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        scale_(fields.operand("scale")),
        addend_(fields.operand("addend")),
        bias_(fields.operand("bias")),
        gate_(fields.operand("gate")),
        size_(fields.live_size("input")),
        channels_(fields.shape("input").back()),
        low_(fields.real("low")),
        high_(fields.real("high")),
        curve_(Curve(fields.integer("curve"))),
        slope_(fields.real("slope")) {}

  std::string kernel() const override { return "pointwise"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_);
    run.threads.for_ranges(size, kChunk, size, [&](size_t begin, size_t end) {
      CycleReader scales({run.at(scale_), channels_}), biases({run.at(bias_), channels_});
      TailBuffer input, addend, gate, output;
      for_chunks(begin, end, [&](Chunk chunk) {
        const Terms terms{input.read(run.at(input_), 4, chunk),
                          run.at(addend_) ? addend.read(run.at(addend_), 4, chunk) : nullptr,
                          run.at(gate_) ? gate.read(run.at(gate_), 4, chunk) : nullptr,
                          scales.at(chunk.first),
                          biases.at(chunk.first),
                          chunk.count};
        output.write(run.at(output_), 4, chunk, [&](uint8_t* to) { write(terms, to); });
      });
    });
  }

 private:
  struct Terms {
    const uint8_t *x, *addend, *gate;
    const int32_t *scale, *bias;
    size_t count;
  };

  void write(const Terms& terms, uint8_t* to) const {
    switch (curve_) {
      case Curve::kIdentity:
        return write(terms, to, [](F32 x) { return x; });
      case Curve::kSigmoid:
        return write(terms, to, [](F32 x) { return sigmoid(x); });
      case Curve::kTanh:
        return write(terms, to, [](F32 x) { return tanh(x); });
      case Curve::kHardSwish:
        return write(terms, to, [](F32 x) { return hard_swish(x); });
      case Curve::kLeakyRelu:
        return write(terms, to, [slope = slope_](F32 x) { return x < 0 ? x * slope : x; });
      case Curve::kGelu:
        return write(terms, to, [](F32 x) { return gelu(x); });
      case Curve::kGeluTanh:
        return write(terms, to, [](F32 x) { return gelu_tanh(x); });
    }
  }

  template <class Callable>
  void write(Terms terms, uint8_t* to, Callable curve) const {
    const F32 low = splat<F32>(low_), high = splat<F32>(high_);
    for (size_t i = 0; i < terms.count; i += kLanes) {
      F32 x = load<F32>(terms.x + 4 * i);
      if (terms.scale) x *= load<F32>(terms.scale + i);
      if (terms.addend) x += load<F32>(terms.addend + 4 * i);
      if (terms.bias) x += load<F32>(terms.bias + i);
      x = curve(clamp(x, low, high));
      if (terms.gate) x *= load<F32>(terms.gate + 4 * i);
      store(to + 4 * i, canonical(x));
    }
  }

  Operand input_, output_, scale_, addend_, bias_, gate_;
  Length size_;
  size_t channels_;
  float low_, high_;
  Curve curve_;
  float slope_;
};

// An exact sum of trunc(x·2^31), for x up to 2^30. Few instruction sets convert to 64 bits, so the
// whole part and the fraction are converted, and summed, apart.
class FixedPointSum {
  using U64 = uint64_t __attribute__((vector_size(kVectorBytes)));

 public:
  GEMMSERVE_INLINE void add(F32 x) {
    const I32 whole = __builtin_convertvector(x, I32);
    wholes_ += pair_sums(whole);
    fractions_ += pair_sums(__builtin_convertvector((x - to_float(whole)) * 0x1p31f, I32));
  }

  int64_t total() const { return (sum_of_lanes(wholes_) << 31) + sum_of_lanes(fractions_); }

 private:
  static GEMMSERVE_INLINE U64 pair_sums(I32 x) { return (U64(x) & UINT32_MAX) + (U64(x) >> 32); }

  U64 wholes_{}, fractions_{};
};

class Softmax final : public Step {
 public:
  explicit Softmax(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        rows_(fields.live_length("input", 0)),
        length_(fields.live_length("input", 1)) {}

  std::string kernel() const override { return "softmax"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), length = run.live(length_);
    run.threads.for_ranges(rows, 1, rows * (2 * length + 100), [&](size_t begin, size_t end) {
      for (size_t at = begin * length; at < end * length; at += length) {
        softmax(run.at<float>(input_) + at, run.at<float>(output_) + at, length, run.stop);
      }
    });
  }

 private:
  static void softmax(const float* input, float* output, size_t length, StopFlag stop) {
    const auto read = [=](size_t i) __attribute__((always_inline)) {
      const F32 x = load_first<F32>(input + i, (length - i) * 4);
      return lane_numbers() < int32_t(length - i) ? x : splat<F32>(-INFINITY);
    };
    F32 maxima = splat<F32>(-INFINITY);
    I32 nan{};
    for (size_t i = 0; i < length; i += kLanes) {
      const F32 x = read(i);
      maxima = max(x, maxima);
      nan |= x != x;
    }
    const float largest = largest_lane(maxima);
    if (any(nan) || std::isinf(largest)) return void(std::fill_n(output, length, NAN));

    const float unit = int64_t{1} << (__builtin_clzll(length) - 2), coarse_unit = unit * 0x1p-31f;
    FixedPointSum sum;
    for (size_t i = 0; i < length; i += kLanes) {
      stop.check();
      const F32 e = exp(read(i) - largest, -64);
      store_first(output + i, e, (length - i) * 4);
      sum.add(e * coarse_unit);
    }
    const float total = float(sum.total()) / unit;
    for (size_t i = 0; i < length; i += kLanes) {
      const size_t size = (length - i) * 4;
      store_first(output + i, load_first<F32>(output + i, size) / total, size);
    }
  }

  Operand input_, output_;
  Length rows_, length_;
};

}  // namespace

Step* make_pointwise(const Fields& fields, const Isa&) { return new Pointwise(fields); }
Step* make_softmax(const Fields& fields, const Isa&) { return new Softmax(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
