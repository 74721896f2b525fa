// Depthwise convolution. Each lane is a channel, and each 32-bit cell holds one float, or integer
// taps that lie above one another in the window, so that one `dot` takes them all.
//
// A thread keeps the input lines under its window as cells, padded, in a ring. The inner loop then
// has no edges, and a line of cells that serves several output lines is made once.
#include "products/depthwise.h"

#include "products/depthwise_cells.h"
#include "products/rows.h"
#include "products/stage.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// Of one task. engine/ops/conv.py bounds the ring's memory by these.
constexpr size_t kSliceChannels = 4 * kLanes, kWidestSpan = 128;
constexpr size_t kRingBytes = 20 << 10;
constexpr size_t kBandBytes = 256 << 10;  // of input, which all slices read in turn
constexpr size_t kMostPixels = 4;         // at once

// `Kind` is one of depthwise_cells.h.
template <class Kind>
class Depthwise final : public Step {
  using Input = typename Kind::Input;
  using Cells = typename Kind::Cells;
  using Sum = typename Kind::Sum;
  static constexpr size_t kTaps = Kind::kTaps;
  static constexpr bool kFloat = std::is_same_v<Input, float>;

 public:
  Depthwise(const Fields& fields, const Isa& isa)
      : g_(fields),
        channels_(fields.shape("output")[3]),
        cells_down_(divide_up(g_.window[0], kTaps)),
        slots_((cells_down_ - 1) * kTaps + 1),
        input_(fields.operand("input")),
        flip_(sign_flip(fields.type("input"))),
        zero_point_(fields.integer("input_zero_point")),
        weight_type_(fields.type("weights")),
        weight_zero_points_(fields.array<int32_t>("weight_zero_point")),
        stage_(fields, g_.taps()) {
    std::fill_n(padding_, kSliceChannels, Input(zero_point_));
    const size_t slice = min(round_up(channels_, kLanes), kSliceChannels);
    const size_t fitting = kRingBytes / (slots_ * slice * 4) / g_.strides[1];
    const size_t spans = divide_up(g_.output[1], clamp(fitting, size_t{16}, kWidestSpan));
    span_ = round_up(divide_up(g_.output[1], spans), kMostPixels);
    if (!fields.is_constant("weights")) {
      variable_weights_ = fields.operand("weights");
      return;
    }
    std::string name = std::string(isa.name) + " " + Kind::kName;
    if (weight_zero_points_) {
      name.append(reinterpret_cast<const char*>(weight_zero_points_), channels_ * 4);
    }
    weights_ = fields.prepared("weights", name, [&](const void* weights) {
      Memory packed(packed_size());
      std::memset(packed.data(), 0, packed.size());
      pack(weights, packed.data(), 0, channels_);
      return packed;
    });
  }

  std::string kernel() const override { return Kind::kName; }

  void run(const Run& run) const override {
    const Scratch packed(weights_ ? 0 : packed_size());
    if (!weights_) {
      std::memset(packed.data(), 0, packed_size());
      run.threads.for_ranges(channels_, kSliceChannels, 4 * channels_ * g_.taps(),
                             [&](size_t begin, size_t end) {
                               pack(run.at(variable_weights_), packed.data(), begin, end);
                             });
    }
    const uint8_t* weights = weights_ ? weights_ : packed.data();
    const Stage stage = stage_.bind(run);
    const Geometry live = g_.live(run);
    const size_t cycles = live.output_pixels() * channels_ * (cells() + 8) / (2 * kLanes);
    const size_t threads = run.threads.count_for(cycles);
    const size_t slices = divide_up(channels_, kSliceChannels);
    const size_t spans = divide_up(g_.output[1], span_), columns = live.images * spans * slices;
    const size_t line_size = g_.strides[0] * g_.input[1] * g_.channels * sizeof(Input);
    const size_t height =
        min(divide_up(g_.output[0], threads == 1 ? 1 : divide_up(4 * threads, columns)),
            max(kBandBytes / line_size, 4 * slots_));
    const size_t bands = divide_up(g_.output[0], height);
    constexpr decltype(&Depthwise::convolve<1>) by_vectors[] = {
        &Depthwise::convolve<1>, &Depthwise::convolve<2>, &Depthwise::convolve<3>,
        &Depthwise::convolve<4>};
    run.threads.share(threads, columns * bands, [&](Tasks& tasks) {
      for (size_t task; tasks.next(task);) {
        const size_t channel = task % slices * kSliceChannels, x = task / slices % spans * span_;
        const size_t y = task / slices / spans % bands * height;
        const size_t channels = min(kSliceChannels, channels_ - channel);
        (this->*by_vectors[(channels - 1) / kLanes])(
            run, weights, stage,
            {task / slices / spans / bands, y, min(height, g_.output[0] - y), x,
             min(span_, g_.output[1] - x), channel, channels});
      }
    });
  }

 private:
  // Part of the output.
  struct Region {
    size_t image, y, height, x, width, channel, channels;
  };

  size_t cells() const { return cells_down_ * g_.window[1]; }
  size_t cells_size() const { return round_up(channels_, kSliceChannels) * cells() * 4; }
  size_t packed_size() const { return cells_size() + (kFloat ? 0 : channels_ * 4); }

  // As [slice][cell][channel], less the zero points; then for integers each filter's sum.
  // Writes channels [begin, end) over zeros.
  void pack(const void* weights, uint8_t* packed, size_t begin, size_t end) const {
    auto* const to = reinterpret_cast<typename Kind::Weight*>(packed);
    for (size_t c = begin, at = begin * g_.taps(); c < end; ++c) {
      for (ptrdiff_t i = 0; i < g_.window[0]; ++i) {
        for (ptrdiff_t j = 0; j < g_.window[1]; ++j, ++at) {
          const size_t cell = c / kSliceChannels * cells() + i / kTaps * g_.window[1] + j;
          auto& tap = to[(cell * kSliceChannels + c % kSliceChannels) * kTaps + i % kTaps];
          if constexpr (kFloat) {
            tap = static_cast<const float*>(weights)[at];
          } else {
            const uint8_t bits = static_cast<const uint8_t*>(weights)[at];
            const int32_t value = weight_type_ == Type::kInt8 ? int8_t(bits) : bits;
            tap = value - (weight_zero_points_ ? weight_zero_points_[c] : 0);
            reinterpret_cast<int32_t*>(packed + cells_size())[c] += tap;
          }
        }
      }
    }
  }

  // Writes `count` positions of cells, from input line `top` down, as [position][vector].
  template <size_t Vectors>
  __attribute__((noinline)) void make_cells(const Run& run, const Region& region, ptrdiff_t top,
                                            ptrdiff_t count, Cells* to) const {
    constexpr ptrdiff_t kRead = round_up(Vectors, 2) * kLanes * sizeof(Input);
    const ptrdiff_t pixel = g_.channels * sizeof(Input), line = g_.input[1] * pixel;
    const uint8_t* const input = run.at(input_);
    const ptrdiff_t size = run.live(g_.live_images) * g_.input[0] * line;
    const ptrdiff_t left = region.x * g_.strides[1] - g_.padding[1];
    const ptrdiff_t begin = clamp<ptrdiff_t>(-left, 0, count);
    const ptrdiff_t end = clamp(g_.input[1] - left, begin, count);
    const U8 flip = splat<U8>(flip_);
    const auto write = [&](const uint8_t* const(&lines)[kTaps], ptrdiff_t position) {
      Cells cells[Vectors];
      Kind::join(lines, flip, cells);
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) to[position * Vectors + v] = cells[v];
    };

    const uint8_t* from[kTaps];
    std::fill_n(from, kTaps, reinterpret_cast<const uint8_t*>(padding_));
    for (ptrdiff_t p = 0; p < begin; ++p) write(from, p);
    for (ptrdiff_t p = end; p < count; ++p) write(from, p);
    if (begin == end) return;

    // Where filters share a channel, or whole vectors would end past the input, lanes go one by
    // one.
    const bool shared = size_t(g_.channels) != channels_;
    const size_t repeats = shared ? channels_ / g_.channels : 1;
    const ptrdiff_t channel = (shared ? region.channel / repeats : region.channel) * sizeof(Input);
    ptrdiff_t steps[kTaps] = {}, plain_end = shared ? begin : end;
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < kTaps; ++i) {
      const ptrdiff_t y = top + i * g_.dilations[0];
      if (y < 0 || y >= g_.input[0]) continue;
      const ptrdiff_t start = (region.image * g_.input[0] + y) * line + left * pixel + channel;
      const ptrdiff_t room = size - start - kRead;
      while (plain_end > begin && (plain_end - 1) * pixel > room) --plain_end;
      from[i] = input + (start + begin * pixel);
      steps[i] = pixel;
    }
    const auto advance = [&] {
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kTaps; ++i) from[i] += steps[i];
    };
    for (ptrdiff_t p = begin; p < plain_end; ++p, advance()) write(from, p);
    for (ptrdiff_t p = plain_end; p < end; ++p, advance()) {
      Input lanes[kTaps][kSliceChannels] = {};
      const uint8_t* copies[kTaps];
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kTaps; ++i) {
        const Input* value = reinterpret_cast<const Input*>(from[i]);
        for (size_t c = 0, used = region.channel % repeats; c < region.channels; ++c) {
          lanes[i][c] = *value;
          if (++used == repeats) used = 0, ++value;
        }
        copies[i] = reinterpret_cast<const uint8_t*>(lanes[i]);
      }
      write(copies, p);
    }
  }

  // The sums of `Pixels` pixels, whose cells lie `step` apart from `offset` on in each tap's line.
  template <size_t Pixels, size_t Vectors>
  static GEMMSERVE_INLINE void add_taps(Sum (&sums)[Pixels][Vectors], const Cells* const* taps,
                                        size_t count, size_t offset, size_t step,
                                        const Cells* filter) {
    for (const Cells* const* end = taps + count; taps < end; ++taps, filter += 4) {
      const Cells* cells = *taps + offset;
      Cells weights[Vectors];
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) pin(weights[v] = filter[v]);  // or each use loads it
      GEMMSERVE_UNROLL
      for (size_t p = 0; p < Pixels; ++p, cells += step) {
        GEMMSERVE_UNROLL
        for (size_t v = 0; v < Vectors; ++v) sums[p][v] = dot(sums[p][v], cells[v], weights[v]);
      }
    }
  }

  // One line of a region. With a requantizer its bytes are written, and otherwise its sums.
  template <size_t Vectors>
  __attribute__((noinline)) void convolve_line(const Cells* const* taps, const Cells* filter,
                                               size_t width, const Requantizer* requantizer,
                                               uint8_t* to, size_t stride) const {
    const size_t count = cells(), step = g_.strides[1] * Vectors;
    size_t x = 0;
    const auto sweep = [&](auto pixels) __attribute__((always_inline)) {
      constexpr size_t kSums = pixels() * Vectors;
      for (; x + pixels <= width; x += pixels, to += pixels * stride) {
        Sum sums[pixels()][Vectors] = {};
        if constexpr (!kFloat) {
          GEMMSERVE_UNROLL
          for (size_t i = 0; i < kSums; ++i) {
            if (requantizer) sums[i / Vectors][i % Vectors] = requantizer->offsets[i % Vectors];
          }
        }
        add_taps(sums, taps, count, x * step, step, filter);
        if constexpr (!kFloat) {
          if (requantizer) {
            requantizer->write(sums, to, stride);
            continue;
          }
        }
        GEMMSERVE_UNROLL
        for (size_t i = 0; i < kSums; ++i) {
          store(to + i / Vectors * stride + i % Vectors * sizeof(Sum),
                finished_sum(sums[i / Vectors][i % Vectors]));
        }
      }
    };
    sweep(std::integral_constant<size_t, Vectors <= 2 ? kMostPixels : kMostPixels / 2>());
    sweep(std::integral_constant<size_t, 1>());
  }

  template <size_t Vectors>
  void convolve(const Run& run, const uint8_t* weights, const Stage& stage,
                const Region& region) const {
    const size_t positions =
        (region.width - 1) * g_.strides[1] + (g_.window[1] - 1) * g_.dilations[1] + 1;
    const size_t ring_size = slots_ * positions * Vectors, sums_size = region.width * Vectors;
    const Scratch scratch((ring_size + sums_size) * sizeof(Sum) +
                          (slots_ + cells()) * sizeof(size_t));
    Cells* const ring = scratch.data<Cells>();
    ptrdiff_t* const held = reinterpret_cast<ptrdiff_t*>(ring + ring_size + sums_size);
    const Cells** const taps = reinterpret_cast<const Cells**>(held + slots_);
    std::fill_n(held, slots_, PTRDIFF_MIN);

    const Cells* filter =
        reinterpret_cast<const Cells*>(weights) + region.channel / kLanes * cells();
    Sums sums{scratch.data() + ring_size * sizeof(Sum),
              Vectors * sizeof(Sum),
              (region.image * g_.output[0] + region.y) * g_.output[1] + region.x,
              region.width,
              region.channel,
              region.channels};
    if (!kFloat) {
      sums.column_sums = reinterpret_cast<const int32_t*>(weights + cells_size()) + region.channel;
      sums.zero_point = zero_point_ + flip_;
    }
    Requantizer requantizer;
    const bool fused = stage.prepare(sums, 0, requantizer);
    for (size_t y = region.y; y < region.y + region.height; ++y, sums.row += g_.output[1]) {
      run.stop.check();
      size_t slot = slots_ == 1 ? 0 : y * g_.strides[0] / g_.dilations[0] % slots_;
      for (size_t i = 0, tap = 0; i < cells_down_; ++i) {
        const ptrdiff_t line = y * g_.strides[0] + i * kTaps * g_.dilations[0] - g_.padding[0];
        Cells* const start = ring + slot * positions * Vectors;
        if (held[slot] != line) make_cells<Vectors>(run, region, line, positions, start);
        held[slot] = line;
        if ((slot += kTaps) >= slots_) slot -= slots_;
        for (ptrdiff_t j = 0; j < g_.window[1]; ++j)
          taps[tap++] = start + j * g_.dilations[1] * Vectors;
      }
      if (fused) {
        const auto [bytes, stride] = stage.bytes(sums);
        convolve_line<Vectors>(taps, filter, region.width, &requantizer, bytes, stride);
        stage.complete(sums);
      } else {
        convolve_line<Vectors>(taps, filter, region.width, nullptr, sums.data, sums.stride);
        stage.finish(sums);
      }
    }
  }

  Geometry g_;
  size_t channels_;    // of the output
  size_t cells_down_;  // in one column of the window
  size_t slots_;       // of the ring
  size_t span_;        // the width of a task
  Operand input_, variable_weights_;
  uint8_t flip_;
  int32_t zero_point_;
  Input padding_[kSliceChannels];
  Type weight_type_;
  const int32_t* weight_zero_points_;
  const uint8_t* weights_ = nullptr;
  UnboundStage stage_;
};

}  // namespace

Step* make_depthwise(const Fields& fields, const Isa& isa) {
  const Type type = fields.type("weights");
  if (type == Type::kFloat32) return new Depthwise<FloatCells>(fields, isa);
  const bool fit_int8 = type == Type::kInt8 && !fields.has("weight_zero_point");
  if (fit_int8 && isa.kernels.bytes.a == Operands::kUint8)
    return new Depthwise<ByteCells>(fields, isa);
  return new Depthwise<WordCells>(fields, isa);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
