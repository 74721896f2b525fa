// Float32 as JSON. Printing a large answer costs more than computing it, and orjson and
// std::to_chars take four to six times as long as this.
//
// A float is scaled by the power of ten that brings the gap to its neighbours into [1, 10). All
// that lies within half a gap reads back as that float: always the nearest integer, and at most one
// multiple of ten, which is shorter. A double holds the scaled value to 4e-8, so no wide integers
// are needed. Digits are found a vector at a time, and the usual number is then two copies.
#include <array>
#include <charconv>
#include <string_view>

#include "core/isa.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

using F64 = double __attribute__((vector_size(kVectorBytes)));
using HalfF32 = float __attribute__((vector_size(kVectorBytes / 2)));
using HalfI32 = int32_t __attribute__((vector_size(kVectorBytes / 2)));

constexpr size_t kBatch = 128;
constexpr double kMargin = 1e-6;  // beyond the error of our scaling, and of a reader's double
constexpr uint32_t kZeros = 0x30303030;
constexpr int kPlaces = 16;                      // for each number: seven zeros and nine digits
constexpr int kFirstPoint = 4, kLastPoint = 18;  // outside these, the exponent is written out

constexpr int kLeastExponent = -45;
constexpr auto kInversePowers = [] {  // 10^-exponent, at exponent - kLeastExponent
  std::array<double, 77> all{};
  long double power = 1e45L;
  for (double& one : all) one = power, power /= 10;
  return all;
}();

// Magnitudes as number × 10^exponent.
struct Decimals {
  int32_t number[kBatch], exponent[kBatch];
};

// A number that ends in more zeros finds them at the start of the next. Those of its places from
// `first` to `end` are significant, and the units stand before `point`.
struct Digits {
  uint32_t places[(kBatch + 3) * kPlaces / 4];
  int32_t first[kBatch], end[kBatch], point[kBatch];
};

GEMMSERVE_INLINE F64 nearest_integer(F64 x) { return x + 0x1p52 - 0x1p52; }

GEMMSERVE_INLINE F64 load_as_doubles(const float* from) {
  return __builtin_convertvector(load<HalfF32>(from), F64);
}

// What is not finite gets an exponent that no finite float has.
void to_decimals(const float* values, size_t count, Decimals& decimals) {
  float magnitudes[kBatch], binades[kBatch];
  uint32_t powers[kBatch];
  for (size_t i = 0; i < count; i += kLanes) {
    const I32 bits = load<I32>(values + i) & INT32_MAX, finite = bits < 0x7f800000;
    // Less one, so that a power of two gets the smaller gap, which is that below it.
    const I32 biased = clamp((bits - 1) >> 23, splat<I32>(1), splat<I32>(254));
    const I32 exponent = (biased - 150) * 1233 >> 12;  // ⌊log10 gap⌋
    store(magnitudes + i, bits & finite);
    store(binades + i, biased << 23);
    store(powers + i, exponent - kLeastExponent);
    store(decimals.exponent + i, finite ? exponent & (bits != 0) : 99);
  }
  for (size_t i = 0; i < count; i += kLanes / 2) {
    F64 factor{};
    GEMMSERVE_UNROLL
    for (size_t lane = 0; lane < kLanes / 2; ++lane)
      factor[lane] = kInversePowers[powers[i + lane]];
    const F64 scaled = load_as_doubles(magnitudes + i) * factor;
    const F64 reach = load_as_doubles(binades + i) * 0x1p-24 * factor - kMargin;  // half a gap
    const F64 tens = nearest_integer(scaled * 0.1) * 10;
    const F64 number = max(scaled - tens, tens - scaled) < reach ? tens : nearest_integer(scaled);
    store(decimals.number + i, __builtin_convertvector(number, HalfI32));
  }
}

// Of numbers below 10,000: one in each byte, the first in the lowest.
GEMMSERVE_INLINE I32 four_digits(I32 number) {
  const I32 hundreds = number * 5243 >> 19;
  const I16 pairs = I16(hundreds | (number - hundreds * 100) << 16), tens = pairs * 103 >> 10;
  return I32(tens | (pairs - tens * 10) << 8);
}

GEMMSERVE_INLINE I32 count_to_last_nonzero(I32 digits) {
  return -((digits > 0) + (digits > 0xff) + (digits > 0xffff) + (digits > 0xffffff));
}

void spell(const Decimals& decimals, size_t count, Digits& digits) {
  uint32_t tops[kBatch], highs[kBatch], lows[kBatch];
  for (size_t i = 0; i < count; i += kLanes) {
    const I32 number = load<I32>(decimals.number + i), has_nine = number >= 100'000'000;
    const I32 eight = number - (has_nine & 100'000'000), upper = I32(U32(eight) / 10'000);
    const I32 high = four_digits(upper), low = four_digits(eight - upper * 10'000);
    store(tops + i, has_nine & 1 << 24);
    store(highs + i, high);
    store(lows + i, low);
    I32 first = splat<I32>(kPlaces - 1);
    for (int32_t power = 10; power <= 100'000'000; power *= 10) first += number >= power;
    store(digits.first + i, first);
    store(digits.end + i, (low ? 12 : 8) + count_to_last_nonzero(low ? low : high));
    store(digits.point + i, kPlaces + load<I32>(decimals.exponent + i));
  }
  for (size_t i = 0; i < count; ++i) {
    uint32_t* words = digits.places + 4 * i;
    words[0] = kZeros;
    words[1] = kZeros | tops[i];
    words[2] = kZeros | highs[i];
    words[3] = kZeros | lows[i];
  }
  digits.places[4 * count] = kZeros;
}

GEMMSERVE_INLINE char* copy(const char* places, int first, int end, char* out) {
  __builtin_memcpy(out, places + first, kPlaces);
  return out + (end - first);
}

__attribute__((noinline)) char* write_unusual(float value, const char* places, int first, int end,
                                              int point, char* out) {
  if (!std::isfinite(value)) {
    const std::string_view name =
        std::isnan(value) ? "\"NaN\"" : (value > 0 ? "\"Infinity\"" : "\"-Infinity\"");
    return std::copy(name.begin(), name.end(), out);
  }
  if (value < 0) *out++ = '-';
  *out++ = places[first];
  if (end > first + 1) {
    *out++ = '.';
    out = copy(places, first + 1, end, out);
  }
  *out++ = 'e';
  return std::to_chars(out, out + 3, point - first - 1).ptr;
}

GEMMSERVE_INLINE char* write_number(const float* values, const Digits& digits, size_t i,
                                    char* out) {
  const char* places = reinterpret_cast<const char*>(digits.places) + i * kPlaces;
  const int first = digits.first[i], end = digits.end[i], point = digits.point[i];
  if (__builtin_expect(point < kFirstPoint || point > kLastPoint, false)) {
    return write_unusual(values[i], places, first, end, point, out);
  }
  *out = '-';
  out = copy(places, min(first, point - 1), point, out + (load<uint32_t>(values + i) >> 31));
  *out = '.';
  return copy(places, point, max(end, point + 1), out + 1);
}

// Numbers with a comma after each, and "],[" in its place after each `row` of them.
char* write_rows(const float* values, size_t count, size_t row, char* out) {
  float batch[kBatch + kLanes];
  Decimals decimals;
  Digits digits;
  for (size_t start = 0, left_in_row = row; start < count; start += kBatch) {
    const size_t size = std::min(kBatch, count - start), padded = round_up(size, kLanes);
    store(std::copy_n(values + start, size, batch), F32{});
    to_decimals(batch, padded, decimals);
    spell(decimals, padded, digits);
    for (size_t i = 0; i < size; ++i) {
      out = write_number(batch, digits, i, out);
      if (__builtin_expect(--left_in_row > 0, true)) {
        *out++ = ',';
      } else {
        out = std::copy_n("],[", 3, out);
        left_in_row = row;
      }
    }
  }
  return out;
}

}  // namespace

char* write_floats(const float* values, size_t count, const ptrdiff_t* shape, int rank, char* out) {
  if (rank == 0) return write_rows(values, 1, 1, out) - 3;
  *out++ = '[';
  if (rank == 1) return write_rows(values, count, count, out) - 2;
  if (rank == 2) {
    *out++ = '[';
    out = write_rows(values, count, shape[1], out) - 1;
  } else {
    for (size_t start = 0, each = count / shape[0]; start < count; start += each) {
      out = write_floats(values + start, each, shape + 1, rank - 1, out);
      *out++ = ',';
    }
  }
  out[-1] = ']';
  return out;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
