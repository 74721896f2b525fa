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
        flip_(splat<U8>(sign_flip(type))),
        plain_(type == Type::kUint8 && low == 0 && high == 255) {}

  GEMMSERVE_INLINE U8 operator()(const I32 (&x)[4]) const {
    const U8 bytes = to_bytes(x[0], x[1], x[2], x[3], offset_);
    return plain_ ? bytes : clamp(bytes, low_, high_) ^ flip_;
  }

 private:
  I16 offset_;
  U8 low_, high_, flip_;
  bool plain_;  // narrowing does it all
};

// `QuantizedSum` of kernels/stage.py, with the types of its operands.
struct QuantizedSum {
  QuantizedSum() = default;
  QuantizedSum(const Fields& fields, Fields::Path path, Type a, Type b, Type output);

  // On `rows` rows of `count` values. `output` may be `a` or `b`.
  void apply(Strided a, Strided b, Strided output, size_t count, size_t rows = 1) const {
    add_rows(*this, a, b, output, count, rows);
  }

  ByteNarrower narrow;
  float a_ratio, b_ratio, offset, high;
  bool fits;  // every sum fits int32, so that narrowing can do the clamping
  void (*add_rows)(const QuantizedSum&, const Strided&, const Strided&, const Strided&, size_t,
                   size_t);
};

// output[i] = table[input[i]], with 256 entries. `output` may be `input`.
void look_up(const uint8_t* table, const uint8_t* input, uint8_t* output, size_t count);

}  // namespace gemmserve::GEMMSERVE_LAYER
