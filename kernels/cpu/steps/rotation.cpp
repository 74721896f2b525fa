// QuantizeRotated and QuantizeNormalized. A row goes through all of its passes in the cache.
#include <cfloat>

#include "steps/halves.h"
#include "steps/layer_norm.h"
#include "steps/polynomials.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// The rounds of a Hadamard transform that stay within a vector.
template <size_t Block, size_t Distance = 1>
GEMMSERVE_INLINE F32 butterflies(F32 x) {
  if constexpr (Distance < Block && Distance < kLanes) {
    const F32 signs = lane_numbers() & int32_t(Distance) ? splat<F32>(-1) : splat<F32>(1);
    const F32 others = partners<Distance>(x);
    return butterflies<Block, 2 * Distance>(kQuickFma ? fma(x, signs, others) : x * signs + others);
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

class Rotation : public Step {
  using Rotate = I32(const float*, const float*, float*, size_t);
  static constexpr Rotate* kByPower[] = {rotate<1>,  rotate<2>,  rotate<4>,  rotate<8>,
                                         rotate<16>, rotate<32>, rotate<64>, rotate<128>};

 public:
  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), length = length_, padded = round_up(length, 4 * kLanes);
    run.threads.for_ranges(rows, 1, rows * (length + 100), [&](size_t begin, size_t end) {
      const Scratch scratch(4 * padded);
      float* const rotated = scratch.data<float>();
      std::fill(rotated + length, rotated + padded, 0.0f);
      for (size_t row = begin; row < end; ++row) {
        const float* x = prepare(run, row * length, rotated);
        const int32_t largest = largest_lane(rotate_(x, run.at<float>(balance_), rotated, length));
        float scale = load<float>(&largest) / 127;
        if (!std::isfinite(scale)) throw NotFinite{label_};
        run.at<float>(scale_)[row] = scale = scale < FLT_MIN ? 1 : scale;
        write_levels(rotated, 1 / scale, run.at(output_) + row * length, length);
      }
    });
  }

 protected:
  explicit Rotation(const Fields& fields)
      : input_(fields.operand("input")),
        length_(fields.shape("input")[1]),
        output_(fields.operand("output")),
        balance_(fields.operand("balance")),
        scale_(fields.operand("scale")),
        rows_(fields.live_length("input", 0)),
        rotate_(kByPower[__builtin_ctzll(fields.integer("block"))]),
        label_(fields.text("label")) {}

  // Gives the floats to rotate, of the row that begins at this element. It may put them in `room`.
  virtual const float* prepare(const Run& run, size_t start, float* room) const = 0;

  const Operand input_;
  const size_t length_;

 private:
  static void write_levels(const float* x, float factor, uint8_t* to, size_t length) {
    for (size_t i = 0; i < length; i += 4 * kLanes) {
      I32 q[4];
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < 4; ++v) q[v] = round_to_int(load<F32>(x + i + v * kLanes) * factor);
      store_first(to + i, to_bytes(q[0], q[1], q[2], q[3], splat<I16>(128)), length - i);
    }
  }

  Operand output_, balance_, scale_;
  Length rows_;
  Rotate* rotate_;
  std::string label_;
};

template <class T>
class QuantizeRotated final : public Rotation {
 public:
  explicit QuantizeRotated(const Fields& fields)
      : Rotation(fields), gate_(fields.operand("gate")), gelu_(fields.integer("gelu")) {}

  std::string kernel() const override { return gelu_ ? "quantize_gelu" : "quantize_rotated"; }

 private:
  const float* prepare(const Run& run, size_t start, float* room) const override {
    const T *x = run.at<T>(input_) + start, *gates = run.at<T>(gate_);
    for_vectors(length_, [=, gelu = gelu_](size_t i, size_t size) __attribute__((always_inline)) {
      fetch_ahead(x + i);
      F32 value = load_floats(x + i, size / 4);
      if (gelu) value = short_gelu(value);
      if (gates) value *= load_floats(gates + start + i, size / 4);
      store(room + i, value);
    });
    return room;
  }

  Operand gate_;
  bool gelu_;
};

class QuantizeNormalized final : public Rotation {
 public:
  explicit QuantizeNormalized(const Fields& fields)
      : Rotation(fields),
        gain_(fields.operand("gain")),
        bias_(fields.operand("bias")),
        normalized_(fields.operand("normalized")),
        epsilon_(fields.real("epsilon")) {}

  std::string kernel() const override { return "quantize_normalized"; }

 private:
  const float* prepare(const Run& run, size_t start, float*) const override {
    float* const normalized = run.at<float>(normalized_) + start;
    const LayerNorm norm{length_, epsilon_, run.at<float>(gain_), run.at<float>(bias_)};
    norm.apply(run.at<float>(input_) + start, normalized);
    return normalized;
  }

  Operand gain_, bias_, normalized_;
  float epsilon_;
};

}  // namespace

Step* make_quantize_rotated(const Fields& fields, const Isa&) {
  if (fields.type("input") == Type::kFloat16) return new QuantizeRotated<Half>(fields);
  return new QuantizeRotated<float>(fields);
}

Step* make_quantize_normalized(const Fields& fields, const Isa&) {
  return new QuantizeNormalized(fields);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
