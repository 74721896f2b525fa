#include "products/bytes.h"

#include <cmath>

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

template <class A, class B>
void add_rows_of(const QuantizedSum& sum, const Strided& a_rows, const Strided& b_rows,
                 const Strided& output_rows, size_t count, size_t rows) {
  const F32 a_ratio = splat<F32>(sum.a_ratio), b_ratio = splat<F32>(sum.b_ratio);
  const F32 offset = splat<F32>(sum.offset), ceiling = splat<F32>(sum.high);
  const ByteNarrower narrow = sum.narrow;
  const bool fits = sum.fits;
  const auto add_lanes = [&](const void* x, const void* y,
                             size_t i) __attribute__((always_inline)) {
    const F32 first = to_float(widen(static_cast<const A*>(x) + i));
    const F32 second = to_float(widen(static_cast<const B*>(y) + i));
    const F32 total = fma(first, a_ratio, fma(second, b_ratio, offset));
    return round_to_int(fits ? total : clamp(total, splat<F32>(INT8_MIN), ceiling));
  };
  const auto add = [&](const void* x, const void* y) __attribute__((always_inline)) {
    I32 results[4];
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < 4; ++v) results[v] = add_lanes(x, y, v * kLanes);
    return narrow(results);
  };
  auto [a, a_stride] = a_rows;
  auto [b, b_stride] = b_rows;
  auto [output, stride] = output_rows;
  if (count == kVectorBytes) {
    for (; rows > 0; --rows, a += a_stride, b += b_stride, output += stride) {
      store(output, add(a, b));
    }
  }
  for (; rows > 0; --rows, a += a_stride, b += b_stride, output += stride) {
    size_t i = 0;
    for (; i + kVectorBytes <= count; i += kVectorBytes) store(output + i, add(a + i, b + i));
    if (i == count) continue;
    // A masked store would hold up the next row's loads. The last piece may overlap the one before,
    // so all are read first.
    if (count - i >= kLanes) {
      I32 results[4] = {};
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < 4; ++v) {
        if (i + v * kLanes < count)
          results[v] = add_lanes(a, b, min(i + v * kLanes, count - kLanes));
      }
      const U8 bytes = narrow(results);
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < 4; ++v) {
        if (i + v * kLanes >= count) break;
        __builtin_memcpy(output + min(i + v * kLanes, count - kLanes),
                         reinterpret_cast<const uint8_t*>(&bytes) + v * kLanes, kLanes);
      }
      continue;
    }
    const U8 x = load_first<U8>(a + i, count - i), y = load_first<U8>(b + i, count - i);
    store_first(output + i, add(&x, &y), count - i);
  }
}

}  // namespace

QuantizedSum::QuantizedSum(const Fields& fields, Fields::Path path, Type a, Type b, Type output)
    : narrow(output, 0, fields.integer(path + ".low"), fields.integer(path + ".high")),
      a_ratio(fields.real(path + ".a_ratio")),
      b_ratio(fields.real(path + ".b_ratio")),
      offset(fields.real(path + ".offset")),
      high(fields.integer(path + ".high")),
      fits(256 * (std::abs(a_ratio) + std::abs(b_ratio)) + std::abs(offset) < 0x1p30f) {
  constexpr decltype(add_rows) by_sign[2][2] = {
      {add_rows_of<uint8_t, uint8_t>, add_rows_of<uint8_t, int8_t>},
      {add_rows_of<int8_t, uint8_t>, add_rows_of<int8_t, int8_t>}};
  add_rows = by_sign[a == Type::kInt8][b == Type::kInt8];
}

void look_up(const uint8_t* table, const uint8_t* input, uint8_t* output, size_t count) {
  size_t i = 0;
  if (count >= kVectorBytes / 4) {
    const ByteTable map(table);
    for (; i + kVectorBytes <= count; i += kVectorBytes)
      store(output + i, map(load<U8>(input + i)));
    if (i < count) store_first(output + i, map(load_first<U8>(input + i, count - i)), count - i);
    return;
  }
  for (; i < count; ++i) output[i] = table[input[i]];
}

}  // namespace gemmserve::GEMMSERVE_LAYER
