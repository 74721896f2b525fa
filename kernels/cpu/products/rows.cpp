#include "products/rows.h"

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

template <bool Widen>
void gather_patches(const Rows& rows, const Copier<Widen> copier, size_t group, size_t first,
                    size_t count, uint8_t* block, size_t stride) {
  const Geometry g = *rows.geometry;
  const ptrdiff_t pixel = g.channels * size_of(rows.type), line = g.input[1] * pixel;
  const ptrdiff_t tap = pixel / rows.matrices;
  // The taps of a window's row are one run of bytes, or else each is a run of its own.
  const bool joined = tap == pixel && g.dilations[1] == 1;
  const ptrdiff_t run_taps = joined ? g.window[1] : 1, run = run_taps * tap;
  const ptrdiff_t line_step = g.dilations[0] * line;
  const uint8_t* const data = rows.data + group * tap;

  ptrdiff_t x = first % g.output[1], y = first / g.output[1] % g.output[0];
  ptrdiff_t image = first / g.output[1] / g.output[0];
  // Up to here, windows lie within the width.
  const ptrdiff_t inner_end =
      divide_up(max<ptrdiff_t>(g.input[1] + g.padding[1] - run_taps + 1, 0), g.strides[1]);
  const ptrdiff_t x_step = g.strides[1] * pixel;
  while (count > 0) {
    const ptrdiff_t top = y * g.strides[0] - g.padding[0], left = x * g.strides[1] - g.padding[1];
    const ptrdiff_t corner = (image * g.input[0] + top) * line + left * pixel;
    const ptrdiff_t bottom = top + (g.window[0] - 1) * g.dilations[0];
    ptrdiff_t pixels = min<ptrdiff_t>(min(inner_end, g.output[1]) - x, count);
    const ptrdiff_t last_run = corner + (pixels - 1) * x_step + (g.window[0] - 1) * line_step;
    uint8_t* to = block;
    if (joined && top >= 0 && bottom < g.input[0] && left >= 0 && pixels > 0 &&
        last_run + run + copier.kStep <= copier.input_end - data) {
      const auto copy_all = [&](const auto& copy) {
        for (ptrdiff_t p = 0; p < pixels; ++p, to += stride) {
          const uint8_t* from = data + corner + p * x_step;
          for (uint8_t* at = to; at < to + g.window[0] * run * copier.kGrowth;) {
            copy(from, at);
            from += line_step;
            at += run * copier.kGrowth;
          }
        }
      };
      if (2 * run <= copier.kStep) {
        copy_all([&](const uint8_t* from, uint8_t* at) { copier.copy_half(from, at); });
      } else {
        copy_all([&](const uint8_t* from, uint8_t* at) { copier.copy_freely(from, run, at); });
      }
    } else {
      pixels = 1;
      for (ptrdiff_t i = 0; i < g.window[0]; ++i) {
        const ptrdiff_t row = top + i * g.dilations[0];
        for (ptrdiff_t j = 0; j < g.window[1]; j += run_taps) {
          const ptrdiff_t column = left + j * g.dilations[1];
          const ptrdiff_t begin = max<ptrdiff_t>(-column, 0);
          const ptrdiff_t end = min(run_taps, g.input[1] - column);
          if (row < 0 || row >= g.input[0] || begin >= end) {
            to = copier.pad(run, to);
            continue;
          }
          const ptrdiff_t start = corner + i * line_step + (column - left + begin) * pixel;
          to = copier.pad(begin * tap, to);
          to = copier.copy(data + start, (end - begin) * tap, to);
          to = copier.pad((run_taps - end) * tap, to);
        }
      }
    }
    count -= pixels;
    block += pixels * stride;
    if ((x += pixels) < g.output[1]) continue;
    x = 0;
    if (++y < g.output[0]) continue;
    y = 0;
    ++image;
  }
}

template <bool Widen>
void gather_as(const Rows& rows, int32_t shift, size_t depth, size_t matrix, size_t first,
               size_t count, uint8_t* to, size_t stride) {
  const auto fill = [](int32_t value) { return Widen ? U8(splat<I16>(value)) : splat<U8>(value); };
  const Geometry* g = rows.geometry;
  const size_t elements =
      g ? g->images * g->input[0] * g->input[1] * g->channels : rows.matrices * rows.count * depth;
  const Copier<Widen> copier{rows.data + elements * size_of(rows.type), fill(shift ? 0x80 : 0),
                             fill(rows.zero_point + shift)};
  if (g) return gather_patches(rows, copier, matrix, first, count, to, stride);
  const size_t size = depth * size_of(rows.type);
  const uint8_t* from = rows.data + (matrix * rows.count + first) * size;
  for (; count > 0; --count, from += size, to += stride) copier.copy(from, size, to);
}

}  // namespace

Geometry::Geometry(const Fields& fields) {
  const Shape in = fields.shape("input"), out = fields.shape("output");
  images = in[0];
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

void gather(const Rows& rows, const MatrixKernel& kernel, size_t depth, size_t matrix, size_t first,
            size_t count, uint8_t* to, size_t stride) {
  const auto gather = kernel.a == Operands::kInt16 ? gather_as<true> : gather_as<false>;
  gather(rows, shift_for(kernel, rows.type), depth, matrix, first, count, to, stride);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
