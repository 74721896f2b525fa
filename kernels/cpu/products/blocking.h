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
//
// A deep float product is done in parts of its depth, and its sums wait in the output between them.
#pragma once

#include <optional>

#include "products/padded_image.h"
#include "products/weights.h"

namespace gemmserve::GEMMSERVE_LAYER {

struct Blocking {
  Blocking(const Threads& available, const Rows& rows, const Weights& weights,
           bool weight_zero_points);

  struct Task {
    size_t matrix, block, strip;
  };

  size_t tasks() const { return matrices * blocks * strips; }
  Task task(size_t number) const;
  Span part(size_t number) const;  // of the depth
  // Whether the kernel may leave sums this wide in an output of four bytes to an element.
  bool sums_fit_output(size_t columns) const;
  // The panels of a strip, within packed `weights`.
  Ahead strip_of(const uint8_t* weights, size_t matrix, size_t strip) const;

  const Packing& packing;
  const MatrixKernel& kernel;
  const SplitKernel* split;
  bool by_fours;
  bool asymmetric;  // the packed weights have a zero point, and need the sum of each row
  std::optional<PaddedImage> padded;  // with this, each image is a matrix
  size_t matrices, rows;              // the rows of one matrix
  bool in_place;                      // the kernel can read whole row_steps where they are
  size_t row_stride;                  // of gathered rows
  size_t threads;
  size_t depth_parts, part_depth;
  size_t blocks, block_rows, slab_rows;
  size_t loaded_rows;  // gathered at once: a block, or less if its rows meet one strip only
  size_t strips, strip_columns, piece_columns;
  size_t band_strips;  // tasks are numbered band by band of this many strips

 private:
  void cut_rows(size_t row_size, size_t wanted_tasks);
  void cut_columns(size_t wanted_tasks);
};

}  // namespace gemmserve::GEMMSERVE_LAYER
