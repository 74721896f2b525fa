#include "products/padded_image.h"

#include "products/bytes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kLargestHalo = 4096;  // in pixels; every block copies it anew

// How many pixels of a plane the last tap lies beyond the first.
ptrdiff_t reach(const Geometry& g, int axis) {
  return (g.window[axis] - 1) * g.dilations[axis] / g.strides[axis];
}

// The padding at the start of a line also serves as the padding at the end of the one before.
size_t plane_width(const Geometry& g) {
  const ptrdiff_t needed = g.output[1] + reach(g, 1);
  const ptrdiff_t filled = divide_up(g.padding[1] + g.input[1], g.strides[1]);
  return clamp(max(filled, needed - g.padding[1] / g.strides[1]), g.output[1], needed);
}

}  // namespace

bool PaddedImage::suits(const Geometry& g, const MatrixKernel& kernel) {
  const auto overlaps = [&](int axis) {
    return g.window[axis] > g.strides[axis] && reach(g, axis) <= g.output[axis];
  };
  return reach(g, 0) * plane_width(g) <= kLargestHalo && kernel.depth_step == kVectorBytes &&
         g.channels % kernel.depth_step == 0 && overlaps(0) && overlaps(1) &&
         g.output[0] * g.output[1] >= 128 && 8 * plane_width(g) <= 9 * size_t(g.output[1]);
}

PaddedImage::PaddedImage(const Geometry& g)
    : g_(g), width_(plane_width(g)), halo_(reach(g, 0) * width_ + reach(g, 1)) {}

void PaddedImage::locate_taps(size_t rows, DepthRun* runs) const {
  for (ptrdiff_t i = 0; i < g_.window[0]; ++i) {
    for (ptrdiff_t j = 0; j < g_.window[1]; ++j) {
      const size_t y = i * g_.dilations[0], x = j * g_.dilations[1];
      const size_t plane = y % g_.strides[0] * g_.strides[1] + x % g_.strides[1];
      const size_t pixel = plane * (rows + halo_) + y / g_.strides[0] * width_ + x / g_.strides[1];
      *runs++ = {pixel * row_stride(), (i * g_.window[1] + j) * g_.channels * kLanes};
    }
  }
}

void PaddedImage::fill(const Rows& input, size_t image, size_t first, size_t count, size_t capacity,
                       uint8_t* to) const {
  const Geometry g = g_;
  const size_t channels = g.channels, stride = row_stride(), width = width_;
  const U8 flip = splat<U8>(sign_flip(input.type)), padding = splat<U8>(input.zero_point) ^ flip;
  const uint8_t* const data = input.data + image * g.input[0] * g.input[1] * channels;
  for (size_t plane = 0; plane < planes(); ++plane, to += (capacity + halo_) * stride) {
    const size_t left = plane % g.strides[1] - g.padding[1];
    size_t y = first / width * g.strides[0] + plane / g.strides[1] - g.padding[0];
    size_t column = first % width;
    for (uint8_t *at = to, *end = to + (count + halo_) * stride; at < end; at += stride) {
      const size_t x = left + column * g.strides[1];
      if (y < size_t(g.input[0]) && x < size_t(g.input[1])) {
        const uint8_t* const from = data + (y * g.input[1] + x) * channels;
        for (size_t c = 0; c < channels; c += kVectorBytes)
          store(at + c, load<U8>(from + c) ^ flip);
      } else {
        for (size_t c = 0; c < channels; c += kVectorBytes) store(at + c, padding);
      }
      if (++column < width) continue;
      column = 0;
      y += g.strides[0];
    }
  }
}

}  // namespace gemmserve::GEMMSERVE_LAYER
