// TopK. A row is scanned in vectors for values above the kth best so far, which soon become rare.
// They gather in a list that is cut back to the best k whenever it fills, so even a rising row
// takes linear time.
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// Integers in the order of the values.
template <class T>
GEMMSERVE_INLINE I32 keys(const T* from, size_t count) {
  if constexpr (std::is_same_v<T, float>) {
    const I32 bits = load_first<I32>(from, count * 4), size = bits & INT32_MAX, sign = bits >> 31;
    return size > 0x7f800000 ? splat<I32>(INT32_MIN) : (size ^ sign) - sign;
  } else {
    return widen_first(from, count);
  }
}

// A key above an inverted index, so that the better candidate is the greater number.
using Candidate = int64_t;

class Candidates {
 public:
  Candidates(size_t k, size_t length, StopFlag stop)
      : better_{stop},
        k_(k),
        capacity_(min(2 * k + 16, length + 1)),
        scratch_(capacity_ * sizeof(Candidate)) {}

  void clear() { count_ = 0, threshold_ = INT64_MIN; }

  // What a key must exceed. It starts below every key.
  int64_t threshold() const { return threshold_; }

  // Indices must rise from call to call.
  void offer(int32_t key, size_t index) {
    if (key <= threshold_) return;
    list()[count_++] = key * (int64_t{1} << 32) + uint32_t(~index);
    if (count_ == capacity_) cut();
  }

  void write_indices(int32_t* indices) {
    cut();
    std::sort(list(), list() + k_, better_);
    for (size_t i = 0; i < k_; ++i) indices[i] = ~uint32_t(list()[i]);
  }

 private:
  // Sorting a long list takes seconds, so each comparison looks at the flag.
  struct Better {
    bool operator()(Candidate a, Candidate b) const {
      stop.check();
      return a > b;
    }

    StopFlag stop;
  };

  Candidate* list() const { return scratch_.data<Candidate>(); }

  void cut() {
    std::nth_element(list(), list() + k_ - 1, list() + count_, better_);
    count_ = k_;
    threshold_ = list()[k_ - 1] >> 32;
  }

  const Better better_;
  const size_t k_, capacity_;
  const Scratch scratch_;
  size_t count_;
  int64_t threshold_;
};

template <class T>
class TopK final : public Step {
 public:
  explicit TopK(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        indices_(fields.operand("indices")),
        rows_(fields.live_length("input", 0)),
        length_(fields.live_length("input", 1)),
        k_(fields.shape("output")[1]) {}

  std::string kernel() const override { return "top_k"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), length = run.live(length_);
    run.threads.for_ranges(rows, 1, rows * (length / 2 + 200 * k_), [&](size_t begin, size_t end) {
      Candidates candidates(k_, length, run.stop);
      for (size_t row = begin; row < end; ++row) {
        const T* values = run.at<T>(input_) + row * length;
        int32_t* indices = run.at<int32_t>(indices_) + row * k_;
        scan(values, length, candidates);
        candidates.write_indices(indices);
        for (size_t i = 0; i < k_; ++i) run.at<T>(output_)[row * k_ + i] = values[indices[i]];
      }
    });
  }

 private:
  static void scan(const T* values, size_t length, Candidates& candidates) {
    candidates.clear();
    for (size_t i = 0; i < length; i += kLanes) {
      const I32 key = keys(values + i, length - i);
      if (candidates.threshold() >= INT32_MIN && !any(key > int32_t(candidates.threshold())))
        continue;
      int32_t lanes[kLanes];
      store(lanes, key);
      for (size_t j = 0; j < min(kLanes, length - i); ++j) candidates.offer(lanes[j], i + j);
    }
  }

  Operand input_, output_, indices_;
  Length rows_, length_;
  size_t k_;
};

}  // namespace

Step* make_top_k(const Fields& fields, const Isa&) {
  if (fields.type("input") == Type::kFloat32) return new TopK<float>(fields);
  return with_integer_type(fields.type("input"),
                           [&](auto zero) -> Step* { return new TopK<decltype(zero)>(fields); });
}

}  // namespace gemmserve::GEMMSERVE_LAYER
