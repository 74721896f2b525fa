// Float32 tensors as decimal text. For a JSON answer, writing them costs more than computing them.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace gemmserve {

inline constexpr size_t kTextOverrun = 16;  // bytes past its end that `WriteFloats` may touch

// 10^-exponent, at exponent - kLeastExponent.
inline constexpr int kLeastExponent = -45;
extern const std::array<double, 77> kInversePowers;

// The bytes that `WriteFloats` may touch.
size_t nested_text_bound(const std::vector<size_t>& shape);

// What stands around the innermost rows of nested lists, at most kTextOverrun deep.
class Brackets {
 public:
  explicit Brackets(std::vector<size_t> shape);

  size_t row() const { return shape_.empty() ? 1 : shape_.back(); }
  char* open(char* out) const;
  // Also opens the next row, if there is one.
  char* end_row(char* out);

 private:
  std::vector<size_t> shape_, index_;
};

}  // namespace gemmserve
