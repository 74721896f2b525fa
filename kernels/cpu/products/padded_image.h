// Convolution without gathering, for kernels that multiply faster than patches can be copied.
//
// The padded image is dealt out into one plane for each phase of the strides. In a plane the lines
// follow one another, so the pixels under one tap of successive outputs are evenly spaced: they are
// rows of a matrix. A line is a little longer than the output's, and its last rows go to waste.
#pragma once

#include "products/rows.h"

namespace gemmserve::GEMMSERVE_LAYER {

class PaddedImage {
 public:
  // Whether it can serve such a kernel, and wastes few rows.
  static bool suits(const Geometry& g, const MatrixKernel& kernel);

  explicit PaddedImage(const Geometry& g);

  size_t rows() const { return (g_.output[0] - 1) * width_ + g_.output[1]; }  // of an image
  size_t row_stride() const { return spread(g_.channels); }
  size_t planes() const { return g_.strides[0] * g_.strides[1]; }
  // The bytes that `fill` writes for this many rows.
  size_t size(size_t rows) const { return planes() * (rows + halo_) * row_stride(); }

  // Writes a Block's runs, one for each tap, for a copy that serves this many rows.
  void locate_taps(size_t rows, DepthRun* runs) const;
  // Writes all that rows [first, first + count) of an image read, in the room of `capacity` rows.
  void fill(const Rows& input, size_t image, size_t first, size_t count, size_t capacity,
            uint8_t* to) const;

  // Calls `work(rows to skip, output pixel, pixels)` for each run of rows that is not waste.
  template <class Work>
  void for_each_run(size_t image, size_t first, size_t count, const Work& work) const {
    const size_t wanted = g_.output[1];
    size_t x = first % width_, line = (image * g_.output[0] + first / width_) * wanted;
    for (size_t done = 0; done < count; done += width_ - x, x = 0, line += wanted) {
      if (x < wanted) work(done, line + x, std::min(wanted - x, count - done));
    }
  }

 private:
  Geometry g_;
  size_t width_;  // of a plane
  size_t halo_;   // how far past its own pixel a row reads
};

}  // namespace gemmserve::GEMMSERVE_LAYER
