// Integer 3×3 convolution by winograd_transforms.h. A block of tiles goes through three phases:
//
//   input    [position][tile][channel] = Bᵀ·x·B
//   multiply [position][tile][column]  = one matrix product for each position
//   output   Aᵀ·…·A, and the output stage
//
// With blocks enough, each thread takes its own, and runs the last two phases strip by strip of
// columns. Otherwise all threads share each phase.
#include "products/winograd.h"

#include <numeric>

#include "products/rows.h"
#include "products/stage.h"
#include "products/winograd_order.h"
#include "products/winograd_transforms.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kBlockBytes = 128 << 10;  // of transformed input
constexpr size_t kFewestTiles = 24, kMostTiles = 48;
constexpr size_t kColdBytes = 4 << 20;
constexpr size_t kRunPixels = 32;  // the width that goes through the output stage at once

// A filter's taps, less its zero point.
class Filters {
 public:
  explicit Filters(const Fields& fields)
      : type_(fields.type("weights")),
        count_(fields.shape("weights")[0]),
        size_(fields.size("weights") / count_),
        zero_points_(fields.array<int32_t>("weight_zero_point")) {}

  // What, besides the weights, decides the taps.
  std::string key() const {
    return zero_points_ ? std::string(reinterpret_cast<const char*>(zero_points_), count_ * 4) : "";
  }

  std::vector<int32_t> taps(const void* weights, size_t filter) const {
    const auto copy = [&](const auto* all) {
      return std::vector<int32_t>(all + filter * size_, all + (filter + 1) * size_);
    };
    std::vector<int32_t> taps = type_ == Type::kInt8 ? copy(static_cast<const int8_t*>(weights))
                                                     : copy(static_cast<const uint8_t*>(weights));
    for (int32_t& tap : taps) tap -= zero_points_ ? zero_points_[filter] : 0;
    return taps;
  }

  struct Magnitudes {
    int64_t tap = 0, filter = 0;  // the largest |w|, and the largest Σ|w|
  };

  Magnitudes magnitudes(const Fields& fields) const {
    const auto measure = [&](const void* weights) {
      Magnitudes largest;
      for (size_t n = 0; n < count_; ++n) {
        int64_t total = 0;
        for (const int64_t tap : taps(weights, n)) {
          largest.tap = max(largest.tap, std::abs(tap));
          total += std::abs(tap);
        }
        largest.filter = max(largest.filter, total);
      }
      Memory memory(sizeof largest);
      *memory.data<Magnitudes>() = largest;
      return memory;
    };
    return *reinterpret_cast<const Magnitudes*>(
        fields.prepared("weights", "magnitudes " + key(), measure));
  }

 private:
  Type type_;
  size_t count_, size_;
  const int32_t* zero_points_;
};

// Where a tile is four panels wide, a last strip of one would keep too few sums under way.
size_t strip_columns_for(size_t columns) {
  const size_t panels = divide_up(columns, kLanes);
  return (kLanes == 16 ? divide_up(panels, divide_up(panels, 4)) : 4) * kLanes;
}

// The sizes of one method on one layer. Weights are [strip][position][panel], and then the sum of
// each filter.
struct Layout {
  Layout(const Fields& fields, const Isa& isa, size_t tile)
      : g(fields),
        cold(fields.other_constants() > kColdBytes),
        kernel(isa.kernels.words),
        columns(fields.shape("output")[3]),
        positions((tile + 2) * (tile + 2)),
        tiles_down(divide_up(g.output[0], tile)),
        tiles_across(divide_up(g.output[1], tile)),
        depth(round_up(g.channels, kernel.depth_step)),
        row_size(depth * size_of(kernel.a)),
        panel_size(row_size * kLanes),
        strip_columns(strip_columns_for(columns)),
        panels_size(positions * row_size * round_up(columns, kLanes)),
        packing(std::string(isa.name) + " winograd " + std::to_string(tile) + " " +
                Filters(fields).key()) {}

  size_t packed_size() const { return panels_size + columns * 4; }

  size_t strip_width(size_t strip) const {
    return min(strip_columns, columns - strip * strip_columns);
  }

  size_t panels_at(size_t strip, size_t position) const {
    const size_t width = round_up(strip_width(strip), kLanes);
    return (strip * strip_columns * positions + position * width) * row_size;
  }

  // For one image.
  size_t cycles() const {
    const size_t tiles = tiles_down * tiles_across;
    const size_t products = tiles * positions * depth * columns / kernel.macs_per_cycle;
    const size_t transforms = tiles * positions * (row_size + 4 * columns) * 4 / kVectorBytes;
    return max(products, reading_cycles(panels_size)) + transforms;
  }

  size_t reading_cycles(size_t size) const { return cold ? size / 3 : streaming_cycles(size); }

  Geometry g;
  bool cold;  // other layers push the weights out of the caches
  const MatrixKernel& kernel;
  size_t columns, positions, tiles_down, tiles_across;
  size_t depth, row_size, panel_size, strip_columns, panels_size;
  std::string packing;
};

template <size_t M>
class Winograd final : public Step, Layout {
  static constexpr size_t kSide = M + 2;
  using Math = Transforms<M>;

 public:
  Winograd(const Fields& fields, const Layout& layout)
      : Layout(layout),
        input_(fields.operand("input")),
        flip_(sign_flip(fields.type("input"))),
        zero_point_(fields.integer("input_zero_point")),
        padding_(g.channels, uint8_t(zero_point_)),
        stage_(fields, 9 * g.channels) {
    const Filters filters(fields);
    weights_ = fields.prepared("weights", packing,
                               [&](const void* weights) { return pack(filters, weights); });
  }

  std::string kernel() const override {
    return "conv_winograd" + std::to_string(M) + "_" + Layout::kernel.name;
  }

  Ahead constants() const override { return {weights_, weights_ + panels_size}; }

  void run(const Run& run) const override {
    const Stage stage = stage_.bind(run);
    const size_t images = run.live(g.live_images), tiles = images * tiles_down * tiles_across;
    const size_t threads = run.threads.count_for(images * cycles());
    const size_t most = clamp(kBlockBytes / (positions * row_size), kFewestTiles, kMostTiles);
    if (threads > 1 && tiles < threads * kFewestTiles / 2) {
      return convolve(run, stage, 0, tiles, threads, true);
    }
    const size_t blocks = round_up(divide_up(tiles, most), threads);
    run.threads.share(threads, blocks, [&](Tasks& tasks) {
      bool fetches = true;  // after one block, small weights are in this core's cache
      for (size_t i; tasks.next(i); fetches = panels_size > second_level_cache() / 2) {
        convolve(run, stage, tiles * i / blocks, tiles * (i + 1) / blocks, 1, fetches);
      }
    });
  }

 private:
  Memory pack(const Filters& filters, const void* weights) const {
    const size_t width = kLanes, channels = g.channels;
    constexpr size_t kGroup = 2;
    Memory packed(packed_size());
    std::memset(packed.data(), 0, packed.size());
    std::vector<int32_t> sums(channels);
    for (size_t n = 0; n < columns; ++n) {
      const std::vector<int32_t> taps = filters.taps(weights, n);
      for (size_t position = 0; position < positions; ++position) {
        std::fill(sums.begin(), sums.end(), 0);
        for (size_t tap = 0; tap < 9; ++tap) {
          const int32_t factor =
              Math::kG[position / kSide][tap / 3] * Math::kG[position % kSide][tap % 3];
          if (factor == 0) continue;
          for (size_t c = 0; c < channels; ++c) sums[c] += factor * taps[tap * channels + c];
        }
        const size_t panel =
            panels_at(n / strip_columns, position) + n % strip_columns / width * panel_size;
        int16_t* to = reinterpret_cast<int16_t*>(packed.data() + panel) + n % width * kGroup;
        for (size_t c = 0; c < channels; ++c)
          to[c / kGroup * width * kGroup + c % kGroup] = sums[c];
      }
      store(packed.data() + panels_size + n * 4, std::accumulate(taps.begin(), taps.end(), 0));
    }
    return packed;
  }

  // How many lines of the tiles with this index along an axis lie inside the output.
  size_t wanted(int axis, size_t index) const { return min(M, g.output[axis] - index * M); }

  // Tiles [begin, end) on up to `threads` threads. It `fetches` weights unless they are cached.
  void convolve(const Run& run, const Stage& stage, size_t begin, size_t end, size_t threads,
                bool fetches) const {
    const size_t tiles = end - begin;
    const size_t strips = divide_up(columns, strip_columns), batch = threads > 1 ? strips : 1;
    const size_t row_stride = spread(row_size), input_stride = spread(tiles * row_stride);
    const size_t sums_size = strip_columns * 4, sums_stride = spread(tiles * sums_size);
    const Scratch scratch(positions * (input_stride + batch * sums_stride));
    uint8_t* const inputs = scratch.data();
    uint8_t* const sums = inputs + positions * input_stride;
    const auto each = [&](size_t count, const auto& work) {
      run.threads.share(threads, count, [&](Tasks& tasks) {
        for (size_t i; tasks.next(i);) work(i);
      });
    };

    const TileOrder order({begin, tiles}, tiles_down, tiles_across);
    each(tiles, [&](size_t i) {
      transform_input(run.at(input_), begin + i, inputs + order.row_of(begin + i) * row_stride,
                      input_stride);
    });
    const bool backwards = batch == 1 && !run.exceeds_cache &&
                           tiles == run.live(g.live_images) * tiles_down * tiles_across &&
                           turns_back(panels_size);
    for (size_t done = 0; done < strips; done += batch) {
      const size_t first = backwards ? strips - 1 - done : done;
      each(batch * positions, [&](size_t i) {
        const size_t position = i / batch, strip = first + i % batch;
        const size_t panels = divide_up(strip_width(strip), kLanes);
        const uint8_t* const b = weights_ + panels_at(strip, position);
        const bool turns = backwards && position + 1 == positions && strip > 0;
        const uint8_t* const next =
            turns ? weights_ + panels_at(strip - 1, 0) : b + panels * panel_size;
        const Span rows =
            order.without(Math::spares(position / kSide, wanted(0, tiles_down - 1)),
                          Math::spares(position % kSide, wanted(1, tiles_across - 1)));
        uint8_t* const products = sums + (i % batch * positions + position) * sums_stride;
        if (done == 0) {  // later strips spare the same rows, and the kernel leaves those alone
          const size_t after = rows.first + rows.count;
          std::memset(products, 0, rows.first * sums_size);
          std::memset(products + after * sums_size, 0, (tiles - after) * sums_size);
        }
        if (rows.count == 0) return;
        Layout::kernel.multiply(
            {inputs + position * input_stride + rows.first * row_stride, b,
             products + rows.first * sums_size, row_stride, panel_size, sums_size, rows.count,
             panels, depth, fetches ? Ahead{next, next + panels * panel_size} : Ahead{}, true});
      });
      const size_t length = threads > 1 ? kRunPixels / 2 / M : tiles;
      each(batch * divide_up(tiles, length), [&](size_t i) {
        const size_t tile = i / batch * length;
        transform_output(stage, first + i % batch, begin + tile, min(begin + tile + length, end),
                         order, sums + i % batch * positions * sums_stride, sums_stride);
      });
    }
  }

  void transform_input(const uint8_t* input, size_t tile, uint8_t* to, size_t stride) const {
    constexpr size_t kChannels = 2 * kLanes;
    const size_t channels = g.channels, tile_row = tile / tiles_across;
    const ptrdiff_t top = tile_row % tiles_down * M - g.padding[0];
    const ptrdiff_t left = tile % tiles_across * M - g.padding[1];
    const size_t first_line = tile_row / tiles_down * g.input[0];
    const uint8_t* pixels[kSide][kSide];
    for (size_t i = 0; i < kSide; ++i) {
      for (size_t j = 0; j < kSide; ++j) {
        const size_t y = top + i, x = left + j;
        const bool inside = y < size_t(g.input[0]) && x < size_t(g.input[1]);
        pixels[i][j] =
            inside ? input + ((first_line + y) * g.input[1] + x) * channels : padding_.data();
      }
    }
    const I16 flip = splat<I16>(flip_);
    const size_t lines[] = {wanted(0, tile_row % tiles_down), wanted(1, tile % tiles_across)};
    for (size_t next = 0; next < channels; next += kChannels) {
      const size_t c = min(next, channels - kChannels);  // the last vector overlaps
      uint8_t* at = to + c * sizeof(int16_t);
      transform_tile<I16, kSide, kSide>(
          [&](size_t i, size_t j) { return widen_to_words(pixels[i][j] + c) ^ flip; },
          [&](auto& x, auto& y, int axis)
              __attribute__((always_inline)) { Math::input(x, y, lines[axis]); },
          [&](size_t i, size_t j, I16 x) {
            // Centres the inputs on 128, which halves the largest result.
            if (i == 1 && j == 1) x -= splat<I16>(128 * Math::kOnes);
            store(at, x);
            at += stride;
          });
    }
  }

  void transform_output(const Stage& stage, size_t strip, size_t begin, size_t end,
                        const TileOrder& order, const uint8_t* sums, size_t stride) const {
    const size_t column = strip * strip_columns, width = strip_width(strip);
    const size_t pixel_size = strip_columns * 4, line_size = (kRunPixels * pixel_size) | kCacheLine;
    const Scratch pixels(M * line_size);
    while (begin < end) {
      const size_t tile_row = begin / tiles_across, across = begin % tiles_across;
      const size_t count = min(min(end - begin, tiles_across - across), kRunPixels / M);
      for (size_t tile = 0; tile < count; ++tile) {
        const uint8_t* const row = sums + order.row_of(begin + tile) * pixel_size;
        for (size_t c = 0; c < width; c += kLanes) {
          const uint8_t* const from = row + c * 4;
          uint8_t* const to = pixels.data() + tile * M * pixel_size + c * 4;
          transform_tile<I32, kSide, M>(
              [&](size_t i, size_t j) { return load<I32>(from + (i * kSide + j) * stride); },
              [](auto& x, auto& y, int) __attribute__((always_inline)) { Math::output(x, y); },
              [&](size_t i, size_t j, I32 x) {
                store(to + i * line_size + j * pixel_size, Math::unscale(x));
              });
        }
      }
      const size_t x = across * M, y = tile_row % tiles_down * M;
      Sums line{pixels.data(),
                pixel_size,
                (tile_row / tiles_down * g.output[0] + y) * g.output[1] + x,
                min(count * M, g.output[1] - x),
                column,
                width,
                reinterpret_cast<const int32_t*>(weights_ + panels_size) + column,
                zero_point_ + flip_ - 128};
      for (size_t i = 0; i < min(M, g.output[0] - y); ++i) {
        stage.finish(line);
        line.data += line_size;
        line.row += g.output[1];
      }
      begin += count;
    }
  }

  Operand input_;
  uint8_t flip_;
  int32_t zero_point_;
  std::vector<uint8_t> padding_;  // one pixel
  UnboundStage stage_;
  const uint8_t* weights_;
};

template <size_t M>
Step* make_if_possible(const Fields& fields, const Layout& layout) {
  using Math = Transforms<M>;
  if (!fields.has_room("weights", layout.packing, layout.packed_size())) return nullptr;
  const Filters::Magnitudes largest = Filters(fields).magnitudes(fields);
  const bool exact =
      largest.tap <= Math::kLargestWeight && largest.filter * 128 << Math::kShift <= INT32_MAX;
  return exact ? new Winograd<M>(fields, layout) : nullptr;
}

}  // namespace

Step* make_winograd(const Fields& fields, const Isa& isa) {
  const Geometry g(fields);
  const auto fits = [&](int axis) {
    return g.window[axis] == 3 && g.strides[axis] == 1 && g.dilations[axis] == 1;
  };
  if (fields.type("input") == Type::kFloat32 || !fits(0) || !fits(1) ||
      size_t(g.channels) < 2 * kLanes || !fields.is_constant("weights")) {
    return nullptr;
  }
  const MatrixKernel& direct = isa.kernels.bytes;
  const size_t weights = fields.size("weights");
  const Layout large(fields, isa, 4), small(fields, isa, 2);
  // The direct methods skip padding or split their weights, and so save a tenth.
  const size_t products = g.output[0] * g.output[1] * weights / direct.macs_per_cycle;
  const size_t direct_cycles = max(products * 9 / 10, large.reading_cycles(weights));
  Step* step = nullptr;
  if (large.cycles() < min(small.cycles(), direct_cycles))
    step = make_if_possible<4>(fields, large);
  if (!step && small.cycles() < direct_cycles) step = make_if_possible<2>(fields, small);
  return step;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
