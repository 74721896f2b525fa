// Normalize, QuantizeRotated and Rotary, which each turn one row of floats into another.
#include <cfloat>
#include <cmath>

#include "products/bytes.h"
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

template <size_t Distance, size_t... I>
GEMMSERVE_INLINE F32 partners(F32 x, std::index_sequence<I...>) {
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
}

// Lane i gets the value of lane i ^ Distance.
template <size_t Distance>
GEMMSERVE_INLINE F32 partners(F32 x) {
  return partners<Distance>(x, std::make_index_sequence<kLanes>{});
}

template <size_t Distance = kLanes / 2>
GEMMSERVE_INLINE float fold_halves(F32 x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return fold_halves<Distance / 2>(x + partners<Distance>(x));
  }
}

// The sum of (x - mean), or of its square, in the contract's 32 partial sums.
template <bool Squares>
GEMMSERVE_INLINE float row_sum(const float* x, size_t length, float mean) {
  constexpr size_t kVectors = 32 / kLanes;
  F32 sums[kVectors] = {};
  const auto add = [](F32 sum, F32 term) { return Squares ? fma(term, term, sum) : sum + term; };
  size_t i = 0;
  for (; i + 32 <= length; i += 32) {
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      sums[v] = add(sums[v], load<F32>(x + i + v * kLanes) - mean);
    }
  }
  GEMMSERVE_UNROLL
  for (size_t v = 0; v < kVectors; ++v, i += kLanes) {
    if (i >= length) continue;
    const F32 term = load_first<F32>(x + i, (length - i) * 4) - mean;
    sums[v] = add(sums[v], lane_numbers() < int32_t(length - i) ? term : F32{});
  }
  GEMMSERVE_UNROLL
  for (size_t half = kVectors / 2; half > 0; half /= 2) {
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return fold_halves(sums[0]);
}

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
    const size_t rows = run.live(rows_), length = length_;
    const float *scale = run.at<float>(scale_), *bias = run.at<float>(bias_);
    run.threads.for_ranges(rows, 1, rows * (length / 3 + 80), [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; ++row) {
        const float* x = run.at<float>(input_) + row * length;
        float* y = run.at<float>(output_) + row * length;
        const float mean = row_sum<false>(x, length, 0) / length;
        const float factor = 1 / std::sqrt(row_sum<true>(x, length, mean) / length + epsilon_);
        for_vectors(length, [=](size_t i, size_t size) __attribute__((always_inline)) {
          F32 value = (load_first<F32>(x + i, size) - mean) * factor;
          if (scale) value *= load_first<F32>(scale + i, size);
          if (bias) value += load_first<F32>(bias + i, size);
          store_first(y + i, canonical(value), size);
        });
      }
    });
  }

 private:
  Operand input_, output_, scale_, bias_;
  Length rows_;
  size_t length_;
  float epsilon_;
};

// The rounds of a Hadamard transform that stay within a vector.
template <size_t Block, size_t Distance = 1>
GEMMSERVE_INLINE F32 butterflies(F32 x) {
  if constexpr (Distance < Block && Distance < kLanes) {
    const I32 second = (lane_numbers() & int32_t(Distance)) != 0;
    return butterflies<Block, 2 * Distance>(partners<Distance>(x) +
                                            F32(I32(x) ^ (second & INT32_MIN)));
  } else {
    return x;
  }
}

// Writes whole vectors, and gives the bits of the largest magnitudes, with NaN on top.
template <size_t Block>
I32 rotate(const float* x, const float* balance, float* rotated, size_t length) {
  constexpr size_t kVectors = divide_up(Block, kLanes);
  I32 largest{};
  for (size_t i = 0; i < length; i += kVectors * kLanes) {
    const size_t size = Block < kLanes ? (length - i) * 4 : kVectorBytes;
    F32 block[kVectors];
    GEMMSERVE_UNROLL
    for (size_t v = 0, at = i; v < kVectors; ++v, at += kLanes) {
      block[v] =
          butterflies<Block>(load_first<F32>(x + at, size) * load_first<F32>(balance + at, size));
    }
    GEMMSERVE_UNROLL
    for (size_t distance = 1; distance < kVectors; distance *= 2) {
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        if (v & distance) continue;
        const F32 first = block[v], second = block[v + distance];
        block[v] = first + second;
        block[v + distance] = first - second;
      }
    }
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      store(rotated + i + v * kLanes, block[v]);
      largest = max(largest, I32(magnitude(block[v])));
    }
  }
  return largest;
}

class QuantizeRotated final : public Step {
  using Rotate = I32(const float*, const float*, float*, size_t);
  static constexpr Rotate* kByPower[] = {rotate<1>,  rotate<2>,  rotate<4>,  rotate<8>,
                                         rotate<16>, rotate<32>, rotate<64>, rotate<128>};

 public:
  explicit QuantizeRotated(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        balance_(fields.operand("balance")),
        scale_(fields.operand("scale")),
        rows_(fields.live_length("input", 0)),
        length_(fields.shape("input")[1]),
        rotate_(kByPower[__builtin_ctzll(fields.integer("block"))]),
        label_(fields.text("label")) {}

  std::string kernel() const override { return "quantize_rotated"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), length = length_, padded = round_up(length, 4 * kLanes);
    run.threads.for_ranges(rows, 1, rows * (length / 2 + 60), [&](size_t begin, size_t end) {
      const Scratch scratch(4 * padded);
      float* const rotated = scratch.data<float>();
      std::fill(rotated + length, rotated + padded, 0.0f);
      const ByteNarrower narrow(Type::kUint8, 128, 0, UINT8_MAX);
      for (size_t row = begin; row < end; ++row) {
        const float* x = run.at<float>(input_) + row * length;
        const int32_t largest = largest_lane(rotate_(x, run.at<float>(balance_), rotated, length));
        float scale = load<float>(&largest) / 127;
        if (!std::isfinite(scale)) throw NotFinite{label_};
        run.at<float>(scale_)[row] = scale = scale < FLT_MIN ? 1 : scale;
        const float factor = 1 / scale;
        uint8_t* to = run.at(output_) + row * length;
        for (size_t i = 0; i < length; i += 4 * kLanes) {
          I32 q[4];
          GEMMSERVE_UNROLL
          for (size_t v = 0; v < 4; ++v) {
            q[v] = round_to_int(load<F32>(rotated + i + v * kLanes) * factor);
          }
          store_first(to + i, narrow(q), length - i);
        }
      }
    });
  }

 private:
  Operand input_, output_, balance_, scale_;
  Length rows_;
  size_t length_;
  Rotate* rotate_;
  std::string label_;
};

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
        const float* x = run.at<float>(input_) + row * width;
        float* y = run.at<float>(output_) + row * width;
        for (size_t head = 0; head < turned_; ++head, x += depth_, y += depth_) {
          for_vectors(half, [=](size_t i, size_t size) __attribute__((always_inline)) {
            const F32 cos = load_first<F32>(angles + i, size);
            const F32 sin = load_first<F32>(angles + half + i, size);
            const F32 first = load_first<F32>(x + i, size);
            const F32 second = load_first<F32>(x + half + i, size);
            store_first(y + i, canonical(first * cos - second * sin), size);
            store_first(y + half + i, canonical(second * cos + first * sin), size);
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
Step* make_quantize_rotated(const Fields& fields, const Isa&) {
  return new QuantizeRotated(fields);
}
Step* make_rotary(const Fields& fields, const Isa&) { return new Rotary(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
