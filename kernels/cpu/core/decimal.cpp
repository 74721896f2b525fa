// A float is scaled by the power of ten that brings the gap to its neighbours into [1, 10). All
// that lies within half a gap reads back as that float: always the nearest integer, and at most one
// multiple of ten, which is shorter. A double holds the scaled value to 4e-8, so no wide integers
// are needed. Lengths of random numbers cannot be predicted, so the usual ones take no branch.
#include "core/decimal.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace gemmserve {
namespace {

constexpr double kMargin = 1e-6;  // beyond the error of our scaling, and of a reader's double
constexpr uint64_t kZeros = 0x3030303030303030;
constexpr int kUnitsEnd = 16;                    // of the scaled integer in Digits::text
constexpr int kFirstPoint = 4, kLastPoint = 18;  // outside these, the exponent is written out
constexpr size_t kLongest = 16, kCopied = 16;
constexpr size_t kBlock = 128;

struct Scaling {
  double factor, reach;
  int exponent;
};

// By a float's biased exponent, which is 1 for the subnormals too.
const std::array<Scaling, 256> kScalings = [] {
  std::array<Scaling, 256> all{};
  for (int biased = 0; biased < 256; ++biased) {
    const double gap = std::ldexp(1.0, std::max(biased, 1) - 150);
    const int exponent = static_cast<int>(std::floor(std::log10(gap)));
    const double factor = std::pow(10.0, -exponent);
    all[biased] = {factor, gap * factor / 2 - kMargin, exponent};
  }
  return all;
}();

// A finite float's magnitude is number × 10^exponent.
struct Decimal {
  uint32_t number;
  int exponent;
};

// Zeros, the nine digits of a number, and more zeros. Those from `first` to `end` are significant.
struct Digits {
  uint64_t words[5];
  int first, end;

  const char* text() const { return reinterpret_cast<const char*>(words); }
};

constexpr auto kFourDigits = [] {
  std::array<uint32_t, 10000> all{};
  for (uint32_t n = 0; n < all.size(); ++n) {
    all[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
  }
  return all;
}();

Decimal to_decimal(float value) {
  if (!std::isfinite(value)) return {};
  const float magnitude = std::fabs(value);
  uint32_t bits;
  std::memcpy(&bits, &magnitude, sizeof bits);
  // Less one, so that a power of two gets the smaller gap, which is that below it.
  const Scaling& scaling = kScalings[(bits - 1) >> 23 & 0xff];
  const double scaled = magnitude * scaling.factor;
  const int32_t units = static_cast<int32_t>(scaled + 0.5);
  const int32_t tens = static_cast<int32_t>(scaled * 0.1 + 0.5) * 10;
  const uint32_t number = units + (tens - units) * (std::fabs(scaled - tens) < scaling.reach);
  return {number, scaling.exponent * (bits != 0)};
}

void spell(uint32_t number, Digits& digits) {
  const uint32_t top = number / 100000000, high = number / 10000;
  const uint64_t low = kFourDigits[high - top * 10000] |  //
                       uint64_t{kFourDigits[number - high * 10000]} << 32;
  digits.words[0] = kZeros | uint64_t{top} << 56;
  digits.words[1] = kZeros | low;
  digits.words[2] = kZeros;
  digits.first = 7 + (top == 0) * (1 + __builtin_ctzll(low | uint64_t{1} << 63) / 8);
  digits.end = kUnitsEnd - __builtin_clzll(low | 1) / 8 - (low == 0);
}

char* copy(char* out, const Digits& digits, int first, int end) {
  std::memcpy(out, digits.text() + first, kCopied);
  return out + (end - first);
}

char* write_number(float value, const Digits& digits, int exponent, char* out) {
  if (!std::isfinite(value)) {
    const std::string_view name =
        std::isnan(value) ? "\"NaN\"" : (value > 0 ? "\"Infinity\"" : "\"-Infinity\"");
    return std::copy(name.begin(), name.end(), out);
  }
  *out = '-';
  out += std::signbit(value);
  const int first = digits.first, end = digits.end, point = kUnitsEnd + exponent;
  if (point >= kFirstPoint && point <= kLastPoint) {
    out = copy(out, digits, std::min(first, point - 1), point);
    *out++ = '.';
    return copy(out, digits, point, std::max(end, point + 1));
  }
  *out++ = digits.text()[first];
  if (end > first + 1) {
    *out++ = '.';
    out = copy(out, digits, first + 1, end);
  }
  *out++ = 'e';
  return std::to_chars(out, out + 3, point - first - 1).ptr;
}

// Each value is followed by a comma.
char* write_row(const float* values, size_t count, char* out) {
  // Short loops over a block overlap their iterations, which one long chain of steps does not.
  Decimal decimals[kBlock];
  Digits digits[kBlock];
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t size = std::min(kBlock, count - start);
    for (size_t i = 0; i < size; ++i) decimals[i] = to_decimal(values[start + i]);
    for (size_t i = 0; i < size; ++i) spell(decimals[i].number, digits[i]);
    for (size_t i = 0; i < size; ++i) {
      out = write_number(values[start + i], digits[i], decimals[i].exponent, out);
      *out++ = ',';
    }
  }
  return out;
}

char* write_list(const float*& values, const size_t* shape, size_t rank, char* out) {
  *out++ = '[';
  if (rank == 1) {
    out = write_row(values, *shape, out);
    values += *shape;
  } else {
    for (size_t i = 0; i < *shape; ++i) out = write_list(values, shape + 1, rank - 1, out);
  }
  out[-1] = ']';
  *out++ = ',';
  return out;
}

}  // namespace

size_t nested_text_bound(const std::vector<size_t>& shape) {
  size_t lists = 0, count = 1;
  for (const size_t length : shape) {
    lists += count;
    count *= length;
  }
  return count * (kLongest + 1) + lists * 2 + kCopied;
}

char* write_nested(const float* values, const std::vector<size_t>& shape, char* out) {
  out = shape.empty() ? write_row(values, 1, out)
                      : write_list(values, shape.data(), shape.size(), out);
  return out - 1;
}

}  // namespace gemmserve
