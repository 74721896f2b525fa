// Copy: the last axis is written in order. If another axis is the one that is read in order, the
// two are transposed in squares, so that both sides use whole cache lines.
#include "core/step.h"
#include "steps/transpose.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

struct Axis {
  Length length;
  size_t from_stride, to_stride;
};

template <class T>
class Copy final : public Step {
  static constexpr size_t kTile = 256 / sizeof(T);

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
    const size_t height = across < Square<T>::kSide ? 16 * kTile : kTile;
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
    transpose(from, from_stride, to, to_stride, height, width);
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
