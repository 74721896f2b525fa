// Dequantize and Requantize, which both start from `sat32(q - zero point + bias)`.
#include <cmath>

#include "products/bytes.h"
#include "products/rescale.h"
#include "steps/levels.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// `FromIntegers` of kernels/steps.py.
struct Integers {
  explicit Integers(const Fields& fields)
      : type(fields.type("input")),
        size(fields.live_size("input")),
        zero_point(channel_cycle(fields, "input_zero_point")),
        bias(fields.operand("bias")),
        bias_count(fields.has("bias") ? fields.size("bias") : 0) {}

  Type type;
  Length size;
  Cycle zero_point;
  Operand bias;
  size_t bias_count;
};

struct Centred {
  const int32_t* values;
  bool small;  // all are within ±kSmallSum
};

// `read` serves every case. The two ways that save its pass are about 1.4 times as quick.
class IntegerReader {
 public:
  IntegerReader(const Integers& integers, const uint8_t* input, const int32_t* bias)
      : type_(integers.type),
        centred_(integers.zero_point.count == 1 && load<int32_t>(integers.zero_point.values) == 0),
        biased_(bias),
        input_(input),
        zero_point_(integers.zero_point),
        bias_(Cycle{bias, integers.bias_count}) {}

  // sat32(q - zero point + bias)
  Centred read(Chunk chunk) {
    const uint8_t* q = tail_.read(input_, size_of(type_), chunk);
    const int32_t *zero_point = zero_point_.at(chunk.first), *bias = bias_.at(chunk.first);
    return with_integer_type(type_, [&](auto zero) {
      return centre(reinterpret_cast<const decltype(zero)*>(q), zero_point, bias);
    });
  }

  // Gives `work` a function that returns the same values, a vector at a time. Where none can
  // saturate, they are computed only then, which saves a pass.
  template <class Work>
  void read_lazily(Chunk chunk, const Work& work) {
    if (type_ == Type::kInt32 || biased_) {
      return work([x = read(chunk).values](size_t i) { return load<I32>(x + i); });
    }
    const uint8_t* bytes = tail_.read(input_, size_of(type_), chunk);
    const int32_t* zero_point = zero_point_.at(chunk.first);
    with_integer_type(type_, [&](auto zero) {
      work([q = reinterpret_cast<const decltype(zero)*>(bytes), zero_point](size_t i) {
        fetch_ahead(q + i);
        return widen_first(q + i, kLanes) - load<I32>(zero_point + i);
      });
    });
  }

  // Likewise for int32 with a bias, in the hope that all values are small. If this returns false,
  // they were not, or the input is of another kind, and `work` has yet to be done.
  template <class Work>
  bool read_if_small(Chunk chunk, const Work& work) {
    if (type_ != Type::kInt32 || !centred_ || !biased_) return false;
    const uint8_t* q = tail_.read(input_, sizeof(int32_t), chunk);
    const int32_t* bias = bias_.at(chunk.first);
    U32 terms{};
    work([=, &terms](size_t i) __attribute__((always_inline)) {
      const U32 x = load<U32>(q + 4 * i), addend = load<U32>(bias + i);
      terms |= (x + kLarge) | (addend + kLarge);
      return I32(x + addend);
    });
    return are_small(terms);
  }

 private:
  static constexpr uint32_t kLarge = kSmallSum / 4;

  // Given all bits of each term + kLarge.
  static bool are_small(U32 terms) { return !any(I32(terms >= 2 * kLarge)); }

  // Saturation is rare, so a chunk is first summed without, and again if any term was large.
  template <class T>
  Centred centre(const T* q, const int32_t* zero_point, const int32_t* bias) {
    constexpr bool kWide = sizeof(T) == 4;
    const bool in_place = kWide && centred_ && !bias;
    U32 terms{};
    for (size_t i = 0; i < kChunk; i += kLanes) {
      I32 x = widen_first(q + i, kLanes);
      if (kWide) terms |= U32(x) + kLarge;
      if (in_place) continue;
      if (!kWide) x -= load<I32>(zero_point + i);
      if (bias) {
        terms |= load<U32>(bias + i) + kLarge;
        x += load<I32>(bias + i);
      }
      store(values_ + i, x);
    }
    const bool small = (centred_ || !kWide) && are_small(terms);
    if (in_place) return {reinterpret_cast<const int32_t*>(q), small};
    for (size_t i = 0; !small && i < kChunk; ++i) {
      const int64_t x = int64_t{q[i]} - zero_point[i] + (bias ? bias[i] : 0);
      values_[i] = clamp<int64_t>(x, INT32_MIN, INT32_MAX);
    }
    return {values_, small};
  }

  Type type_;
  bool centred_, biased_;
  const uint8_t* input_;
  CycleReader zero_point_, bias_;
  TailBuffer tail_;
  alignas(kCacheLine) int32_t values_[kChunk];
};

class Dequantize final : public Step {
 public:
  explicit Dequantize(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        integers_(fields),
        scale_(channel_cycle(fields, "scale")) {}

  std::string kernel() const override { return "dequantize"; }

  void run(const Run& run) const override {
    const size_t size = run.live(integers_.size);
    run.threads.for_ranges(size, kChunk, size / 2, [&](size_t begin, size_t end) {
      IntegerReader reader(integers_, run.at(input_), run.at<int32_t>(integers_.bias));
      CycleReader scales(scale_);
      TailBuffer tail;
      for_chunks(begin, end, [&](Chunk chunk) {
        const int32_t* scale = scales.at(chunk.first);
        reader.read_lazily(chunk, [&](auto value) {
          tail.write(run.at(output_), sizeof(float), chunk, [=](uint8_t* to) {
            for (size_t i = 0; i < chunk.count; i += kLanes) {
              fetch_ahead(to + 4 * i);
              store(to + 4 * i, to_float(value(i)) * load<F32>(scale + i));
            }
          });
        });
      });
    });
  }

 private:
  Operand input_, output_;
  Integers integers_;
  Cycle scale_;
};

// `rescale` of products/rescale.h, exact over the whole range.
int64_t rescale_wide(Rule rule, int64_t x, int32_t multiplier, int32_t exponent) {
  const auto up = [](int64_t value, int n) { return (value + (int64_t{1} << n >> 1)) >> n; };
  if (rule == Rule::kFloat) return round_wide(float(x) * load<float>(&multiplier), false);
  if (rule == Rule::kSingle) return up(x * multiplier, 31 - exponent);
  const int64_t shifted =
      clamp<int64_t>(x * (int64_t{1} << max(exponent, 0)), INT32_MIN, INT32_MAX);
  const int64_t y = up(shifted * multiplier, 31), magnitude = up(std::abs(y), max(-exponent, 0));
  return y < 0 ? -magnitude : magnitude;
}

class Requantize final : public Step {
 public:
  explicit Requantize(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        integers_(fields),
        levels_(fields),
        rule_(fields.has("rescale") ? Rule(fields.integer("rescale.rule")) : Rule::kDouble),
        multiplier_(channel_cycle(fields, "rescale.multiplier")),
        exponent_(channel_cycle(fields, "rescale.exponent")) {
    const auto* exponents = static_cast<const int32_t*>(exponent_.values);
    quick_ = exponents && rule_ != Rule::kFloat && levels_.type != Type::kInt32 &&
             *std::max_element(exponents, exponents + exponent_.count) <= 0;
    const bool bytes = size_of(integers_.type) == 1 && size_of(levels_.type) == 1;
    tabulated_ = bytes && !integers_.bias_count && integers_.zero_point.count == 1 &&
                 multiplier_.count == 1 && exponent_.count == 1 && levels_.uniform();
    if (!tabulated_) return;
    uint8_t patterns[256];
    for (size_t i = 0; i < 256; ++i) patterns[i] = i;
    convert(patterns, nullptr, table_, 0, 256);
  }

  std::string kernel() const override { return tabulated_ ? "requantize_table" : "requantize"; }

  void run(const Run& run) const override {
    const uint8_t* input = run.at(input_);
    uint8_t* output = run.at(output_);
    const size_t size = run.live(integers_.size);
    run.threads.for_ranges(size, kChunk, size / 2, [&](size_t begin, size_t end) {
      if (tabulated_) return look_up(table_, input + begin, output + begin, end - begin);
      convert(input, run.at<int32_t>(integers_.bias), output, begin, end);
    });
  }

 private:
  void convert(const uint8_t* input, const int32_t* bias, uint8_t* output, size_t begin,
               size_t end) const {
    IntegerReader reader(integers_, input, bias);
    CycleReader multipliers(multiplier_), exponents(exponent_);
    LevelWriter writer(levels_, output, input, integers_.type);
    for_chunks(begin, end, [&](Chunk chunk) {
      const int32_t *m = multipliers.at(chunk.first), *e = exponents.at(chunk.first);
      const auto quickly = [&](auto value) { write_quickly(value, m, e, writer, chunk); };
      if (quick_ && reader.read_if_small(chunk, quickly)) return;
      const auto [x, small] = reader.read(chunk);
      if (quick_ && small) return quickly([x = x](size_t i) { return load<I32>(x + i); });
      write(x, m, e, writer, chunk);
    });
  }

  void write(const int32_t* x, const int32_t* m, const int32_t* e, LevelWriter& writer,
             Chunk chunk) const {
    const Rule rule = rule_;
    if (levels_.type == Type::kInt32) {
      return writer.write_wide(
          chunk, [=](size_t i) { return m ? rescale_wide(rule, x[i], m[i], e[i]) : x[i]; });
    }
    writer.write(chunk, [=](size_t i) __attribute__((always_inline)) {
      const I32 value = load<I32>(x + i);
      return bounded(m ? rescale(rule, value, load<I32>(m + i), load<I32>(e + i)) : value,
                     splat<I32>(kFarOut));
    });
  }

  // For small values.
  template <class Value>
  void write_quickly(Value value, const int32_t* m, const int32_t* e, LevelWriter& writer,
                     Chunk chunk) const {
    if (rule_ == Rule::kDouble) return write_by<Rule::kDouble>(value, m, e, writer, chunk);
    write_by<Rule::kSingle>(value, m, e, writer, chunk);
  }

  template <Rule TheRule, class Value>
  static GEMMSERVE_INLINE void write_by(Value value, const int32_t* m, const int32_t* e,
                                        LevelWriter& writer, Chunk chunk) {
    writer.write(chunk, [=](size_t i) __attribute__((always_inline)) {
      QuickRescaler rescaler;
      rescaler.set_fixed(TheRule, load<I32>(m + i), load<I32>(e + i));
      constexpr Form kForm = TheRule == Rule::kDouble ? Form::kSignedFixed : Form::kFixed;
      return rescaler.apply<kForm>(value(i));
    });
  }

  Operand input_, output_;
  Integers integers_;
  Levels levels_;
  Rule rule_;
  Cycle multiplier_, exponent_;
  bool quick_;      // to 8 or 16 bits, by fixed-point multipliers under 1
  bool tabulated_;  // 8 bits to 8 bits, alike in all channels
  uint8_t table_[256];
};

}  // namespace

Step* make_dequantize(const Fields& fields, const Isa&) { return new Dequantize(fields); }
Step* make_requantize(const Fields& fields, const Isa&) { return new Requantize(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
