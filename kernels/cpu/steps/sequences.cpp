// PoolSequences: from rows to sequences.
#include <cmath>

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

class PoolSequences final : public Step {
  enum class Pooling { kFirst, kLast, kMax, kMean, kRootMean };

 public:
  explicit PoolSequences(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        ends_(fields.operand("ends")),
        skipped_(fields.operand("skipped")),
        sequences_(fields.live_size("ends")),
        size_(fields.live_size("input")),
        width_(fields.shape("input")[1]),
        pooling_(Pooling(fields.integer("pooling"))) {}

  std::string kernel() const override { return "pool_sequences"; }

  void run(const Run& run) const override {
    const int32_t *ends = run.at<int32_t>(ends_), *skipped = run.at<int32_t>(skipped_);
    const size_t cycles = run.live(size_) / 8;
    run.threads.for_ranges(run.live(sequences_), 1, cycles, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        const size_t first = (i ? ends[i - 1] : 0) + (skipped ? skipped[i] : 0);
        pool(run.at<float>(input_) + first * width_, ends[i] - first,
             run.at<float>(output_) + i * width_);
      }
    });
  }

 private:
  void pool(const float* rows, size_t count, float* to) const {
    const size_t width = width_;
    if (pooling_ == Pooling::kFirst || pooling_ == Pooling::kLast) {
      return void(
          std::copy_n(pooling_ == Pooling::kFirst ? rows : rows + (count - 1) * width, width, to));
    }
    const bool largest = pooling_ == Pooling::kMax;
    const float divisor = pooling_ == Pooling::kMean ? count : std::sqrt(float(count));
    for_vectors(width, [=](size_t i, size_t size) __attribute__((always_inline)) {
      F32 pooled = splat<F32>(largest ? -INFINITY : 0);
      for (size_t row = 0; row < count; ++row) {
        const F32 x = load_first<F32>(rows + row * width + i, size);
        pooled = largest ? max(x, pooled) : pooled + x;
      }
      store_first(to + i, largest ? pooled : canonical(pooled / divisor), size);
    });
  }

  Operand input_, output_, ends_, skipped_;
  Length sequences_, size_;
  size_t width_;
  Pooling pooling_;
};

}  // namespace

Step* make_pool_sequences(const Fields& fields, const Isa&) { return new PoolSequences(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
