#include "core/decimal.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gemmserve {
namespace {

constexpr size_t kLongest = 16;

}  // namespace

const std::array<double, 77> kInversePowers = [] {
  std::array<double, 77> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = std::pow(10.0, -kLeastExponent - double(i));
  return all;
}();

size_t nested_text_bound(const std::vector<size_t>& shape) {
  size_t lists = 0, count = 1;
  for (const size_t length : shape) {
    lists += count;
    count *= length;
  }
  return count * (kLongest + 1) + lists * 2 + kTextOverrun;
}

Brackets::Brackets(std::vector<size_t> shape) : shape_(std::move(shape)), index_(shape_.size()) {}

char* Brackets::open(char* out) const { return std::fill_n(out, shape_.size(), '['); }

char* Brackets::end_row(char* out) {
  size_t axis = shape_.size();
  for (; axis > 0; --axis) {
    if (axis < shape_.size() && ++index_[axis - 1] < shape_[axis - 1]) break;
    index_[axis - 1] = 0;
    *out++ = ']';
  }
  if (axis == 0) return out;
  *out++ = ',';
  std::memset(out, '[', kTextOverrun);
  return out + (shape_.size() - axis);
}

}  // namespace gemmserve
