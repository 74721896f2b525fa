// What both kinds of attention share. A task is one head of one sequence, and takes its queries a
// tile at a time.
//
// Each query has a lane, so the softmax is plain arithmetic down the keys with nothing across
// lanes, and both products are one of the instruction set's matrix kernels:
//
//   scores[key][query] = keys · queriesᵀ        sums[d][query] = valuesᵀ · weights[key][query]
#pragma once

#include <cmath>

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {

struct Range {
  size_t size() const { return end - begin; }

  size_t begin, end;
};

// One head of one sequence.
template <class T>
struct Head {
  const T *queries, *keys, *values;
  T* output;
  size_t length;
  const float* bias;  // null, or [length - 1 + query - key]
  const float* mask;  // null, or [key]
};

// How a panel of queries lies to a range of keys, which are counted from its start.
struct Positions {
  GEMMSERVE_INLINE F32 bias_of(size_t key) const { return bias ? load<F32>(bias - key) : F32{}; }

  GEMMSERVE_INLINE F32 if_seen(size_t key, F32 x, float otherwise) const {
    if (!windowed) return x;
    return U32(offsets - int32_t(key)) <= span ? x : splat<F32>(otherwise);
  }

  const float* bias;
  bool windowed;
  I32 offsets;
  uint32_t span;
};

class Attention : public Step {
 protected:
  explicit Attention(const Fields& fields)
      : heads_(fields.shape("output")[1]),
        depth_(fields.shape("output")[2]),
        width_(heads_ * depth_),
        scale_(fields.real("scale")),
        label_(fields.text("label")),
        input_(fields.operand("input")),
        output_(fields.operand("output")),
        ends_(fields.operand("ends")),
        bias_(fields.operand("bias")),
        mask_(fields.operand("mask")),
        sequences_(fields.live_size("ends")),
        bias_width_(fields.has("bias") ? fields.shape("bias")[1] : 0),
        reach_(fields.integer(fields.has("reach") ? "reach" : "longest")) {}

  // Each thread makes a `Worker(step, longest)`, and calls its `attend(head, stop)`.
  template <class T, class Worker, class Derived>
  void share_heads(const Derived& step, const Run& run, size_t macs_per_cycle) const {
    const int32_t* ends = run.at<int32_t>(ends_);
    const size_t sequences = run.live(sequences_);
    size_t longest = 0, cycles = 0;
    for (size_t i = 0; i < sequences; ++i) {
      const size_t length = ends[i] - (i ? ends[i - 1] : 0);
      const size_t pairs = round_up(length, kLanes) * min(length, 2 * reach_ + 4 * kLanes);
      longest = max(longest, length);
      cycles += pairs * 2 * depth_ / macs_per_cycle + (8 * pairs + 32 * length * depth_) / kLanes;
    }
    const size_t threads = run.threads.count_for(cycles * heads_);
    run.threads.share(threads, sequences * heads_, [&](Tasks& tasks) {
      const Scratch spread(bias_width_ ? 4 * (2 * longest + kLanes) : 0);
      Worker worker(step, longest);
      for (size_t task; tasks.next(task);) {
        const size_t sequence = task / heads_, head = task % heads_;
        const size_t start = sequence ? ends[sequence - 1] : 0, length = ends[sequence] - start;
        const T* queries = run.at<T>(input_) + start * 3 * width_ + head * depth_;
        float* const bias = bias_width_ ? spread.data<float>() : nullptr;
        if (bias) spread_bias(run.at<float>(bias_) + head * bias_width_, length, bias);
        const float* mask = run.at(mask_) ? run.at<float>(mask_) + start : nullptr;
        worker.attend({queries, queries + width_, queries + 2 * width_,
                       run.at<T>(output_) + start * width_ + head * depth_, length, bias, mask},
                      run.stop);
      }
    });
  }

  // Those that any of these queries sees, widened to multiples of `unit` within the sequence.
  Range keys_for(Range queries, size_t length, size_t unit = 1) const {
    return {(queries.begin - min(queries.begin, reach_)) / unit * unit,
            min(round_up(queries.end + reach_, unit), length)};
  }

  template <class T>
  GEMMSERVE_INLINE Positions positions(const Head<T>& head, size_t query, Range keys) const {
    return {head.bias ? head.bias + head.length - 1 + query - keys.begin : nullptr,
            reach_ + 1 < head.length, lane_numbers() + int32_t(query - keys.begin + reach_),
            uint32_t(2 * reach_)};
  }

  const size_t heads_, depth_, width_;
  const float scale_;
  const std::string label_;

 private:
  void spread_bias(const float* bias, size_t length, float* spread) const {
    const ptrdiff_t middle = bias_width_ / 2, last = length - 1;
    for (ptrdiff_t i = 0; i < 2 * last + ptrdiff_t(kLanes); ++i) {
      spread[i] = bias[middle + clamp(last - i, -middle, middle)];
    }
  }

  Operand input_, output_, ends_, bias_, mask_;
  Length sequences_;
  size_t bias_width_, reach_;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
