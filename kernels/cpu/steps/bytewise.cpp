// Concat, Lookup and Add: steps that only move values or apply a function of products/bytes.h.
#include "products/bytes.h"
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// The inputs take turns at each tile of the output, which stays in cache meanwhile. A tile is some
// whole rows or a piece of one, so each input's share of it is contiguous in that input.
class Concat final : public Step {
  static constexpr size_t kTileBytes = 16 << 10, kShortTurnBytes = 256, kLongRunBytes = 4 << 10;
  static constexpr size_t kUncachedBytes = 16 << 20;  // fitted on Zen 4

 public:
  explicit Concat(const Fields& fields)
      : output_(fields.operand("output")),
        rows_(fields.live_length("output", 0)),
        width_(row_bytes(fields, "output")) {
    for (size_t i = 0, count = fields.length("inputs"); i < count; ++i) {
      const std::string index = std::to_string(i);
      parts_.push_back({fields.operand("inputs." + index), fields.array<uint8_t>("tables." + index),
                        row_bytes(fields, "inputs." + index)});
    }
  }

  std::string kernel() const override { return "concat"; }

  void run(const Run& run) const override {
    const size_t rows = run.live(rows_), width = run.live(width_);
    const size_t height = tile_height(rows, width), wide = divide_up(width, kTileBytes);
    const size_t tiles = divide_up(rows, height) * wide;
    const size_t cycles = rows * (width / 8 + 2 * parts_.size());
    run.threads.for_ranges(tiles, 1, cycles, [&](size_t begin, size_t end) {
      const Scratch mapped(kTileBytes);
      size_t row = begin / wide * height, left = begin % wide * kTileBytes;
      for (size_t tile = begin; tile < end; ++tile) {
        write_tile(run, row, min(height, rows - row), left, left + kTileBytes, mapped.data());
        left = left + kTileBytes < width ? left + kTileBytes : 0;
        if (left == 0) row += height;
      }
    });
  }

 private:
  struct Part {
    Operand input;
    const uint8_t* table;
    Length width;  // in bytes
  };

  static Length row_bytes(const Fields& fields, Fields::Path path) {
    const auto [each, extent] = fields.live_length(path, 1);
    return {each * size_of(fields.type(path)), extent};
  }

  // Short turns keep all inputs and the output streaming at once, which is up to twice as quick
  // from memory. Within the caches they only add work.
  size_t tile_height(size_t rows, size_t width) const {
    const bool streams = rows * width >= kUncachedBytes;
    const size_t bytes = streams ? min(kShortTurnBytes * parts_.size(), kTileBytes) : kTileBytes;
    return max<size_t>(bytes / width, 1);
  }

  void write_tile(const Run& run, size_t row, size_t rows, size_t left, size_t right,
                  uint8_t* mapped) const {
    const size_t stride = run.live(width_);
    size_t part_right = 0;
    for (const Part& part : parts_) {
      const size_t width = run.live(part.width), part_left = part_right;
      part_right += width;
      const size_t begin = max(left, part_left), end = min(right, part_right);
      if (begin >= end) continue;
      const uint8_t* from = run.at(part.input) + row * width + (begin - part_left);
      uint8_t* to = run.at(output_) + row * stride + begin;
      if (!part.table) {
        spread(from, to, rows, end - begin, stride);
      } else if (rows == 1) {
        look_up(part.table, from, to, end - begin);
      } else {
        look_up(part.table, from, mapped, rows * width);
        spread(mapped, to, rows, width, stride);
      }
    }
  }

  static void spread(const uint8_t* from, uint8_t* to, size_t rows, size_t size, size_t stride) {
    if (size <= kVectorBytes) return spread_short(from, to, rows, size, stride);
    if (rows == 1 && size >= kLongRunBytes) return void(std::memcpy(to, from, size));
    for (; rows > 0; --rows, from += size, to += stride) {
      fetch_ahead(from);
      fetch_ahead(to);
      const size_t last = size - kVectorBytes;
      for (size_t i = 0; i < last; i += kVectorBytes) {
        fetch_ahead(from + i + kVectorBytes);
        fetch_ahead(to + i + kVectorBytes);
        store(to + i, load<U8>(from + i));
      }
      store(to + last, load<U8>(from + last));
    }
  }

  // Picks the size of copy_short's pieces once for all rows.
  template <size_t Piece = kVectorBytes>
  static void spread_short(const uint8_t* from, uint8_t* to, size_t rows, size_t size,
                           size_t stride) {
    if constexpr (Piece > 1) {
      if (size < Piece) return spread_short<Piece / 2>(from, to, rows, size, stride);
    }
    for (; rows > 0; --rows, from += size, to += stride) {
      fetch_ahead(from);
      fetch_ahead(to);
      copy_short<Piece>(to, from, size);
    }
  }

  Operand output_;
  Length rows_, width_;
  std::vector<Part> parts_;
};

class Lookup final : public Step {
 public:
  explicit Lookup(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        size_(fields.live_size("input")),
        words_(fields.type("input") == Type::kInt16),
        table_(fields.array<uint8_t>("table")) {}

  std::string kernel() const override { return "lookup"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_);
    run.threads.for_ranges(size, kCacheLine, size / 2, [&](size_t begin, size_t end) {
      if (!words_) {
        return look_up(table_, run.at(input_) + begin, run.at(output_) + begin, end - begin);
      }
      const auto* table = reinterpret_cast<const uint16_t*>(table_);
      const uint16_t* input = run.at<uint16_t>(input_);
      uint16_t* output = run.at<uint16_t>(output_);
      for (size_t i = begin; i < end; ++i) output[i] = table[input[i]];
    });
  }

 private:
  Operand input_, output_;
  Length size_;
  bool words_;
  const uint8_t* table_;
};

class Add final : public Step {
 public:
  explicit Add(const Fields& fields)
      : a_(fields.operand("a")),
        b_(fields.operand("b")),
        output_(fields.operand("output")),
        size_(fields.live_size("output")),
        sum_(fields, "sum", fields.type("a"), fields.type("b"), fields.type("output")) {}

  std::string kernel() const override { return "add"; }

  void run(const Run& run) const override {
    const size_t size = run.live(size_);
    run.threads.for_ranges(size, kCacheLine, size / 2, [&](size_t begin, size_t end) {
      sum_.apply({run.at(a_) + begin}, {run.at(b_) + begin}, {run.at(output_) + begin},
                 end - begin);
    });
  }

 private:
  Operand a_, b_, output_;
  Length size_;
  QuantizedSum sum_;
};

}  // namespace

Step* make_concat(const Fields& fields, const Isa&) { return new Concat(fields); }
Step* make_lookup(const Fields& fields, const Isa&) { return new Lookup(fields); }
Step* make_add(const Fields& fields, const Isa&) { return new Add(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
