#include "products/bytes.h"

#include <cmath>

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

template <class A, class B>
void add_rows(const QuantizedSum& sum, const uint8_t* a, const uint8_t* b, uint8_t* output,
              size_t count, size_t rows, size_t stride) {
  const F32 a_ratio = splat<F32>(sum.a_ratio), b_ratio = splat<F32>(sum.b_ratio);
  const F32 offset = splat<F32>(sum.offset), ceiling = splat<F32>(sum.high);
  const ByteNarrower narrow(sum.output_type, 0, sum.low, sum.high);
  // Narrowing clamps whatever fits int32.
  const bool fits =
      256 * (std::abs(sum.a_ratio) + std::abs(sum.b_ratio)) + std::abs(sum.offset) < 0x1p30f;
  const auto add = [&](const void* x, const void* y) __attribute__((always_inline)) {
    I32 results[4];
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < 4; ++v) {
      const F32 first = to_float(widen(static_cast<const A*>(x) + v * kLanes));
      const F32 second = to_float(widen(static_cast<const B*>(y) + v * kLanes));
      const F32 total = fma(first, a_ratio, fma(second, b_ratio, offset));
      results[v] = round_to_int(fits ? total : clamp(total, splat<F32>(INT8_MIN), ceiling));
    }
    return narrow(results);
  };
  for (; rows > 0; --rows, a += stride, b += stride, output += stride) {
    size_t i = 0;
    for (; i + kVectorBytes <= count; i += kVectorBytes) store(output + i, add(a + i, b + i));
    if (i == count) continue;
    const U8 x = load_first<U8>(a + i, count - i), y = load_first<U8>(b + i, count - i);
    store_first(output + i, add(&x, &y), count - i);
  }
}

}  // namespace

QuantizedSum::QuantizedSum(const Fields& fields, Fields::Path path, Type a, Type b, Type output)
    : a_type(a),
      b_type(b),
      output_type(output),
      a_ratio(fields.real(path + ".a_ratio")),
      b_ratio(fields.real(path + ".b_ratio")),
      offset(fields.real(path + ".offset")),
      low(fields.integer(path + ".low")),
      high(fields.integer(path + ".high")) {}

void QuantizedSum::apply(const uint8_t* a, const uint8_t* b, uint8_t* output, size_t count,
                         size_t rows, size_t stride) const {
  constexpr decltype(&add_rows<int8_t, int8_t>) by_sign[2][2] = {
      {add_rows<uint8_t, uint8_t>, add_rows<uint8_t, int8_t>},
      {add_rows<int8_t, uint8_t>, add_rows<int8_t, int8_t>}};
  by_sign[a_type == Type::kInt8][b_type == Type::kInt8](*this, a, b, output, count, rows, stride);
}

void look_up(const uint8_t* table, const uint8_t* input, uint8_t* output, size_t count) {
  size_t i = 0;
  if (count >= kVectorBytes) {
    const ByteTable map(table);
    for (; i + kVectorBytes <= count; i += kVectorBytes)
      store(output + i, map(load<U8>(input + i)));
  }
  for (; i < count; ++i) output[i] = table[input[i]];
}

}  // namespace gemmserve::GEMMSERVE_LAYER
