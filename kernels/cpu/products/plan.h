// How a product is cut up.
//
//               strip
//         ┌───────┬───────┐
//         │ piece │       │ slab
//   block ├───────┼───────┤
//         │       │       │
//         └───────┴───────┘
//
// A task is a block of rows times a strip of columns. Both stay in the second-level cache, and a
// thread takes a block that it has gathered through strip after strip. One call of the kernel is a
// slab times a piece. Its sums go through the output stage from the first-level cache.
#pragma once

#include <optional>

#include "products/canvas.h"
#include "products/weights.h"

namespace gemmserve::GEMMSERVE_LAYER {

struct Plan {
  // `asymmetric` weights need the sum of each row.
  Plan(Pool& pool, const Rows& rows, const Weights& weights, bool asymmetric);

  const Packing& packing;
  const MatrixKernel& kernel;
  const SplitKernel* split;
  std::optional<Canvas> canvas;  // with this, each image is a matrix
  size_t matrices, rows;         // the rows of one matrix
  bool in_place;                 // the kernel can read whole row_steps where they are
  size_t row_stride;             // of gathered rows
  size_t threads;
  size_t blocks, block_rows, slab_rows;
  bool by_slab;  // rows meet one strip only, so they are gathered just before they do
  size_t strips, strip_columns, piece_columns;
  size_t band_strips;  // tasks are numbered band by band of this many strips

 private:
  void cut_rows(size_t row_size, size_t wanted_tasks);
  void cut_columns(size_t wanted_tasks);
};

}  // namespace gemmserve::GEMMSERVE_LAYER
