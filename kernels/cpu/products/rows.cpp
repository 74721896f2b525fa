#include "products/rows.h"

#include <stdexcept>

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// Copies runs of bytes in whole vectors, flipping their sign bits or not, and widening them or not.
template <bool Widen>
struct Copier {
  static constexpr ptrdiff_t kGrowth = Widen ? 2 : 1, kStep = kVectorBytes / kGrowth;

  const uint8_t* input_end;
  U8 flip, padding;

  GEMMSERVE_INLINE U8 convert(const uint8_t* from) const {
    return (Widen ? U8(widen_to_words(from)) : load<U8>(from)) ^ flip;
  }

  // Reads up to kStep - 1 bytes too many.
  GEMMSERVE_INLINE uint8_t* copy_freely(const uint8_t* from, ptrdiff_t size, uint8_t* to) const {
    ptrdiff_t i = 0;
    do store(to + i * kGrowth, convert(from + i));
    while ((i += kStep) < size);
    return to + size * kGrowth;
  }

  // For runs of at most half a vector, since shorter stores cross fewer cache lines.
  GEMMSERVE_INLINE void copy_half(const uint8_t* from, uint8_t* to) const {
    using Half = uint8_t __attribute__((vector_size(kVectorBytes / 2)));
    const U8 converted = Widen ? convert(from) : flip;
    store(to, load<Half>(&converted) ^ (Widen ? Half{} : load<Half>(from)));
  }

  GEMMSERVE_INLINE uint8_t* copy(const uint8_t* from, ptrdiff_t size, uint8_t* to) const {
    if (input_end - from >= size + kStep) return copy_freely(from, size, to);
    for (ptrdiff_t i = 0; i < size; i += kStep) {
      const U8 last = load_first<U8>(from + i, size - i);
      store(to + i * kGrowth, convert(reinterpret_cast<const uint8_t*>(&last)));
    }
    return to + size * kGrowth;
  }

  GEMMSERVE_INLINE uint8_t* pad(ptrdiff_t size, uint8_t* to) const {
    for (ptrdiff_t i = 0; i < size; i += kStep) store(to + i * kGrowth, padding);
    return to + size * kGrowth;
  }
};

// The taps of a window's row are one run of bytes, or else each is a run of its own.
bool joins_taps(const Rows& rows) { return rows.matrices == 1 && rows.geometry->dilations[1] == 1; }

template <bool Widen>
class PatchGatherer {
 public:
  PatchGatherer(const Rows& rows, const Copier<Widen>& copier, size_t group, size_t stride)
      : g_(*rows.geometry),
        copier_(copier),
        joined_(joins_taps(rows)),
        pixel_(g_.channels * size_of(rows.type)),
        tap_(pixel_ / rows.matrices),
        run_taps_(joined_ ? g_.window[1] : 1),
        run_(run_taps_ * tap_),
        stride_(stride),
        data_(rows.data + group * tap_) {}

  // Line by line of the output, and within that run by run of the window.
  void gather(Span which, uint8_t* block) const {
    ptrdiff_t x = which.first % g_.output[1], y = which.first / g_.output[1] % g_.output[0];
    ptrdiff_t image = which.first / g_.output[1] / g_.output[0];
    for (ptrdiff_t left = which.count; left > 0; x = 0) {
      const ptrdiff_t pixels = min(g_.output[1] - x, left);
      uint8_t* to = block;
      for (ptrdiff_t i = 0; i < g_.window[0]; ++i) {
        const ptrdiff_t row = y * g_.strides[0] - g_.padding[0] + i * g_.dilations[0];
        for (ptrdiff_t j = 0; j < g_.window[1]; j += run_taps_, to += run_ * kGrowth) {
          if (row < 0 || row >= g_.input[0]) {
            for (ptrdiff_t p = 0; p < pixels; ++p) copier_.pad(run_, to + p * stride_);
          } else {
            copy_runs((image * g_.input[0] + row) * g_.input[1] * pixel_,
                      x * g_.strides[1] - g_.padding[1] + j * g_.dilations[1], pixels, to);
          }
        }
      }
      left -= pixels;
      block += pixels * stride_;
      if (++y == g_.output[0]) y = 0, ++image;
    }
  }

 private:
  static constexpr ptrdiff_t kGrowth = Copier<Widen>::kGrowth, kStep = Copier<Widen>::kStep;

  // One run for each of `count` patches. The first begins at `column` of the input's `line`.
  GEMMSERVE_INLINE void copy_runs(ptrdiff_t line, ptrdiff_t column, ptrdiff_t count,
                                  uint8_t* to) const {
    const ptrdiff_t step = g_.strides[1], size = copier_.input_end - data_;
    for (; count > 0 && column < 0; --count, column += step, to += stride_) {
      copy_edge(line, column, to);
    }
    for (ptrdiff_t last = column + (count - 1) * step; count > 0; --count, last -= step) {
      if (last + run_taps_ <= g_.input[1] && line + last * pixel_ + run_ + kStep <= size) break;
      copy_edge(line, last, to + (count - 1) * stride_);
    }
    if (count == 0) return;
    const Copier<Widen> copier = copier_;
    const ptrdiff_t run = run_, from_step = step * pixel_, stride = stride_;
    const uint8_t* from = data_ + line + column * pixel_;
    if (2 * run <= kStep) {
#pragma GCC unroll 4
      for (; count > 0; --count, from += from_step, to += stride) copier.copy_half(from, to);
    } else {
      for (; count > 0; --count, from += from_step, to += stride) copier.copy_freely(from, run, to);
    }
  }

  // A run that may lie partly outside the image, or at the very end of the input.
  GEMMSERVE_INLINE void copy_edge(ptrdiff_t line, ptrdiff_t column, uint8_t* to) const {
    const ptrdiff_t begin = clamp<ptrdiff_t>(-column, 0, run_taps_);
    const ptrdiff_t end = clamp(g_.input[1] - column, begin, run_taps_);
    to = copier_.pad(begin * tap_, to);
    if (begin < end) {
      to = copier_.copy(data_ + line + (column + begin) * pixel_, (end - begin) * tap_, to);
    }
    copier_.pad((run_taps_ - end) * tap_, to);
  }

  const Geometry g_;
  const Copier<Widen> copier_;
  const bool joined_;
  const ptrdiff_t pixel_, tap_, run_taps_, run_, stride_;  // all but run_taps_ in bytes
  const uint8_t* const data_;
};

template <bool Widen>
void gather_as(const Rows& rows, int32_t shift, size_t depth, Span part, size_t matrix, Span which,
               Strided to) {
  const auto fill = [](int32_t value) { return Widen ? U8(splat<I16>(value)) : splat<U8>(value); };
  const Geometry* g = rows.geometry;
  const size_t element = size_of(rows.type);
  const size_t elements =
      g ? g->images * g->input[0] * g->input[1] * g->channels : rows.matrices * rows.count * depth;
  const Copier<Widen> copier{rows.data + elements * element, fill(shift ? 0x80 : 0),
                             fill(rows.zero_point + shift)};
  if (g) return PatchGatherer(rows, copier, matrix, to.stride).gather(which, to.data);
  const uint8_t* from =
      rows.data + ((matrix * rows.count + which.first) * depth + part.first) * element;
  for (size_t r = 0; r < which.count; ++r, from += depth * element, to.data += to.stride) {
    copier.copy(from, part.count * element, to.data);
  }
}

}  // namespace

Geometry::Geometry(const Fields& fields) {
  const Shape in = fields.shape("input"), out = fields.shape("output");
  images = in[0];
  live_images = fields.live_length("input", 0);
  if (live_images.extent != fields.live_size("input").extent) {
    throw std::invalid_argument("under a window, only the number of images can have an extent");
  }
  channels = in[3];
  for (int axis : {0, 1}) {
    const std::string index = std::to_string(axis);
    input[axis] = in[1 + axis];
    output[axis] = out[1 + axis];
    window[axis] = fields.integer("window.size." + index);
    strides[axis] = fields.integer("window.strides." + index);
    dilations[axis] = fields.integer("window.dilations." + index);
    padding[axis] = fields.integer("window.padding." + index);
  }
}

int32_t shift_for(const MatrixKernel& kernel, Type type) {
  if (kernel.a == Operands::kInt8) return type == Type::kUint8 ? -128 : 0;
  return type == Type::kInt8 ? 128 : 0;
}

size_t room_for_patch(const Rows& rows, const MatrixKernel& kernel) {
  const Geometry& g = *rows.geometry;
  const size_t tap = g.channels / rows.matrices * size_of(kernel.a);
  // What the last copy spoils must not reach the next patch, which is already under way.
  return g.taps() * tap + (tap % kVectorBytes ? kVectorBytes : 0);
}

void gather(const Rows& rows, const MatrixKernel& kernel, size_t depth, Span part, size_t matrix,
            Span which, Strided to) {
  const auto gather = kernel.a == Operands::kInt16 ? gather_as<true> : gather_as<false>;
  gather(rows, shift_for(kernel, rows.type), depth, part, matrix, which, to);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
