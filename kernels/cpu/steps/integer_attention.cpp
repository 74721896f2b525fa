// Attention with both products in integers. attention.h has the method.
//
// A weight has 15 bits. A kernel of words takes it whole. A kernel of bytes takes it as
// 256·high + low, both signed, in two panels side by side.
#include "steps/attention.h"
#include "steps/attention_levels.h"
#include "steps/polynomials.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kPanels = 2, kTile = kPanels * kLanes;  // of queries
constexpr size_t kKeysAtOnce = 256;                      // whose sums fit int32

// A weight in the low bits, plus 128 so that its bytes are easily made signed, under fixed bits.
constexpr float kWeightOrigin = 0x1.8p23f + 128;

// Adding the origin rounds to an integer, ties to even.
GEMMSERVE_INLINE I32 weight_of(F32 exponent) {
  const F32 x = max(exponent, splat<F32>(-17)), shifted = x + kWeightOrigin;
  const F32 twice_power = F32(U32(shifted) << 23), rest = x - (shifted - kWeightOrigin);
  const F32 half = polynomial({7675.8604f / 2, 22494.457f / 2, 32000.0f / 2}, rest);
  return I32(fma(half, twice_power, splat<F32>(kWeightOrigin)));
}

GEMMSERVE_INLINE U32 low_halves(I32 a, I32 b) { return U32((a & 0xffff) | b << 16); }

template <size_t Group>
class IntegerAttention final : public Attention {
 public:
  IntegerAttention(const Fields& fields, const MatrixKernel& kernel)
      : Attention(fields), kernel_(kernel) {}

  std::string kernel() const override { return std::string("attention_") + kernel_.name; }

  void run(const Run& run) const override {
    share_heads<Half, Worker>(*this, run, kernel_.macs_per_cycle);
  }

 private:
  class Worker;

  const MatrixKernel& kernel_;
};

template <size_t Group>
class IntegerAttention<Group>::Worker {
  static constexpr size_t kTermBytes = 4 / Group, kParts = Group / 2;  // of a weight
  static constexpr size_t kQueryPanelBytes = kLargestHead / Group * kVectorBytes;
  static constexpr size_t kWeightPanelBytes = kKeysAtOnce / Group * kVectorBytes;

 public:
  Worker(const IntegerAttention& step, size_t longest)
      : step_(step),
        kernel_(step.kernel_),
        depth_(step.depth_),
        key_stride_(round_up(depth_ * kTermBytes, kVectorBytes)),
        value_stride_(spread(longest * kTermBytes)),
        keys_(round_up(longest, 16) * key_stride_),
        values_(round_up(depth_, 16) * value_stride_),
        scores_(round_up(longest, 16) * sizeof(Scores)),
        memory_(sizeof(Tile)),
        tile_(*memory_.data<Tile>()) {
    if (kernel_.enter) kernel_.enter();
  }

  ~Worker() {
    if (kernel_.leave) kernel_.leave();
  }

  void attend(const Head<Half>& head, StopFlag stop) {
    const HeadRows keys = rows(head.keys, {0, head.length});
    const HeadRows values = rows(head.values, {0, head.length});
    if (!key_ranges_.measure(keys) || !value_ranges_.measure(values)) throw NotFinite{step_.label_};
    write_keys<Group>(keys, key_ranges_, {keys_.data(), key_stride_});
    write_values<Group>(values, value_ranges_, {values_.data(), value_stride_});
    for (size_t first = 0; first < head.length; first += kTile) {
      stop.check();
      attend_tile(head, {first, min(first + kTile, head.length)});
    }
  }

 private:
  using Scores = F32[kPanels];  // of one key. The kernel leaves them as int32

  struct Tile {
    alignas(kCacheLine) uint8_t queries[kPanels][kQueryPanelBytes];
    uint8_t weights[kPanels][kParts][kWeightPanelBytes];
    I32 sums[kLargestHead][kPanels][kParts];
    I32 earlier[kLargestHead][kPanels][2];  // the sums of earlier keys, as 65536·[0] + [1]
  };

  HeadRows rows(const Half* data, Range range) const {
    return {data + range.begin * 3 * step_.width_, 3 * step_.width_, depth_, range.size()};
  }

  void attend_tile(const Head<Half>& head, Range queries) {
    const Range keys = step_.keys_for(queries, head.length, kernel_.depth_step);
    const size_t panels = divide_up(queries.size(), kLanes);
    const auto panel = [&](size_t p) {
      return Range{queries.begin + p * kLanes, min(queries.begin + (p + 1) * kLanes, queries.end)};
    };
    F32 scales[kPanels], largest[kPanels];
    for (size_t p = 0; p < panels; ++p) {
      const F32 size =
          write_queries<Group>(rows(head.queries, panel(p)), key_ranges_, tile_.queries[p]);
      if (any(~(size < INFINITY))) throw NotFinite{step_.label_};
      scales[p] = size * (1.0f / 127) * step_.scale_;
    }
    kernel_.multiply({keys_.data() + keys.begin * key_stride_, tile_.queries[0], scores_.data(),
                      key_stride_, kQueryPanelBytes, sizeof(Scores), keys.size(), panels,
                      round_up(depth_, kernel_.depth_step)});
    for (size_t p = 0; p < panels; ++p) {
      largest[p] =
          scale_scores(p, keys.size(), scales[p], step_.positions(head, panel(p).begin, keys));
    }

    I32 totals[kPanels] = {};
    for (size_t first = 0; first < keys.size(); first += kKeysAtOnce) {
      const Range part{first, min(first + kKeysAtOnce, keys.size())};
      if (first > 0) set_sums_aside(panels, first > kKeysAtOnce);
      for (size_t p = 0; p < panels; ++p) totals[p] += weigh(p, part, largest[p]);
      kernel_.multiply({values_.data() + (keys.begin + first) * kTermBytes, tile_.weights[0][0],
                        reinterpret_cast<uint8_t*>(tile_.sums), value_stride_, kWeightPanelBytes,
                        sizeof tile_.sums[0], depth_, panels * kParts,
                        round_up(part.size(), kernel_.depth_step)});
    }
    for (size_t p = 0; p < panels; ++p) {
      write_averages(p, totals[p], keys.size() > kKeysAtOnce, head.output, panel(p));
    }
  }

  // Makes floats of a panel of scores, pads them to four keys, and gives the largest.
  F32 scale_scores(size_t p, size_t count, F32 scale, const Positions positions) const {
    Scores* const scores = scores_.data<Scores>();
    const auto convert = [&](size_t key) __attribute__((always_inline)) {
      const F32 score = fma(to_float(I32(scores[key][p])), scale, positions.bias_of(key));
      return scores[key][p] = positions.if_seen(key, score, -INFINITY);
    };
    F32 largest = splat<F32>(-INFINITY);
    size_t key = 0;
    for (; key + 4 <= count; key += 4) {
      const F32 first = max(convert(key), convert(key + 1));
      largest = max(largest, max(first, max(convert(key + 2), convert(key + 3))));
    }
    for (; key < count; ++key) largest = max(largest, convert(key));
    for (; key % 4; ++key) scores[key][p] = splat<F32>(-INFINITY);
    return largest;
  }

  // Writes the weights of some keys, and gives their total.
  I32 weigh(size_t p, Range keys, F32 largest) const {
    const Scores* const scores = scores_.data<Scores>();
    const I32 origin = I32(splat<F32>(kWeightOrigin));
    uint8_t* to = tile_.weights[p][0];
    I32 total{};
    for (size_t key = keys.begin; key < keys.end; key += 4) {
      I32 w[4];
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) w[i] = weight_of(scores[key + i][p] - largest);
      total += (w[0] + w[1]) + (w[2] + w[3]);
      if constexpr (Group == 4) {
        const U32 even = low_halves(w[0], w[2]), odd = low_halves(w[1], w[3]);
        store(to, (even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00));
        store(to + kWeightPanelBytes, ((even & 0x00ff00ff) | (odd << 8 & 0xff00ff00)) ^ 0x80808080);
      } else {
        store(to, I16(low_halves(w[0], w[1])) - 128);
        store(to + kVectorBytes, I16(low_halves(w[2], w[3])) - 128);
      }
      to += 4 / Group * kVectorBytes;
    }
    return total - origin * int32_t(round_up(keys.size(), 4));
  }

  GEMMSERVE_INLINE I32 sum_of(size_t d, size_t p) const {
    const auto& parts = tile_.sums[d][p];
    return kParts == 1 ? parts[0] : parts[0] * 256 + parts[kParts - 1];
  }

  void set_sums_aside(size_t panels, bool has_earlier) const {
    for (size_t d = 0; d < depth_; ++d) {
      for (size_t p = 0; p < panels; ++p) {
        auto& [high, low] = tile_.earlier[d][p];
        high = (has_earlier ? high : I32{}) + (sum_of(d, p) >> 16);
        low = (has_earlier ? low : I32{}) + (sum_of(d, p) & 0xffff);
      }
    }
  }

  // Both parts are exact as floats, so the whole sum is rounded once.
  GEMMSERVE_INLINE F32 with_earlier(size_t d, size_t p) const {
    const auto& [high, low] = tile_.earlier[d][p];
    return to_float(high + (sum_of(d, p) >> 16)) * 65536 + to_float(low + (sum_of(d, p) & 0xffff));
  }

  void write_averages(size_t p, I32 total, bool has_earlier, Half* output, Range queries) const {
    const F32 factor = 1 / to_float(total);
    for (size_t d = 0; d < depth_; d += kLanes) {
      F32 levels[kLanes];
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) {
        levels[i] = (has_earlier ? with_earlier(d + i, p) : to_float(sum_of(d + i, p))) * factor;
      }
      transpose(levels);
      const ChannelRanges::Channels channels = value_ranges_.from(d);
      Half* to = output + queries.begin * step_.width_ + d;
      for (size_t i = 0; i < queries.size(); ++i, to += step_.width_) {
        store_floats(to, fma(levels[i], channels.step, channels.lowest), depth_ - d);
      }
    }
  }

  const IntegerAttention& step_;
  const MatrixKernel& kernel_;
  const size_t depth_, key_stride_, value_stride_;
  const Scratch keys_, values_, scores_, memory_;  // with room for the 16 rows of an AMX tile
  Tile& tile_;
  ChannelRanges key_ranges_, value_ranges_;
};

}  // namespace

Step* make_integer_attention(const Fields& fields, const Isa& isa) {
  const MatrixKernel& bytes = isa.kernels.bytes;
  if (bytes.a == Operands::kUint8 && bytes.group == 4)
    return new IntegerAttention<4>(fields, bytes);
  return new IntegerAttention<2>(fields, isa.kernels.words);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
