// Normalize and Rotary, which each turn one row of floats into another.
#include "steps/halves.h"
#include "steps/layer_norm.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

class Normalize final : public Step {
 public:
  explicit Normalize(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        scale_(fields.operand("scale")),
        bias_(fields.operand("bias")),
        rows_(fields.live_length("input", 0)),
        length_(fields.shape("input")[1]),
        epsilon_(fields.real("epsilon")) {}

  std::string kernel() const override { return "normalize"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_);
    const LayerNorm norm{length_, epsilon_, run.at<float>(scale_), run.at<float>(bias_)};
    run.threads.for_ranges(rows, 1, rows * (length_ / 3 + 80), [&](size_t begin, size_t end) {
      for (size_t at = begin * length_; at < end * length_; at += length_) {
        norm.apply(run.at<float>(input_) + at, run.at<float>(output_) + at);
      }
    });
  }

 private:
  Operand input_, output_, scale_, bias_;
  Length rows_;
  size_t length_;
  float epsilon_;
};

template <class T>
class Rotary final : public Step {
 public:
  explicit Rotary(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        angles_(fields.operand("angles")),
        rows_(fields.live_length("input", 0)),
        heads_(fields.shape("input")[1]),
        depth_(fields.shape("input")[2]),
        turned_(fields.integer("turned")) {}

  std::string kernel() const override { return "rotary"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), width = heads_ * depth_, half = depth_ / 2;
    run.threads.for_ranges(rows, 1, rows * width / 4, [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; ++row) {
        const float* angles = run.at<float>(angles_) + row * depth_;
        const T* x = run.at<T>(input_) + row * width;
        T* y = run.at<T>(output_) + row * width;
        for (size_t head = 0; head < turned_; ++head, x += depth_, y += depth_) {
          for_vectors(half, [=](size_t i, size_t size) __attribute__((always_inline)) {
            const F32 cos = load_first<F32>(angles + i, size);
            const F32 sin = load_first<F32>(angles + half + i, size);
            const F32 first = load_floats(x + i, size / 4);
            const F32 second = load_floats(x + half + i, size / 4);
            store_floats(y + i, canonical(first * cos - second * sin), size / 4);
            store_floats(y + half + i, canonical(second * cos + first * sin), size / 4);
          });
        }
        std::copy_n(x, (heads_ - turned_) * depth_, y);
      }
    });
  }

 private:
  Operand input_, output_, angles_;
  Length rows_;
  size_t heads_, depth_, turned_;
};

}  // namespace

Step* make_normalize(const Fields& fields, const Isa&) { return new Normalize(fields); }

Step* make_rotary(const Fields& fields, const Isa&) {
  if (fields.type("input") == Type::kFloat16) return new Rotary<Half>(fields);
  return new Rotary<float>(fields);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
