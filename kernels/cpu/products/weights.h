// Weights in the panels that a matrix kernel reads. Integers become int8: uint8 ones lose 128.
#pragma once

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

// The weights as a step has them: [matrices, depth, columns], or [matrices, columns, depth].
struct WeightShape {
  Type type;
  size_t matrices, depth, columns;
  bool transposed;
};

// Each matrix is its panels, padded with zeros, and then for integers the sum of each column.
struct Packing {
  Packing(const MatrixKernel& kernel, const WeightShape& shape);

  size_t size() const { return shape.matrices * matrix_stride; }
  size_t all_panels() const { return shape.matrices * panels; }
  const int32_t* column_sums(const uint8_t* matrix) const {
    return reinterpret_cast<const int32_t*>(matrix + panels * panel_stride);
  }
  // Packs panels [begin, end), counted through all the matrices.
  void pack(const void* weights, uint8_t* packed, size_t begin, size_t end) const;

  const MatrixKernel* kernel;
  WeightShape shape;
  size_t padded_depth, panels, panel_stride, matrix_stride;
};

// A step's weights: packed once if they are constant, and otherwise in each run.
class Weights {
 public:
  Weights(const Fields& fields, Fields::Path path, const Isa& isa, const WeightShape& shape);

  // The packed weights, for as long as this object lives.
  class Packed {
   public:
    Packed(const Weights& weights, const Run& run);

    const Weights& weights;
    const uint8_t* data;

   private:
    Scratch scratch_;
  };

  const Packing& packing() const { return packing_; }
  Ahead constant_panels() const {
    return {constant_, constant_ + (constant_ ? packing_.size() : 0)};
  }
  // The kernel for matrices of this many rows.
  const MatrixKernel& kernel(size_t rows) const;
  const SplitKernel* split() const { return split_; }
  // Of a split, from this column on, counting through all matrices and the padding of their panels.
  Outliers outliers_of_twos(size_t column) const { return twos_.from_column(column); }
  Outliers outliers_of_fours(size_t column) const { return fours_.from_column(column); }

 private:
  Packing packing_;
  const SplitKernel* split_ = nullptr;
  Outliers twos_{}, fours_{};  // the second may be absent
  const uint8_t* constant_ = nullptr;
  Operand variable_;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
