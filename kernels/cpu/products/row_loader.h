// One thread's rows, in the form that the kernel reads: where they are, gathered, or in a padded
// copy of the image.
#pragma once

#include "products/blocking.h"

namespace gemmserve::GEMMSERVE_LAYER {

class RowLoader {
 public:
  // Sets how `block` walks this part of the depth.
  RowLoader(const Blocking& blocking, const Rows& rows, Span depth, Block& block);

  // Brings in up to the blocking's `loaded_rows`, in place of those that it held.
  void load(size_t matrix, Span rows);
  bool holds(size_t matrix, Span rows) const {
    return matrix == matrix_ && rows.first >= first_ && rows.first + rows.count <= end_;
  }

  // These take a row that was loaded, counted from the top of its matrix.
  void point(Block& block, size_t row) const {
    block.a = loaded_ + (row - first_) * stride_;
    block.a_stride = stride_;
  }
  const int32_t* sums_from(size_t row) const { return row_sums_.data<int32_t>() + (row - first_); }

  // For a split.
  uint8_t* transposed() const { return transposed_.data(); }

 private:
  const Blocking& blocking_;
  const Rows& rows_;
  const Span depth_;
  const size_t capacity_;  // in rows
  const Scratch gathered_;
  const Scratch runs_, row_sums_,
      transposed_;  // for a padded image, asymmetric weights and a split
  const uint8_t* loaded_ = nullptr;
  size_t matrix_ = 0, first_ = 0, end_ = 0, stride_ = 0;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
