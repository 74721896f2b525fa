// The left operand of a product: rows of a matrix, or patches of images, gathered a block at a time
// in the form that a matrix kernel reads.
#pragma once

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

// A window that slides over NHWC images. Index 0 is the height and 1 the width.
struct Geometry {
  // From a step's "input", "output" and "window".
  explicit Geometry(const Fields& fields);

  // With this run's number of images.
  Geometry live(const Run& run) const {
    Geometry g = *this;
    g.images = run.live(live_images);
    return g;
  }

  size_t taps() const { return window[0] * window[1]; }
  size_t output_pixels() const { return images * output[0] * output[1]; }

  Length live_images;
  ptrdiff_t images, channels;
  ptrdiff_t input[2], output[2], window[2], strides[2], dilations[2], padding[2];
};

struct Rows {
  const uint8_t* data;
  Type type;
  size_t count;  // in each matrix
  size_t matrices = 1;
  int32_t zero_point = 0;
  const int32_t* zero_points = nullptr;  // one a row, in place of zero_point
  // With this, the rows are patches and the matrices are groups of channels, which lie side by side
  // in the input and the output. Without, the matrices follow one another in both.
  const Geometry* geometry = nullptr;
};

// What gathering adds to each integer, to bring it into the range of the kernel's type.
int32_t shift_for(const MatrixKernel& kernel, Type type);

constexpr size_t size_of(Operands operands) {
  return operands == Operands::kFloat32 ? 4 : operands == Operands::kInt16 ? 2 : 1;
}

struct Span {
  size_t first, count;
};

// The least stride at which `gather` can write patches.
size_t room_for_patch(const Rows& rows, const MatrixKernel& kernel);

// Writes this `part` of the `depth` of some rows, and may spoil a vector's bytes after each.
// Patches are always whole.
void gather(const Rows& rows, const MatrixKernel& kernel, size_t depth, Span part, size_t matrix,
            Span which, Strided to);

}  // namespace gemmserve::GEMMSERVE_LAYER
