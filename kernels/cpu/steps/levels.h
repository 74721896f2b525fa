// The last stage of Quantize and Requantize: add a zero point, clamp, and narrow. Only int32
// outputs, which are rare and need more than 32 bits on the way, are computed one by one.
#pragma once

#include <cmath>

#include "products/bytes.h"
#include "steps/chunks.h"
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {

constexpr int32_t kFarOut = 1 << 29;  // beyond any 16-bit range, yet safe to add a zero point to

// NaN becomes the lower bound.
template <class V>
GEMMSERVE_INLINE V bounded(V x, V limit) {
  return min(x > -limit ? x : -limit, limit);
}

inline int64_t round_wide(float x, bool ties_away) {
  x = bounded(x, 0x1p40f);
  return ties_away ? std::round(x) : std::nearbyint(x);
}

// `Levels` of kernels/steps.py, and the output that they lead to.
struct Levels {
  explicit Levels(const Fields& fields)
      : type(fields.type("output")),
        zero_point(channel_cycle(fields, "levels.zero_point")),
        low(channel_cycle(fields, "levels.low")),
        high(channel_cycle(fields, "levels.high")) {}

  bool uniform() const { return zero_point.count == 1 && low.count == 1 && high.count == 1; }

  Type type;
  Cycle zero_point, low, high;
};

class LevelWriter {
 public:
  // The input is only fetched ahead: these loops take long enough to hide the wait.
  LevelWriter(const Levels& levels, uint8_t* output, const uint8_t* input, Type input_type)
      : type_(levels.type),
        uniform_(levels.uniform()),
        input_(input),
        input_element_(size_of(input_type)),
        output_(output),
        zero_point_(levels.zero_point),
        low_(levels.low),
        high_(levels.high) {}

  // For 8 and 16 bits. `value(i)` is the vector at element i of the chunk, within ±kFarOut.
  template <class Value>
  GEMMSERVE_INLINE void write(Chunk chunk, const Value& value) {
    const int32_t* zero_point = zero_point_.at(chunk.first);
    const int32_t *low = low_.at(chunk.first), *high = high_.at(chunk.first);
    const size_t element = input_element_;
    const uint8_t* input = input_ + chunk.first * element;
    const bool words = type_ == Type::kInt16;
    // One set of 8-bit levels is applied after narrowing, to four times the lanes at once.
    const bool late = uniform_ && !words;
    const int32_t least = -sign_flip(type_);
    const ByteNarrower narrow = late ? ByteNarrower(type_, *zero_point, *low, *high)
                                     : ByteNarrower(type_, 0, least, least + 255);
    tail_.write(output_, size_of(type_), chunk, [=](uint8_t* to) __attribute__((always_inline)) {
      for (size_t i = 0; i < chunk.count; i += 4 * kLanes) {
        GEMMSERVE_UNROLL
        for (size_t line = 0; line < 4 * kVectorBytes; line += kCacheLine) {
          fetch_ahead(input + i * element + line);
        }
        I32 x[4];
        GEMMSERVE_UNROLL
        for (size_t v = 0; v < 4; ++v) x[v] = value(i + v * kLanes);
        if (!late) {
          GEMMSERVE_UNROLL
          for (size_t v = 0, at = i; v < 4; ++v, at += kLanes) {
            x[v] =
                clamp(x[v] + load<I32>(zero_point + at), load<I32>(low + at), load<I32>(high + at));
          }
        }
        if (words) {
          store(to + 2 * i, to_words(x[0], x[1]));
          store(to + 2 * i + kVectorBytes, to_words(x[2], x[3]));
        } else {
          store(to + i, narrow(x));
        }
      }
    });
  }

  // For int32. `value(i)` is element i of the chunk, within ±2^62.
  template <class Value>
  void write_wide(Chunk chunk, const Value& value) {
    const int32_t* zero_point = zero_point_.at(chunk.first);
    const int32_t *low = low_.at(chunk.first), *high = high_.at(chunk.first);
    int32_t* to = reinterpret_cast<int32_t*>(output_) + chunk.first;
    for (size_t i = 0; i < chunk.count; ++i) {
      to[i] = clamp<int64_t>(value(i) + zero_point[i], low[i], high[i]);
    }
  }

 private:
  Type type_;
  bool uniform_;
  const uint8_t* input_;
  size_t input_element_;
  uint8_t* output_;
  CycleReader zero_point_, low_, high_;
  TailBuffer tail_;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
