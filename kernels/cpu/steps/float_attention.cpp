// Attention in float32. attention.h has the method.
#include "steps/attention.h"
#include "steps/polynomials.h"
#include "steps/transpose.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kPanels = 4, kTile = kPanels * kLanes;  // of queries
constexpr float kLeastExponent = -64;

class FloatAttention final : public Attention {
 public:
  FloatAttention(const Fields& fields, const Isa& isa)
      : Attention(fields), kernel_(isa.kernels.floats) {}

  std::string kernel() const override { return "attention_f32"; }

  void run(const Run& run) const override {
    share_heads<float, Worker>(*this, run, kernel_.macs_per_cycle);
  }

 private:
  class Worker;

  const MatrixKernel& kernel_;
};

class FloatAttention::Worker {
 public:
  Worker(const FloatAttention& step, size_t longest)
      : step_(step),
        depth_(step.depth_),
        keys_(round_up(longest, kLanes)),
        memory_(4 * (depth_ * (keys_ + 2 * kTile) + 2 * keys_ * kTile)),
        values_(memory_.data<float>()),
        queries_(values_ + depth_ * keys_),
        sums_(queries_ + depth_ * kTile),
        scores_(sums_ + depth_ * kTile),
        weights_(scores_ + keys_ * kTile) {}

  void attend(const Head<float>& head, StopFlag stop) const {
    const size_t width = step_.width_;
    transpose(head.values, 3 * width, values_, keys_, depth_, head.length);
    for (size_t first = 0; first < head.length; first += kTile) {
      stop.check();
      const Range queries{first, min(first + kTile, head.length)};
      const Range keys = step_.keys_for(queries, head.length);
      const size_t panels = divide_up(queries.size(), kLanes);
      for (size_t p = 0; p < panels; ++p) {
        const size_t query = first + p * kLanes, count = min(kLanes, queries.end - query);
        float* panel = queries_ + p * depth_ * kLanes;
        if (count < kLanes) std::fill_n(panel, depth_ * kLanes, 0.0f);
        transpose(head.queries + query * 3 * width, 3 * width, panel, kLanes, depth_, count);
      }
      multiply(head.keys + keys.begin * 3 * width, 3 * width, keys.size(), depth_, queries_, panels,
               scores_);
      F32 totals[kPanels];
      for (size_t p = 0; p < panels; ++p) {
        const float* mask = head.mask ? head.mask + keys.begin : nullptr;
        totals[p] = weigh(step_.positions(head, first + p * kLanes, keys), mask, keys.size(), p);
      }
      multiply(values_ + keys.begin, keys_, depth_, keys.size(), weights_, panels, sums_);
      for (size_t p = 0; p < panels; ++p) {
        divide(sums_ + p * kLanes, totals[p], queries.size() - p * kLanes);
      }
      transpose(sums_, kTile, head.output + first * width, width, queries.size(), depth_);
    }
  }

 private:
  // sums[rows][kTile] = a[rows][depth] · b[panels][depth][kLanes]
  void multiply(const float* a, size_t a_stride, size_t rows, size_t depth, const float* b,
                size_t panels, float* sums) const {
    step_.kernel_.multiply({reinterpret_cast<const uint8_t*>(a),
                            reinterpret_cast<const uint8_t*>(b), reinterpret_cast<uint8_t*>(sums),
                            4 * a_stride, depth * kVectorBytes, 4 * kTile, rows, panels, depth});
  }

  // Turns one panel of scores into weights, and gives their totals.
  F32 weigh(const Positions positions, const float* mask, size_t count, size_t panel) const {
    const float *scores = scores_ + panel * kLanes, scale = step_.scale_;
    float* weights = weights_ + panel * count * kLanes;
    F32 largest = splat<F32>(-INFINITY), total{};
    for (size_t key = 0; key < count; ++key) {
      F32 score = load<F32>(scores + key * kTile) * scale + positions.bias_of(key);
      if (mask) score += mask[key];
      store(weights + key * kLanes, score);
      largest = max(positions.if_seen(key, score, -INFINITY), largest);
    }
    for (size_t key = 0; key < count; ++key) {
      const F32 exponent = load<F32>(weights + key * kLanes) - largest;
      const F32 weight = positions.if_seen(key, exp2(max(splat<F32>(kLeastExponent), exponent)), 0);
      store(weights + key * kLanes, weight);
      total += weight;
    }
    return total;
  }

  // Only the first `queries` lanes of the panel mean anything.
  void divide(float* sums, F32 total, size_t queries) const {
    const F32 factor = 1 / total;
    I32 largest{};
    for (size_t d = 0; d < depth_; ++d) {
      const F32 average = (load<F32>(sums + d * kTile) + 0.0f) * factor;
      store(sums + d * kTile, average);
      largest = max(largest, I32(magnitude(average)));
    }
    const I32 infinite = largest >= I32(splat<F32>(INFINITY));
    if (any(infinite & (lane_numbers() < int32_t(queries)))) throw NotFinite{step_.label_};
  }

  const FloatAttention& step_;
  const size_t depth_, keys_;
  const Scratch memory_;
  float* const values_;   // [d][key]
  float* const queries_;  // [panel][d][lane]
  float* const sums_;     // [d][query]
  float* const scores_;   // [key][query]
  float* const weights_;  // [panel][key][lane]
};

}  // namespace

Step* make_float_attention(const Fields& fields, const Isa& isa) {
  return new FloatAttention(fields, isa);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
