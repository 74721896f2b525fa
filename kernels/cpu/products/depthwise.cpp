// Depthwise convolution. Each lane is a channel, and each 32-bit cell holds one float or two int16
// taps that are neighbours in the window's row, so that one `dot` takes both.
//
// A thread keeps the input lines under its window as cells, padded and less their zero point, in a
// ring. The inner loop then has no edges, and each line is converted once.
#include "products/depthwise.h"

#include <numeric>

#include "products/rows.h"
#include "products/stage.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kSliceChannels = 64;  // of one task
constexpr size_t kRingBytes = 20 << 10;
constexpr size_t kPixelsAtOnce = 8;

// `T` is the input's element.
template <class T>
class Depthwise final : public Step {
  static constexpr bool kFloat = std::is_same_v<T, float>;
  static constexpr ptrdiff_t kCellTaps = kFloat ? 1 : 2;
  using Sum = std::conditional_t<kFloat, F32, I32>;
  using Cells = std::conditional_t<kFloat, F32, I16>;

 public:
  Depthwise(const Fields& fields, const Isa& isa)
      : g_(fields),
        channels_(fields.shape("output")[3]),
        row_cells_(divide_up(g_.window[1], kCellTaps)),
        spacing_(row_cells_ == 1 ? g_.strides[1]
                                 : std::gcd(g_.strides[1], kCellTaps * g_.dilations[1])),
        input_(fields.operand("input")),
        zero_point_(fields.integer("input_zero_point")),
        weight_type_(fields.type("weights")),
        weight_zero_points_(fields.array<int32_t>("weight_zero_point")),
        stage_(fields, g_.taps()) {
    slice_ = min(round_up(channels_, kLanes), kSliceChannels);
    const size_t fitting = kRingBytes / (g_.window[0] * slice_ * 4) * spacing_ / g_.strides[1];
    const size_t spans = divide_up(g_.output[1], max(fitting, 2 * kPixelsAtOnce));
    span_ = round_up(divide_up(g_.output[1], spans), kPixelsAtOnce);
    if (!fields.is_constant("weights")) {
      variable_weights_ = fields.operand("weights");
      return;
    }
    std::string name = std::string(isa.name) + " depthwise ";
    if (weight_zero_points_) {
      name.append(reinterpret_cast<const char*>(weight_zero_points_), channels_ * 4);
    }
    weights_ = fields.prepared("weights", name, [&](const void* weights) {
      Memory packed(packed_size());
      pack(weights, packed.data());
      return packed;
    });
  }

  std::string kernel() const override { return kFloat ? "depthwise_f32" : "depthwise_s16"; }

  void run(const Run& run) const override {
    const Scratch packed(weights_ ? 0 : packed_size());
    if (!weights_) pack(run.at(variable_weights_), packed.data());
    const uint8_t* weights = weights_ ? weights_ : packed.data();
    const Stage stage = stage_.bind(run);
    const size_t cycles = g_.output_pixels() * channels_ * (cells() + 6) / (2 * kLanes);
    const size_t threads = run.pool.threads_for(cycles);
    const size_t slices = divide_up(channels_, slice_), spans = divide_up(g_.output[1], span_);
    const size_t columns = g_.images * spans * slices;
    const size_t height =
        divide_up(g_.output[0], threads == 1 ? 1 : divide_up(4 * threads, columns));
    const size_t bands = divide_up(g_.output[0], height);
    run.pool.share(threads, columns * bands, [&](Tasks& tasks) {
      for (size_t task; tasks.next(task);) {
        const size_t channel = task % slices * slice_, x = task / slices % spans * span_;
        const size_t y = task / slices / spans % bands * height;
        convolve(run.at<T>(input_), weights, stage,
                 {task / slices / spans / bands, y, min(height, g_.output[0] - y), x,
                  min(span_, g_.output[1] - x), channel, min(slice_, channels_ - channel)});
      }
    });
  }

 private:
  // Part of the output.
  struct Region {
    size_t image, y, height, x, width, channel, channels;
  };

  size_t cells() const { return g_.window[0] * row_cells_; }
  size_t packed_size() const { return round_up(channels_, kLanes) * cells() * 4; }

  // As [vector of channels][cell][lane], less the zero points.
  void pack(const void* weights, uint8_t* packed) const {
    std::memset(packed, 0, packed_size());
    for (size_t c = 0, at = 0; c < channels_; ++c) {
      for (ptrdiff_t i = 0; i < g_.window[0]; ++i) {
        for (ptrdiff_t j = 0; j < g_.window[1]; ++j, ++at) {
          const size_t cell = c / kLanes * cells() + i * row_cells_ + j / kCellTaps;
          uint8_t* to = packed + (cell * kLanes + c % kLanes) * 4;
          if constexpr (kFloat) {
            store(to, static_cast<const float*>(weights)[at]);
          } else {
            const uint8_t bits = static_cast<const uint8_t*>(weights)[at];
            const int32_t value = weight_type_ == Type::kInt8 ? int8_t(bits) : bits;
            store<int16_t>(to + j % 2 * 2,
                           value - (weight_zero_points_ ? weight_zero_points_[c] : 0));
          }
        }
      }
    }
  }

  static GEMMSERVE_INLINE Sum read(const T* from) {
    if constexpr (kFloat) {
      return load<F32>(from);
    } else {
      return widen(from);
    }
  }

  // The input under a vector of output channels, anywhere.
  Sum read_carefully(const T* line, ptrdiff_t x, size_t channel) const {
    if (x < 0 || x >= g_.input[1]) return splat<Sum>(zero_point_);
    const size_t repeats = channels_ / g_.channels, count = min(kLanes, channels_ - channel);
    const T* pixel = line + x * g_.channels;
    if (repeats == 1 && (channel + kLanes <= channels_ ||
                         (x + 1) * channels_ + kLanes <= g_.input[1] * channels_)) {
      return read(pixel + channel);
    }
    T values[kLanes] = {};
    for (size_t i = 0; i < count; ++i) values[i] = pixel[(channel + i) / repeats];
    return read(values);
  }

  // Writes `count` positions of input line `y` as [vector of channels][position][lane].
  void convert_line(const T* input, const Region& region, ptrdiff_t y, ptrdiff_t count,
                    Cells* to) const {
    const size_t vectors = divide_up(region.channels, kLanes);
    if (y < 0 || y >= g_.input[0]) return void(std::memset(to, 0, vectors * count * sizeof(Cells)));
    const T* line = input + (region.image * g_.input[0] + y) * g_.input[1] * g_.channels;
    const ptrdiff_t left = region.x * g_.strides[1] - g_.padding[1], spacing = spacing_;
    const ptrdiff_t partner = (kCellTaps - 1) * g_.dilations[1], pixel = g_.channels;
    const Cells zero_point = splat<Cells>(zero_point_);
    const auto join = [&](Sum first, [[maybe_unused]] Sum second) {
      if constexpr (kFloat) {
        return first;
      } else {
        return I16((std::is_signed_v<T> ? first & 0xffff : first) | second << 16) - zero_point;
      }
    };
    // Positions [begin, end) have both taps, and a whole vector after each, inside the line.
    const ptrdiff_t overhang = divide_up(round_up(channels_, kLanes) - channels_, channels_);
    const ptrdiff_t room = g_.input[1] - overhang - partner - left;
    const ptrdiff_t begin = min<ptrdiff_t>(divide_up(max<ptrdiff_t>(-left, 0), spacing), count);
    ptrdiff_t end = clamp<ptrdiff_t>(divide_up(max<ptrdiff_t>(room, 0), spacing), begin, count);
    if (size_t(pixel) != channels_) end = begin;
    for (size_t v = 0; v < vectors; ++v, to += count) {
      const size_t channel = region.channel + v * kLanes;
      const auto convert_edge = [&](ptrdiff_t p) {
        const ptrdiff_t x = left + p * spacing;
        to[p] = join(read_carefully(line, x, channel),
                     kFloat ? Sum{} : read_carefully(line, x + partner, channel));
      };
      for (ptrdiff_t p = 0; p < begin; ++p) convert_edge(p);
      for (ptrdiff_t p = begin; p < end; ++p) {
        const T* from = line + (left + p * spacing) * pixel + channel;
        to[p] = join(read(from), read(from + partner * pixel));
      }
      for (ptrdiff_t p = end; p < count; ++p) convert_edge(p);
    }
  }

  void convolve(const T* input, const uint8_t* weights, const Stage& stage,
                const Region& region) const {
    const size_t vectors = divide_up(region.channels, kLanes), lines = g_.window[0];
    const size_t width = round_up(region.width, kPixelsAtOnce), row_cells = row_cells_;
    const size_t pixel_step = g_.strides[1] / spacing_;
    const size_t cell_step = kCellTaps * g_.dilations[1] / spacing_;
    const size_t positions = (region.width - 1) * pixel_step + (row_cells - 1) * cell_step + 1;
    // The last pixels read past their line, into sums that nobody uses.
    const size_t ring_size = lines * vectors * positions + kPixelsAtOnce * pixel_step;
    const Scratch scratch((ring_size + width * vectors) * sizeof(Sum) + 2 * lines * sizeof(size_t));
    Cells* const ring = scratch.data<Cells>();
    Sum* const sums = scratch.data<Sum>() + ring_size;
    ptrdiff_t* const held = reinterpret_cast<ptrdiff_t*>(sums + width * vectors);
    ptrdiff_t* const starts = held + lines;
    std::fill_n(held, lines, PTRDIFF_MIN);
    std::fill_n(ring + ring_size - kPixelsAtOnce * pixel_step, kPixelsAtOnce * pixel_step, Cells{});

    for (size_t y = region.y; y < region.y + region.height; ++y) {
      for (size_t i = 0, slot = y * g_.strides[0] / g_.dilations[0] % lines; i < lines; ++i) {
        const ptrdiff_t line = y * g_.strides[0] + i * g_.dilations[0] - g_.padding[0];
        starts[i] = slot * vectors * positions;
        if (held[slot] != line) convert_line(input, region, line, positions, ring + starts[i]);
        held[slot] = line;
        if (++slot == lines) slot = 0;
      }
      for (size_t v = 0; v < vectors; ++v) {
        const Cells* filter =
            reinterpret_cast<const Cells*>(weights) + (region.channel / kLanes + v) * cells();
        for (size_t x = 0; x < width; x += kPixelsAtOnce) {
          Sum totals[kPixelsAtOnce] = {};
          const Cells* weight = filter;
          for (size_t i = 0; i < lines; ++i) {
            const Cells* cell = ring + starts[i] + v * positions + x * pixel_step;
            for (size_t j = 0; j < row_cells; ++j, cell += cell_step, ++weight) {
              GEMMSERVE_UNROLL
              for (size_t p = 0; p < kPixelsAtOnce; ++p) {
                totals[p] = dot(totals[p], cell[p * pixel_step], *weight);
              }
            }
          }
          GEMMSERVE_UNROLL
          for (size_t p = 0; p < kPixelsAtOnce; ++p) sums[(x + p) * vectors + v] = totals[p];
        }
      }
      stage.finish({reinterpret_cast<uint8_t*>(sums), vectors * sizeof(Sum),
                    (region.image * g_.output[0] + y) * g_.output[1] + region.x, region.width,
                    region.channel, region.channels});
    }
  }

  Geometry g_;
  size_t channels_;      // of the output
  size_t row_cells_;     // in one row of the window
  size_t spacing_;       // between the pixels at which a cell is needed
  size_t slice_, span_;  // the channels and the width of a task
  Operand input_, variable_weights_;
  int32_t zero_point_;
  Type weight_type_;
  const int32_t* weight_zero_points_;
  const uint8_t* weights_ = nullptr;
  StagePlan stage_;
};

}  // namespace

Step* make_depthwise(const Fields& fields, const Isa& isa) {
  const Type type = fields.type("input");
  if (type == Type::kFloat32) return new Depthwise<float>(fields, isa);
  if (type == Type::kInt8) return new Depthwise<int8_t>(fields, isa);
  return new Depthwise<uint8_t>(fields, isa);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
