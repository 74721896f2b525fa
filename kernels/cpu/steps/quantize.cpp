// Quantize and QuantizeRows.
#include <cfloat>
#include <cmath>

#include "products/bytes.h"
#include "steps/levels.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

GEMMSERVE_INLINE I32 round_ties_away(F32 x) {
  const I32 even = round_to_int(x);
  const F32 rest = x - to_float(even);
  return even - ((rest == 0.5f) & (x > 0)) + ((rest == -0.5f) & (x < 0));
}

class Quantize final : public Step {
 public:
  explicit Quantize(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        size_(fields.live_size("input")),
        scale_(channel_cycle(fields, "scale")),
        levels_(fields),
        ties_away_(fields.integer("ties_away")),
        label_(fields.text("label")) {}

  std::string kernel() const override { return "quantize"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_);
    run.threads.for_ranges(size, kChunk, size / 2, [&](size_t begin, size_t end) {
      CycleReader scales(scale_);
      LevelWriter writer(levels_, run.at(output_), run.at(input_), Type::kFloat32);
      TailBuffer tail;
      for_chunks(begin, end, [&](Chunk chunk) {
        const uint8_t* x = tail.read(run.at(input_), sizeof(float), chunk);
        const bool numbers = quantize(x, scales.at(chunk.first), writer, chunk);
        if (!numbers && !label_.empty()) throw NotFinite{label_};
      });
    });
  }

 private:
  // Returns false if it met a NaN.
  bool quantize(const uint8_t* x, const int32_t* scale, LevelWriter& writer, Chunk chunk) const {
    I32 nan{};
    const auto quotient = [=, &nan](size_t i) __attribute__((always_inline)) {
      const F32 value = load<F32>(x + 4 * i);
      nan |= value != value;
      return bounded(value / load<F32>(scale + i), splat<F32>(kFarOut));
    };
    if (levels_.type == Type::kInt32) {
      writer.write_wide(chunk, [&](size_t i) {
        const float value = load<float>(x + 4 * i);
        nan |= value != value;
        return round_wide(value / load<float>(scale + i), ties_away_);
      });
    } else if (ties_away_) {
      writer.write(chunk, [=](size_t i) { return round_ties_away(quotient(i)); });
    } else {
      writer.write(chunk, [=](size_t i) { return round_to_int(quotient(i)); });
    }
    return !any(nan != 0);
  }

  Operand input_, output_;
  Length size_;
  Cycle scale_;
  Levels levels_;
  bool ties_away_;
  std::string label_;
};

class QuantizeRows final : public Step {
 public:
  explicit QuantizeRows(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        scale_(fields.operand("scale")),
        rows_(fields.live_length("input", 0)),
        length_(fields.live_length("input", 1)),
        label_(fields.text("label")) {}

  std::string kernel() const override { return "quantize_rows"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), length = run.live(length_);
    run.threads.for_ranges(rows, 1, rows * (length / 2 + 30), [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; ++row) {
        const float* x = run.at<float>(input_) + row * length;
        const float scale = run.at<float>(scale_)[row] = scale_of(x, length);
        quantize(x, scale, run.at(output_) + row * length, length);
      }
    });
  }

 private:
  // Magnitudes are ordered as their bits are, with infinity and NaN on top.
  float scale_of(const float* x, size_t length) const {
    I32 bits{};
    for (size_t i = 0; i < length; i += kLanes) {
      bits = max(bits, load_first<I32>(x + i, (length - i) * 4) & INT32_MAX);
    }
    const int32_t largest = largest_lane(bits);
    const float scale = load<float>(&largest) / 127;
    if (!std::isfinite(scale)) throw NotFinite{label_};
    return scale < FLT_MIN ? 1 : scale;
  }

  static void quantize(const float* x, float scale, uint8_t* to, size_t length) {
    const ByteNarrower narrow(Type::kInt8, 0, INT8_MIN, INT8_MAX);
    for (size_t i = 0; i < length; i += 4 * kLanes) {
      I32 q[4] = {};
      GEMMSERVE_UNROLL
      for (size_t v = 0, at = i; v < 4; ++v, at += kLanes) {
        if (at < length) q[v] = round_to_int(load_first<F32>(x + at, (length - at) * 4) / scale);
      }
      store_first(to + i, narrow(q), length - i);
    }
  }

  Operand input_, output_, scale_;
  Length rows_, length_;
  std::string label_;
};

}  // namespace

Step* make_quantize(const Fields& fields, const Isa&) { return new Quantize(fields); }
Step* make_quantize_rows(const Fields& fields, const Isa&) { return new QuantizeRows(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
