// Convolution that neither gathers patches nor multiplies padding, which is 18% of the taps
// of a 3×3 window on a 7×7 image.
//
// The output falls into zones, such as the top border or the interior, whose pixels have the same
// taps inside the image. Along a row or a column of a zone the patches are evenly spaced, so they
// are the rows of a matrix, with one run of depth for each row of the window, or if that is dilated
// for each tap.
//
// The kernel must take the operands as they are: uint8 input, and stored int8 weights without a
// zero point; or float32 with finite stored weights, for which the padding changes no sum.
#include "products/borders.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "products/rows.h"
#include "products/stage.h"
#include "products/weights.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kWidestStrip = 64, kStripStep = 16;  // in columns
constexpr ptrdiff_t kLongestLine = 36;
// With fewer channels, it takes longer lines to repay a call of the kernel.
constexpr ptrdiff_t kFewChannels = 8, kLongestShallowLine = 120;
constexpr ptrdiff_t kFewestPixels = 3;  // a shorter line takes as long, to read its weights

// Along one axis: `count` outputs from `first` on, which have taps [begin, end) inside the image.
struct Stretch {
  ptrdiff_t first, count, begin, end;
};

std::vector<Stretch> stretches_along(const Geometry& g, int axis) {
  std::vector<Stretch> stretches;
  for (ptrdiff_t i = 0; i < g.output[axis]; ++i) {
    const ptrdiff_t start = i * g.strides[axis] - g.padding[axis];
    const auto taps_before = [&](ptrdiff_t place) {
      return min<ptrdiff_t>(divide_up(max<ptrdiff_t>(place - start, 0), g.dilations[axis]),
                            g.window[axis]);
    };
    const ptrdiff_t begin = taps_before(0), end = taps_before(g.input[axis]);
    if (stretches.empty() || stretches.back().begin != begin || stretches.back().end != end) {
      stretches.push_back({i, 0, begin, end});
    }
    ++stretches.back().count;
  }
  return stretches;
}

class Bordered final : public Step {
 public:
  Bordered(const Fields& fields, const Isa& isa, const WeightShape& shape)
      : g_(fields),
        pixel_size_(g_.channels * size_of(shape.type)),
        longest_line_(g_.channels < kFewChannels ? kLongestShallowLine : kLongestLine),
        input_(fields.operand("input")),
        zero_point_(fields.integer("input_zero_point")),
        weights_(fields, "weights", isa, shape),
        stage_(fields, shape.depth) {
    const int32_t* tap_sums = nullptr;
    if (shape.type == Type::kInt8) {
      tap_sums = reinterpret_cast<const int32_t*>(
          fields.prepared("weights", "tap sums", [&](const void* all) { return sum_taps(all); }));
    }
    for (const Stretch& down : stretches_along(g_, 0)) {
      for (const Stretch& across : stretches_along(g_, 1)) add_zone(down, across, tap_sums);
    }
  }

  std::string kernel() const override {
    return std::string("conv_bordered_") + weights_.packing().kernel->name;
  }

  Ahead constants() const override { return weights_.constant_panels(); }

  void run(const Run& run) const override {
    const Packing& packing = weights_.packing();
    const Weights::Packed weights(weights_, run);
    Stage stage = stage_.bind(run);
    // The misses of writing the output are hidden among the multiplications, if the kernel is the
    // one that writes it. If it also adds the bias, the stage may have nothing left to do.
    const bool direct = size_of(stage.output_type) == 4 && stage.columns % kLanes == 0;
    const bool bias_first = stage.float_sums && !stage.scale && !stage.row_scale && !stage.addend;
    const float* const bias = direct && bias_first ? std::exchange(stage.bias, nullptr) : nullptr;
    // Every line reads a strip of weights again. A large one leaves no room to fetch the next.
    const bool large = 2 * kWidestStrip / kLanes * packing.panel_stride > second_level_cache();
    const size_t columns = packing.shape.columns;
    const size_t strips = divide_up(columns, large ? 4 * kLanes : kWidestStrip);
    // Strips of nearly equal width, since a narrow last one would leave its tiles half empty.
    const size_t strip_columns = round_up(divide_up(columns, strips), kStripStep);
    const size_t strip_size = strip_columns / kLanes * packing.panel_stride;
    const Geometry g = g_.live(run);
    const size_t cycles =
        g.output_pixels() * columns * packing.shape.depth / packing.kernel->macs_per_cycle;
    const size_t count = g.images * strips * lines_.size();
    const size_t threads = run.threads.count_for(cycles);
    const Ahead afterwards = threads == 1 ? run.afterwards : Ahead{};
    run.threads.share(threads, count, [&](Tasks& tasks) {
      const Scratch scratch(longest_line_ * strip_columns * 4);
      for (size_t task; tasks.next(task);) {
        const size_t index = task % lines_.size(), image = task / lines_.size() % g.images;
        const size_t strip = task / lines_.size() / g.images, column = strip * strip_columns;
        const size_t width = min(strip_columns, columns - column);
        const Line& line = lines_[index];
        const Zone& zone = zones_[line.zone];
        const uint8_t* const b = weights.data + strip * strip_size;
        const Ahead next{b + strip_size, b + (large ? 1 : 2) * strip_size};
        const Ahead ahead = strip + 1 < strips ? next : afterwards;
        Sums sums{scratch.data(),
                  strip_columns * 4,
                  image * g_.output[0] * g_.output[1] + line.output,
                  line.pixels,
                  column,
                  width,
                  zone.column_sums.empty() ? nullptr : zone.column_sums.data() + column,
                  zero_point_,
                  line.output_step};
        if (direct) {
          sums.data = static_cast<uint8_t*>(stage.output) + (sums.row * columns + column) * 4;
          sums.stride = line.output_step * columns * 4;
        }
        Block block{run.at(input_) + (image * g_.input[0] * g_.input[1] + line.input) * pixel_size_,
                    b,
                    sums.data,
                    line.input_step * pixel_size_,
                    packing.panel_stride,
                    sums.stride,
                    line.pixels,
                    divide_up(width, kLanes),
                    zone.depth,
                    ahead.share(line.work.first, line.work.count, work_)};
        block.cold_sums = direct;
        block.bias = bias ? bias + column : nullptr;
        block.runs = zone.runs.data();
        block.run_count = zone.runs.size();
        packing.kernel->multiply(block);
        stage.finish(sums);
      }
    });
  }

 private:
  struct Zone {
    std::vector<DepthRun> runs;
    size_t depth;                      // of each run
    std::vector<int32_t> column_sums;  // of integers
  };

  // Places and steps are in pixels. `input` is that of the first tap inside the image.
  struct Line {
    size_t zone, pixels, input, input_step, output, output_step;
    Span work;  // its part of `work_`
  };

  // As [column][tap].
  Memory sum_taps(const void* weights) const {
    const size_t count = weights_.packing().shape.columns * g_.taps();
    Memory sums(count * 4);
    const int8_t* tap = static_cast<const int8_t*>(weights);
    for (size_t i = 0; i < count; ++i, tap += g_.channels) {
      sums.data<int32_t>()[i] = std::accumulate(tap, tap + g_.channels, 0);
    }
    return sums;
  }

  void add_zone(const Stretch& down, const Stretch& across, const int32_t* tap_sums) {
    const ptrdiff_t width = across.end - across.begin, run = g_.dilations[1] == 1 ? width : 1;
    Zone zone{{},
              size_t(run * g_.channels),
              std::vector<int32_t>(tap_sums ? weights_.packing().shape.columns : 0)};
    for (ptrdiff_t i = down.begin; i < down.end; ++i) {
      for (ptrdiff_t j = 0; j < width; j += run) {
        const size_t pixel = (i - down.begin) * g_.dilations[0] * g_.input[1] + j * g_.dilations[1];
        const size_t tap = i * g_.window[1] + across.begin + j;
        zone.runs.push_back({pixel * pixel_size_, tap * pixel_size_ * kLanes});
      }
      const int32_t* taps = tap_sums ? tap_sums + i * g_.window[1] : nullptr;
      for (int32_t& sum : zone.column_sums) {
        sum = std::accumulate(taps + across.begin, taps + across.end, sum);
        taps += g_.taps();
      }
    }
    const bool upright = across.count == 1;
    const ptrdiff_t length = upright ? down.count : across.count;
    const ptrdiff_t parts = divide_up(length, longest_line_);
    for (ptrdiff_t i = 0; i < (upright ? 1 : down.count) * parts; ++i) {
      const ptrdiff_t begin = length * (i % parts) / parts, end = length * (i % parts + 1) / parts;
      const size_t y = down.first + (upright ? begin : i / parts);
      const size_t x = across.first + (upright ? 0 : begin);
      const size_t top = y * g_.strides[0] - g_.padding[0] + down.begin * g_.dilations[0];
      const size_t left = x * g_.strides[1] - g_.padding[1] + across.begin * g_.dilations[1];
      const size_t work = max(end - begin, kFewestPixels) * zone.runs.size() * run;
      lines_.push_back({zones_.size(),
                        size_t(end - begin),
                        top * g_.input[1] + left,
                        size_t(upright ? g_.strides[0] * g_.input[1] : g_.strides[1]),
                        y * g_.output[1] + x,
                        size_t(upright ? g_.output[1] : 1),
                        {work_, work}});
      work_ += work;
    }
    zones_.push_back(std::move(zone));
  }

  Geometry g_;
  size_t pixel_size_;  // in bytes
  ptrdiff_t longest_line_;
  Operand input_;
  int32_t zero_point_;
  Weights weights_;
  UnboundStage stage_;
  std::vector<Zone> zones_;
  std::vector<Line> lines_;
  size_t work_ = 0;  // of all lines, in taps
};

bool has_finite_weights(const Fields& fields) {
  const size_t count = fields.size("weights");
  return *fields.prepared("weights", "finite", [&](const void* elements) {
    const float* weights = static_cast<const float*>(elements);
    Memory answer(1);
    *answer.data() =
        std::all_of(weights, weights + count, [](float x) { return std::isfinite(x); });
    return answer;
  });
}

// Whether the kernel can take the operands as they are, and gains by it.
bool suits_kernel(const Fields& fields, const Isa& isa, const Geometry& g) {
  if (fields.type("input") == Type::kFloat32) return has_finite_weights(fields);
  const MatrixKernel& kernel = isa.kernels.bytes;
  return kernel.a == Operands::kUint8 && kernel.row_step == 1 &&
         fields.type("input") == Type::kUint8 && fields.type("weights") == Type::kInt8 &&
         !fields.has("weight_zero_point") && g.channels >= 32 &&
         g.channels % kernel.depth_step == 0;
}

}  // namespace

Step* make_bordered(const Fields& fields, const Isa& isa) {
  const Geometry g(fields);
  // Every output has taps inside the image, and most lie in lines that fill a tile.
  const auto fits = [&](int axis) {
    if (g.window[axis] > 7 || g.output[axis] < g.window[axis] + 4 || g.output[axis] > 256) {
      return false;
    }
    const std::vector<Stretch> all = stretches_along(g, axis);
    return std::all_of(all.begin(), all.end(), [](Stretch one) { return one.begin < one.end; });
  };
  if (!fields.is_constant("weights") || g.taps() == 1 || !fits(0) || !fits(1) ||
      !suits_kernel(fields, isa, g)) {
    return nullptr;
  }
  return new Bordered(
      fields, isa,
      {fields.type("weights"), 1, g.taps() * g.channels, fields.shape("output")[3], true});
}

}  // namespace gemmserve::GEMMSERVE_LAYER
