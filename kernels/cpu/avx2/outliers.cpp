// Finds the weights that could saturate a lane. See split.h.
#include <algorithm>

#include "avx2/split.h"
#include "simd.h"

namespace gemmserve::avx2 {
namespace {

constexpr int kLimit = 128;

// A mask with bit 2·lane set for each 16-bit lane whose sum over these vectors might not fit.
uint32_t saturating_lanes(const uint8_t* vectors, size_t count) {
  const __m256i ones = _mm256_set1_epi8(1), zero{};
  I16 positive{}, negative{};
  for (size_t v = 0; v < count; ++v) {
    const __m256i weights = load<__m256i>(vectors + v * kVectorBytes);
    positive += I16(_mm256_maddubs_epi16(ones, _mm256_max_epi8(weights, zero)));
    negative += I16(_mm256_maddubs_epi16(ones, _mm256_min_epi8(weights, zero)));
  }
  return _mm256_movemask_epi8(__m256i((positive > kLimit) | (negative < -kLimit))) & 0x55555555;
}

}  // namespace

void take_outliers(uint8_t* panel, size_t depth, size_t meeting, Outliers::Builder& outliers) {
  std::vector<uint16_t> lists[kLanes][2];  // of each column, positive and negative
  for (size_t k = 0; k < depth; k += 2 * meeting) {
    uint8_t* const step = panel + k * kLanes;
    for (uint32_t lanes; (lanes = saturating_lanes(step, meeting / 2));) {
      for (; lanes; lanes &= lanes - 1) {
        const size_t byte = __builtin_ctz(lanes);
        const auto weight = [&](size_t i) -> int8_t& {
          return reinterpret_cast<int8_t*>(step)[byte + i % 2 + i / 2 * kVectorBytes];
        };
        int positive = 0;
        for (size_t i = 0; i < meeting; ++i) positive += max<int>(weight(i), 0);
        const int sign = positive > kLimit ? 1 : -1;
        size_t most = 0;
        for (size_t i = 1; i < meeting; ++i) {
          if (sign * weight(i) > sign * weight(most)) most = i;
        }
        weight(most) -= sign * kOutlierUnit;
        const size_t row = k + byte % 4 + most % 2 + most / 2 * 4;
        lists[byte / 4][sign < 0].push_back(row * kLanes + byte / 4);
      }
    }
  }
  for (size_t c = 0; c < kLanes; ++c) {
    auto& [positive, negative] = lists[c];
    const size_t pairs = max(positive.size(), negative.size());
    // The shorter list is filled up with the step past the end, where `a` counts as zero.
    positive.resize(pairs, depth * kLanes + c);
    negative.resize(pairs, depth * kLanes + c);
    for (size_t i = 0; i < pairs; ++i) outliers.pairs.push_back({positive[i], negative[i]});
    outliers.starts.push_back(outliers.pairs.size());
  }
}

void move_outliers(uint8_t* panel, const Outliers& outliers, int amount) {
  const Outliers::Pair* pairs = outliers.pairs + outliers.starts[0];
  size_t count = outliers.starts[kLanes] - outliers.starts[0];
  const auto offset = [](auto name) { return (name & ~31) | (name & 7) << 2 | (name >> 3 & 3); };
  constexpr size_t kPairs = kVectorBytes / sizeof *pairs;
  for (; count >= kPairs; count -= kPairs, pairs += kPairs) {
    uint16_t offsets[2 * kPairs];
    store(offsets, offset(load<I16>(pairs)));
    asm("" : "+m"(offsets));  // loads are cheaper than taking the vector apart
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < 2 * kPairs; ++i) panel[offsets[i]] += i % 2 ? -amount : amount;
  }
  for (; count > 0; --count, ++pairs) {
    panel[offset(pairs->positive)] += amount;
    panel[offset(pairs->negative)] -= amount;
  }
}

}  // namespace gemmserve::avx2
