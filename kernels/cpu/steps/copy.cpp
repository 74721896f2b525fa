// Copy: the last axis is written in order. If another axis is the one that is read in order, the
// two are transposed in squares, so that both sides use whole cache lines.
#include "core/step.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

struct Axis {
  Length length;
  size_t from_stride, to_stride;
};

template <class T>
class Copy final : public Step {
  // A square's rows are 16 bytes, which every instruction set interleaves in one step.
  static constexpr size_t kSide = 16 / sizeof(T), kTile = 256 / sizeof(T);
  typedef T Row __attribute__((vector_size(16)));

 public:
  explicit Copy(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        start_(fields.integer("start")),
        size_(fields.live_size("output")) {
    const Shape shape = fields.shape("output");
    for (size_t axis = shape.size(), stride = 1; axis-- > 0; stride *= shape[axis]) {
      const Axis next{fields.live_length("output", axis),
                      size_t(fields.integer("strides." + std::to_string(axis))), stride};
      if (axis + 1 == shape.size()) {
        across_ = next;
      } else if (next.from_stride == 1 && across_.from_stride > 1 && !transposes_) {
        down_ = next;
        transposes_ = shape[axis] > 1;
      } else {
        outer_.push_back(next);
      }
    }
  }

  std::string kernel() const override { return transposes_ ? "transpose" : "copy"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_), across = run.live(across_.length),
                 down = run.live(down_.length);
    const size_t width = transposes_ ? kTile : 64 * kTile;
    const size_t height = across < kSide ? 16 * kTile : kTile;
    const size_t wide = divide_up(across, width), tall = divide_up(down, height);
    const size_t tiles = size / across / down * wide * tall;
    run.threads.for_ranges(tiles, 1, size * sizeof(T) / 4, [&](size_t begin, size_t end) {
      for (size_t tile = begin; tile < end; ++tile) {
        const size_t x = tile % wide * width, y = tile / wide % tall * height;
        const T* from = run.at<T>(input_) + start_ + x * across_.from_stride + y;
        T* to = run.at<T>(output_) + x + y * down_.to_stride;
        size_t rest = tile / wide / tall;
        for (const Axis& axis : outer_) {
          const size_t length = run.live(axis.length);
          from += rest % length * axis.from_stride;
          to += rest % length * axis.to_stride;
          rest /= length;
        }
        copy_tile(from, to, min(height, down - y), min(width, across - x));
      }
    });
  }

 private:
  template <size_t Half, size_t... I>
  static GEMMSERVE_INLINE Row interleave(Row a, Row b, std::index_sequence<I...>) {
    return __builtin_shufflevector(a, b, (Half * kSide / 2 + I / 2 + I % 2 * kSide)...);
  }

  static GEMMSERVE_INLINE void transpose_square(const T* from, size_t from_stride, T* to,
                                                size_t to_stride) {
    Row rows[kSide], mixed[kSide];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kSide; ++i) rows[i] = load<Row>(from + i * from_stride);
    GEMMSERVE_UNROLL
    for (size_t round = 1; round < kSide; round *= 2) {
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kSide / 2; ++i) {
        constexpr std::make_index_sequence<kSide> lanes;
        mixed[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], lanes);
        mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kSide / 2], lanes);
      }
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
    }
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kSide; ++i) store(to + i * to_stride, rows[i]);
  }

  // Every image model starts with this. Compilers vectorize it, since its width is a constant.
  static void interleave_colours(const T* __restrict from, size_t plane, T* __restrict to,
                                 size_t pixels) {
    for (size_t i = 0; i < pixels; ++i) {
      for (size_t colour = 0; colour < 3; ++colour) to[3 * i + colour] = from[colour * plane + i];
    }
  }

  void copy_tile(const T* from, T* to, size_t height, size_t width) const {
    const size_t from_stride = across_.from_stride, to_stride = down_.to_stride;
    if (from_stride == 0) return void(std::fill_n(to, width, *from));
    if (from_stride == 1) return void(std::copy_n(from, width, to));
    if (width == 3 && to_stride == 3) return interleave_colours(from, from_stride, to, height);
    if (height >= kSide && width >= kSide) {
      // The last square of a row or column overlaps the one before it.
      for (size_t y = 0; y < height; y += kSide) {
        for (size_t x = 0; x < width; x += kSide) {
          const size_t top = min(y, height - kSide), left = min(x, width - kSide);
          transpose_square(from + left * from_stride + top, from_stride,
                           to + top * to_stride + left, to_stride);
        }
      }
    } else if (height > width) {
      for (size_t x = 0; x < width; ++x) {
        for (size_t y = 0; y < height; ++y) to[y * to_stride + x] = from[x * from_stride + y];
      }
    } else {
      for (size_t y = 0; y < height; ++y) {
        for (size_t x = 0; x < width; ++x) to[y * to_stride + x] = from[x * from_stride + y];
      }
    }
  }

  Operand input_, output_;
  size_t start_;
  Length size_;
  Axis across_{}, down_{{1}, 1, 0};
  bool transposes_ = false;
  std::vector<Axis> outer_;  // innermost first
};

}  // namespace

Step* make_copy(const Fields& fields, const Isa&) {
  const size_t element = size_of(fields.type("output"));
  if (element == 1) return new Copy<uint8_t>(fields);
  if (element == 2) return new Copy<uint16_t>(fields);
  return new Copy<uint32_t>(fields);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
