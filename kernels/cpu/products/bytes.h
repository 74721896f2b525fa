// Elementwise work on 8-bit values, shared by the output stage and by steps of their own.
#pragma once

#include "core/step.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

// XOR with this makes a value of an 8-bit type unsigned, and 128 larger if it was signed.
constexpr uint8_t sign_flip(Type type) { return type == Type::kInt8 ? 0x80 : 0; }

// Adds a zero point to four vectors, clamps them, and narrows them to one vector of an 8-bit type.
class ByteNarrower {
 public:
  ByteNarrower() = default;
  GEMMSERVE_INLINE ByteNarrower(Type type, int32_t zero_point, int32_t low, int32_t high)
      : offset_(splat<I16>(zero_point + sign_flip(type))),
        low_(splat<U8>(low + sign_flip(type))),
        high_(splat<U8>(high + sign_flip(type))),
        flip_(splat<U8>(sign_flip(type))) {}

  GEMMSERVE_INLINE U8 operator()(const I32 (&x)[4]) const {
    return clamp(to_bytes(x[0], x[1], x[2], x[3], offset_), low_, high_) ^ flip_;
  }

 private:
  I16 offset_;
  U8 low_, high_, flip_;
};

// `QuantizedSum` of kernels/stage.py, with the types of its operands.
struct QuantizedSum {
  QuantizedSum() = default;
  QuantizedSum(const Fields& fields, Fields::Path path, Type a, Type b, Type output);

  // On `rows` rows of `count` values, `stride` apart in all three. `output` may be `a` or `b`.
  void apply(const uint8_t* a, const uint8_t* b, uint8_t* output, size_t count, size_t rows = 1,
             size_t stride = 0) const;

  Type a_type, b_type, output_type;
  float a_ratio, b_ratio, offset;
  int32_t low, high;
};

// output[i] = table[input[i]], with 256 entries. `output` may be `input`.
void look_up(const uint8_t* table, const uint8_t* input, uint8_t* output, size_t count);

}  // namespace gemmserve::GEMMSERVE_LAYER
