// Attention. A task is one head of one sequence, and takes its queries a tile at a time.
//
// Each query has a lane, so the softmax is plain arithmetic down the keys with nothing across
// lanes, and both products are the instruction set's float32 matrix kernel:
//
//   scores[key][query] = keys · queriesᵀ        sums[d][query] = valuesᵀ · weights[key][query]
#include <cmath>

#include "steps/lanes.h"
#include "steps/polynomials.h"
#include "steps/transpose.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kPanels = 4, kTile = kPanels * kLanes;  // of queries
constexpr float kLeastExponent = -64;

// One head of one sequence.
struct Head {
  const float *queries, *keys, *values;
  float* output;
  const float* bias;
  size_t length;
};

// A thread's working memory, for sequences up to a length.
struct Workspace {
  Workspace(size_t longest, size_t depth)
      : keys(round_up(longest, kLanes)),
        memory(4 * (depth * (keys + 2 * kTile) + 2 * keys * kTile + 2 * keys + kTile)),
        values(memory.data<float>()),
        queries(values + depth * keys),
        sums(queries + depth * kTile),
        scores(sums + depth * kTile),
        weights(scores + keys * kTile),
        bias(weights + keys * kTile) {}

  const size_t keys;
  const Scratch memory;
  float* const values;   // [d][key]
  float* const queries;  // [panel][d][lane]
  float* const sums;     // [d][query]
  float* const scores;   // [key][query]
  float* const weights;  // [panel][key][lane]
  float* const bias;     // [length - 1 + query - key]
};

struct Range {
  size_t size() const { return end - begin; }

  size_t begin, end;
};

class Attention final : public Step {
 public:
  Attention(const Fields& fields, const Isa& isa)
      : multiply_(isa.kernels.floats.multiply),
        input_(fields.operand("input")),
        output_(fields.operand("output")),
        ends_(fields.operand("ends")),
        bias_(fields.operand("bias")),
        sequences_(fields.live_size("ends")),
        heads_(fields.shape("output")[1]),
        depth_(fields.shape("output")[2]),
        bias_width_(fields.has("bias") ? fields.shape("bias")[1] : 0),
        reach_(fields.integer(fields.has("reach") ? "reach" : "longest")),
        scale_(fields.real("scale")),
        label_(fields.text("label")) {}

  std::string kernel() const override { return "attention"; }

  void run(const Run& run) const override {
    const int32_t* ends = run.at<int32_t>(ends_);
    const size_t sequences = run.live(sequences_), width = heads_ * depth_;
    size_t longest = 0, pairs = 0;
    for (size_t i = 0; i < sequences; ++i) {
      const size_t length = ends[i] - (i ? ends[i - 1] : 0);
      longest = max(longest, length);
      pairs += round_up(length, kLanes) * min(length, 2 * reach_ + kTile);
    }
    const size_t cycles = pairs * heads_ * (depth_ + 8) / kLanes;
    run.threads.share(run.threads.count_for(cycles), sequences * heads_, [&](Tasks& tasks) {
      const Workspace workspace(longest, depth_);
      for (size_t task; tasks.next(task);) {
        const size_t sequence = task / heads_, head = task % heads_;
        const size_t start = sequence ? ends[sequence - 1] : 0;
        const float* queries = run.at<float>(input_) + start * 3 * width + head * depth_;
        attend({queries, queries + width, queries + 2 * width,
                run.at<float>(output_) + start * width + head * depth_,
                bias_width_ ? run.at<float>(bias_) + head * bias_width_ : nullptr,
                ends[sequence] - start},
               workspace, run.stop);
      }
    });
  }

 private:
  void attend(const Head& head, const Workspace& space, StopFlag stop) const {
    const size_t width = heads_ * depth_;
    transpose(head.values, 3 * width, space.values, space.keys, depth_, head.length);
    if (head.bias) spread_bias(head, space.bias);
    for (size_t first = 0; first < head.length; first += kTile) {
      stop.check();
      const Range queries{first, min(first + kTile, head.length)};
      const Range keys{first - min(first, reach_), min(queries.end + reach_, head.length)};
      const size_t panels = divide_up(queries.size(), kLanes);
      for (size_t p = 0; p < panels; ++p) {
        const size_t query = first + p * kLanes, count = min(kLanes, queries.end - query);
        float* panel = space.queries + p * depth_ * kLanes;
        if (count < kLanes) std::fill_n(panel, depth_ * kLanes, 0.0f);
        transpose(head.queries + query * 3 * width, 3 * width, panel, kLanes, depth_, count);
      }
      multiply(head.keys + keys.begin * 3 * width, 3 * width, keys.size(), depth_, space.queries,
               panels, space.scores);
      F32 totals[kPanels];
      for (size_t p = 0; p < panels; ++p) totals[p] = weigh(head, space, queries, keys, p);
      multiply(space.values + keys.begin, space.keys, depth_, keys.size(), space.weights, panels,
               space.sums);
      for (size_t p = 0; p < panels; ++p) {
        divide(space.sums + p * kLanes, totals[p], queries.size() - p * kLanes);
      }
      transpose(space.sums, kTile, head.output + first * width, width, queries.size(), depth_);
    }
  }

  // sums[rows][kTile] = a[rows][depth] · b[panels][depth][kLanes]
  void multiply(const float* a, size_t a_stride, size_t rows, size_t depth, const float* b,
                size_t panels, float* sums) const {
    multiply_({reinterpret_cast<const uint8_t*>(a), reinterpret_cast<const uint8_t*>(b),
               reinterpret_cast<uint8_t*>(sums), 4 * a_stride, depth * kVectorBytes, 4 * kTile,
               rows, panels, depth});
  }

  void spread_bias(const Head& head, float* spread) const {
    const ptrdiff_t middle = bias_width_ / 2, last = head.length - 1;
    for (ptrdiff_t i = 0; i < 2 * last + ptrdiff_t(kLanes); ++i) {
      spread[i] = head.bias[middle + clamp(last - i, -middle, middle)];
    }
  }

  // Turns one panel of scores into weights, and gives their totals.
  F32 weigh(const Head& head, const Workspace& space, Range queries, Range keys,
            size_t panel) const {
    const size_t first = queries.begin + panel * kLanes, count = keys.size();
    const float* scores = space.scores + panel * kLanes;
    const float* bias = head.bias ? space.bias + head.length - 1 + first - keys.begin : nullptr;
    float* weights = space.weights + panel * count * kLanes;
    const bool windowed = reach_ + 1 < head.length;
    const I32 offsets = lane_numbers() + int32_t(first - keys.begin + reach_);
    const auto if_seen = [=, span = uint32_t(2 * reach_)](
                             size_t key, F32 x, float otherwise) __attribute__((always_inline)) {
      if (!windowed) return x;
      return U32(offsets - int32_t(key)) <= span ? x : splat<F32>(otherwise);
    };
    const float scale = scale_;
    F32 largest = splat<F32>(-INFINITY), total{};
    for (size_t key = 0; key < count; ++key) {
      F32 score = load<F32>(scores + key * kTile) * scale;
      if (bias) score += load<F32>(bias - key);
      store(weights + key * kLanes, score);
      largest = max(if_seen(key, score, -INFINITY), largest);
    }
    for (size_t key = 0; key < count; ++key) {
      const F32 exponent = load<F32>(weights + key * kLanes) - largest;
      const F32 weight = if_seen(key, exp2(max(splat<F32>(kLeastExponent), exponent)), 0);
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
    if (any(infinite & (lane_numbers() < int32_t(queries)))) throw NotFinite{label_};
  }

  void (*multiply_)(const Block&);
  Operand input_, output_, ends_, bias_;
  Length sequences_;
  size_t heads_, depth_, bias_width_, reach_;
  float scale_;
  std::string label_;
};

}  // namespace

Step* make_attention(const Fields& fields, const Isa& isa) { return new Attention(fields, isa); }

}  // namespace gemmserve::GEMMSERVE_LAYER
