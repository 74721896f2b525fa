// MaxPool and AveragePool. Vectors run along the channels, so each lane meets its taps in row
// order.
#include <limits>

#include "products/bytes.h"
#include "products/rescale.h"
#include "products/rows.h"
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// The taps of one window that lie inside the image.
template <class T>
struct Taps {
  const T* first;
  size_t rows, columns;
  size_t row_stride, column_stride;

  template <class Visit>
  GEMMSERVE_INLINE void for_each(const Visit& visit) const {
    for (size_t y = 0; y < rows; ++y) {
      for (size_t x = 0; x < columns; ++x) visit(first + y * row_stride + x * column_stride);
    }
  }
};

// Along one axis, the position of a window's first tap inside the image, and how many are inside.
struct Span {
  Span(const Geometry& g, int axis, ptrdiff_t position) {
    const ptrdiff_t origin = position * g.strides[axis] - g.padding[axis], step = g.dilations[axis];
    const auto taps_before = [&](ptrdiff_t edge) -> ptrdiff_t {
      if (edge <= origin) return 0;
      return edge > origin + (g.window[axis] - 1) * step ? g.window[axis]
                                                         : divide_up(edge - origin, step);
    };
    const ptrdiff_t skipped = taps_before(0);
    count = taps_before(g.input[axis]) - skipped;
    start = count ? origin + skipped * step : 0;
  }

  size_t start, count;
};

template <class T>
struct Maximum {
  typedef T Vector __attribute__((vector_size(kVectorBytes)));
  using Limits = std::numeric_limits<T>;
  static constexpr const char* kName = "max_pool";
  static constexpr T kLeast = Limits::has_infinity ? -Limits::infinity() : Limits::min();

  explicit Maximum(const Fields&) {}

  GEMMSERVE_INLINE Vector operator()(const Taps<T>& taps, size_t count, size_t) const {
    Vector best = splat<Vector>(kLeast);
    taps.for_each([&](const T* x) { best = max(load_first<Vector>(x, count * sizeof(T)), best); });
    return best;
  }
};

struct FloatAverage {
  static constexpr const char* kName = "average_pool";

  explicit FloatAverage(const Fields& fields) : factors(fields.array<float>("factor")) {}

  GEMMSERVE_INLINE F32 operator()(const Taps<float>& taps, size_t count, size_t pixel) const {
    F32 sum{};
    taps.for_each([&](const float* x) { sum += load_first<F32>(x, count * 4); });
    return canonical(sum * factors[pixel]);
  }

  const float* factors;
};

template <class T>
struct ByteAverage {
  using Limits = std::numeric_limits<T>;
  static constexpr const char* kName = "average_pool";

  explicit ByteAverage(const Fields& fields)
      : factors(fields.array<float>("factor")),
        input_zero_point(fields.integer("input_zero_point")),
        narrow(fields.type("output"), fields.integer("output_zero_point"), Limits::min(),
               Limits::max()) {}

  GEMMSERVE_INLINE U8 operator()(const Taps<T>& taps, size_t count, size_t pixel) const {
    const I32 start = splat<I32>(-input_zero_point * int32_t(taps.rows * taps.columns));
    I32 sums[4] = {start, start, start, start};
    taps.for_each([&](const T* x) __attribute__((always_inline)) {
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < 4; ++v) {
        if (v * kLanes < count) sums[v] += widen_first(x + v * kLanes, count - v * kLanes);
      }
    });
    const I32 factor = I32(splat<F32>(factors[pixel]));
    GEMMSERVE_UNROLL
    for (I32& sum : sums) sum = rescale(Rule::kFloat, sum, factor, I32{});
    return narrow(sums);
  }

  const float* factors;
  int32_t input_zero_point;
  ByteNarrower narrow;
};

// `Combine(taps, count, pixel)` gives one vector of channels, of which at most `count` exist.
template <class T, class Combine>
class WindowPool final : public Step {
  static constexpr size_t kChannels = kVectorBytes / sizeof(T);

 public:
  explicit WindowPool(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        geometry_(fields),
        combine_(fields) {}

  std::string kernel() const override { return Combine::kName; }

  void run(const Run& run) const override {
    const Geometry g = geometry_.live(run);
    const size_t cycles = g.output_pixels() * g.taps() * divide_up(g.channels, kChannels) * 2;
    run.threads.for_ranges(g.images * g.output[0], 1, cycles, [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; ++row) {
        const size_t image = row / g.output[0];
        pool_row(run.at<T>(input_) + image * g.input[0] * g.input[1] * g.channels,
                 row % g.output[0], run.at<T>(output_) + row * g.output[1] * g.channels, run.stop);
      }
    });
  }

 private:
  void pool_row(const T* image, size_t y, T* to, StopFlag stop) const {
    const Geometry g = geometry_;
    const Combine combine = combine_;
    const size_t channels = g.channels, pitch = g.input[1] * channels;
    const Span down(g, 0, y);
    for (ptrdiff_t x = 0; x < g.output[1]; ++x, to += channels) {
      stop.check();
      const Span across(g, 1, x);
      const T* corner = image + down.start * pitch + across.start * channels;
      for (size_t c = 0; c < channels; c += kChannels) {
        const Taps<T> taps{corner + c, down.count, across.count, g.dilations[0] * pitch,
                           g.dilations[1] * channels};
        const size_t count = channels - c, pixel = y * g.output[1] + x;
        if (count >= kChannels) {  // spelled out, so that the loop over the taps has no test
          store(to + c, combine(taps, kChannels, pixel));
        } else {
          store_first(to + c, combine(taps, count, pixel), count * sizeof(T));
        }
      }
    }
  }

  Operand input_, output_;
  Geometry geometry_;
  Combine combine_;
};

template <class OfFloats, template <class> class OfBytes>
Step* make_pool(const Fields& fields) {
  const Type type = fields.type("input");
  if (type == Type::kUint8) return new WindowPool<uint8_t, OfBytes<uint8_t>>(fields);
  if (type == Type::kInt8) return new WindowPool<int8_t, OfBytes<int8_t>>(fields);
  return new WindowPool<float, OfFloats>(fields);
}

}  // namespace

Step* make_max_pool(const Fields& fields, const Isa&) {
  return make_pool<Maximum<float>, Maximum>(fields);
}

Step* make_average_pool(const Fields& fields, const Isa&) {
  return make_pool<FloatAverage, ByteAverage>(fields);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
