// Gather, Resample and CumulativeSum, which each work on the middle axis of three.
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// Goes through the rows of an output of [outer, count, inner].
class RowsStep : public Step {
 protected:
  RowsStep(const Fields& fields, Fields::Path input)
      : input_(fields.operand(input)),
        output_(fields.operand("output")),
        outer_(fields.live_length("output", 0)),
        count_(fields.live_length("output", 1)),
        length_(fields.shape(input)[1]),
        inner_(fields.shape("output")[2]) {}

  // Calls `work(row, outer index, middle index)`.
  template <class Work>
  void for_rows(const Run& run, size_t cycles_each, const Work& work) const {
    const size_t count = run.live(count_), rows = run.live(outer_) * count;
    run.threads.for_ranges(rows, 1, rows * cycles_each, [&](size_t begin, size_t end) {
      for (size_t row = begin, outer = row / count, middle = row % count; row < end; ++row) {
        work(row, outer, middle);
        if (++middle == count) middle = 0, ++outer;
      }
    });
  }

  const Operand input_, output_;
  const Length outer_, count_;
  const size_t length_, inner_;
};

class Gather final : public RowsStep {
 public:
  explicit Gather(const Fields& fields)
      : RowsStep(fields, "table"),
        indices_(fields.operand("indices")),
        shared_(fields.shape("indices")[0] == 1),
        width_(inner_ * size_of(fields.type("table"))) {}

  std::string kernel() const override { return "gather"; }

  void run(const Run& run) const override {
    const int32_t* indices = run.at<int32_t>(indices_);
    const uint8_t* table = run.at(input_);
    uint8_t* output = run.at(output_);
    for_rows(run, width_ / 8 + 10, [&](size_t row, size_t outer, size_t middle) {
      const size_t entry = clamp(indices[shared_ ? middle : row], 0, int32_t(length_ - 1));
      const uint8_t* from = table + (outer * length_ + entry) * width_;
      if (width_ <= kVectorBytes) return copy_short(output + row * width_, from, width_);
      std::memcpy(output + row * width_, from, width_);
    });
  }

 private:
  Operand indices_;
  bool shared_;
  size_t width_;  // in bytes
};

class Resample final : public RowsStep {
 public:
  explicit Resample(const Fields& fields)
      : RowsStep(fields, "input"),
        taps_(fields.array<int32_t>("taps")),
        weights_(fields.array<float>("weights")),
        each_(fields.shape("taps")[1]) {}

  std::string kernel() const override { return "resample"; }

  void run(const Run& run) const override {
    const float* input = run.at<float>(input_);
    float* output = run.at<float>(output_);
    const size_t inner = inner_, each = each_;
    for_rows(run, each * (inner / 4 + 5), [&](size_t row, size_t outer, size_t middle) {
      const float *x = input + outer * length_ * inner, *weights = weights_ + middle * each;
      const int32_t* taps = taps_ + middle * each;
      for_vectors(inner, [=](size_t i, size_t size) __attribute__((always_inline)) {
        F32 sum{};
        for (size_t t = 0; t < each; ++t) {
          sum = fma(load_first<F32>(x + taps[t] * inner + i, size), splat<F32>(weights[t]), sum);
        }
        store_first(output + row * inner + i, canonical(sum), size);
      });
    });
  }

 private:
  const int32_t* taps_;
  const float* weights_;
  size_t each_;
};

template <class V>
class CumulativeSum final : public RowsStep {
 public:
  explicit CumulativeSum(const Fields& fields) : RowsStep(fields, "input") {}

  std::string kernel() const override { return "cumulative_sum"; }

  void run(const Run& run) const override {
    const size_t across = divide_up(inner_, kLanes), lines = run.live(outer_) * across;
    const size_t length = run.live(count_);
    run.threads.for_ranges(lines, 1, lines * length * 5, [&](size_t begin, size_t end) {
      for (size_t line = begin; line < end; ++line) {
        const size_t column = line % across * kLanes, size = 4 * (inner_ - column);
        V sum{};
        for (size_t i = 0, at = line / across * length * inner_ + column; i < length; ++i) {
          sum += load_first<V>(run.at(input_) + 4 * (at + i * inner_), size);
          store_first(run.at(output_) + 4 * (at + i * inner_), finished_sum(sum), size);
        }
      }
    });
  }
};

}  // namespace

Step* make_gather(const Fields& fields, const Isa&) { return new Gather(fields); }
Step* make_resample(const Fields& fields, const Isa&) { return new Resample(fields); }

Step* make_cumulative_sum(const Fields& fields, const Isa&) {
  if (fields.type("input") == Type::kFloat32) return new CumulativeSum<F32>(fields);
  return new CumulativeSum<I32>(fields);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
