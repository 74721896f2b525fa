// Quantizes the queries, keys and values of a head, straight into the layouts of a matrix kernel
// that packs `Group` terms to a lane: four bytes, or two words.
#pragma once

#include "steps/halves.h"
#include "steps/transpose.h"

namespace gemmserve::GEMMSERVE_LAYER {

constexpr size_t kLargestHead = 128;

// A head's part of each row.
struct HeadRows {
  GEMMSERVE_INLINE F32 at(size_t row, size_t d) const {
    return load_floats(data + row * stride + d, depth - d);
  }

  const Half* data;
  size_t stride, depth, count;
};

// The levels 0 to 255 span each channel's range. Channels past the depth have only the level 0.
class ChannelRanges {
 public:
  // False if a value is not finite.
  bool measure(const HeadRows rows) {
    // Flipping the magnitudes of the negative ones orders float16 as int16, with NaN at both ends.
    const auto flipped = [](I16 x) { return x ^ (x >> 15 & INT16_MAX); };
    I32 spoilt{};
    for (size_t d = 0; d < rows.depth; d += 2 * kLanes) {
      I16 least = splat<I16>(INT16_MAX), most = splat<I16>(INT16_MIN);
      for (size_t row = 0; row < rows.count; ++row) {
        const Half* from = rows.data + row * rows.stride + d;
        const I16 x = flipped(load_first<I16>(from, (rows.depth - d) * sizeof(Half)));
        least = min(least, x);
        most = max(most, x);
      }
      Half ends[2][2 * kLanes];
      store(ends[0], flipped(least));
      store(ends[1], flipped(most));
      for (size_t v = 0; v < 2; ++v) {
        const F32 low = widen(ends[0] + v * kLanes), span = widen(ends[1] + v * kLanes) - low;
        spoilt |= ~(span < INFINITY);
        channels_[d / kLanes + v] = {low, span * (1.0f / 255), span > 0 ? 255 / span : F32{}};
      }
    }
    return !any(spoilt);
  }

  struct Channels {
    GEMMSERVE_INLINE I32 levels(F32 x) const { return round_to_int((x - lowest) * factor); }

    F32 lowest, step, factor;
  };

  const Channels& from(size_t d) const { return channels_[d / kLanes]; }

 private:
  Channels channels_[kLargestHead / kLanes];
};

// One lane's terms, from values that fit them without a sign.
template <size_t Group>
GEMMSERVE_INLINE I32 packed(const I32 (&terms)[Group]) {
  I32 word = terms[0];
  GEMMSERVE_UNROLL
  for (size_t i = 1; i < Group; ++i) word |= terms[i] << (32 / Group * i);
  return word;
}

// to[key][d], in whole vectors with zeros past the depth.
template <size_t Group>
void write_keys(const HeadRows keys, const ChannelRanges& ranges, Strided to) {
  for (size_t first = 0; first < keys.depth; first += Group * kLanes, to.data += kVectorBytes) {
    for (size_t key = 0; key < keys.count; ++key) {
      I32 x[Group] = {};
      GEMMSERVE_UNROLL
      for (size_t v = 0, d = first; v < Group; ++v, d += kLanes) {
        if (d < keys.depth) x[v] = ranges.from(d).levels(keys.at(key, d));
      }
      if constexpr (Group == 4) {
        store(to.from_row(key).data, to_bytes(x[0], x[1], x[2], x[3], I16{}));
      } else {
        store(to.from_row(key).data, to_words(x[0], x[1]));
      }
    }
  }
}

// to[d][key], in whole vectors both ways with zeros past the last key.
template <size_t Group>
void write_values(const HeadRows values, const ChannelRanges& ranges, Strided to) {
  for (size_t first = 0; first < values.count; first += Group * kLanes, to.data += kVectorBytes) {
    for (size_t d = 0; d < values.depth; d += kLanes) {
      const ChannelRanges::Channels channels = ranges.from(d);
      I32 words[kLanes] = {};
      for (size_t i = 0, key = first; i < kLanes && key < values.count; ++i) {
        I32 x[Group];
        GEMMSERVE_UNROLL
        for (size_t g = 0; g < Group; ++g, ++key) {
          x[g] = key < values.count ? channels.levels(values.at(key, d)) : I32{};
        }
        words[i] = packed(x);
      }
      transpose(words);
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) store(to.from_row(d + i).data, words[i]);
    }
  }
}

// Writes a panel of up to kLanes queries, and gives the largest magnitude of each, by which it has
// been scaled to ±127. The keys' steps are multiplied in first.
template <size_t Group>
F32 write_queries(const HeadRows queries, const ChannelRanges& keys, uint8_t* panel) {
  F32 by_channel[kLargestHead];
  I32 bits{};  // which order magnitudes, with NaN on top
  for (size_t d = 0; d < queries.depth; d += kLanes) {
    F32 x[kLanes];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kLanes; ++i) {
      x[i] = queries.at(min(i, queries.count - 1), d) * keys.from(d).step;
    }
    transpose(x);
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kLanes; ++i) {
      by_channel[d + i] = x[i];
      bits = max(bits, I32(magnitude(x[i])));
    }
  }
  const F32 largest = F32(bits), factor = largest > 0 ? 127 / largest : F32{};
  for (size_t d = 0; d < queries.depth; d += Group, panel += kVectorBytes) {
    I32 x[Group];
    GEMMSERVE_UNROLL
    for (size_t g = 0; g < Group; ++g) {
      x[g] = round_to_int(by_channel[d + g] * factor) & ((1 << 32 / Group) - 1);
    }
    store(panel, packed(x));
  }
  return largest;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
