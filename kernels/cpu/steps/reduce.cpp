// Reduce. Bytes are summed in 16-bit lanes for as long as those cannot overflow.
//
// A task is a strip of columns within one matrix. If there are too few of those for the threads,
// the rows are sliced too, and each slice adds its sums to the output.
#include "products/bytes.h"
#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));

constexpr size_t kStrip = 4096;    // columns, whose sums stay in the first-level cache
constexpr size_t kTogether = 8;    // rows that are read side by side
constexpr size_t kRoomIn16 = 128;  // pairs of bytes that a 16-bit lane can take

// Of the bytes XOR `flip`.
uint32_t sum_of_bytes(const uint8_t* bytes, size_t count, uint8_t flip) {
  U32 sums{};
  for (size_t i = 0; i < count;) {
    U16 pairs{};
    const size_t end = min(count, i + kRoomIn16 * kVectorBytes);
    for (; i < end; i += kVectorBytes) {
      fetch_ahead(bytes + i);
      const U16 x = U16(load_first<U8>(bytes + i, end - i) ^ flip);
      pairs += (x & 0xff) + (x >> 8);
    }
    sums += (U32(pairs) & 0xffff) + (U32(pairs) >> 16);
  }
  return sum_of_lanes(sums) - (round_up(count, kVectorBytes) - count) * flip;
}

// Adds the bytes XOR `flip` of each column to `sums`, which has room for whole vectors of bytes.
void add_columns(const uint8_t* bytes, size_t stride, size_t rows, size_t columns, uint8_t flip,
                 int32_t* sums) {
  for (size_t top = 0; top < rows; top += kTogether) {
    const size_t height = min(kTogether, rows - top);
    for (size_t c = 0; c < columns; c += kVectorBytes) {
      U16 even{}, odd{};
      for (size_t r = top; r < top + height; ++r) {
        const U16 x = U16(load_first<U8>(bytes + r * stride + c, columns - c) ^ flip);
        even += x & 0xff;
        odd += x >> 8;
      }
      const U32 quarters[4] = {U32(even) & 0xffff, U32(odd) & 0xffff, U32(even) >> 16,
                               U32(odd) >> 16};
      GEMMSERVE_UNROLL
      for (size_t q = 0; q < 4; ++q) {
        int32_t* at = sums + c + q * kLanes;
        store(at, load<U32>(at) + quarters[q]);
      }
    }
  }
}

// Where `add_columns` keeps a column's sum.
constexpr size_t place_of(size_t column) {
  const size_t within = column % kVectorBytes;
  return column - within + within % 4 * kLanes + within / 4;
}

class Reduce final : public Step {
 public:
  explicit Reduce(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        outer_(fields.live_length("input", 0)),
        length_(fields.live_length("input", 1)),
        inner_(fields.shape("input")[2]),
        flip_(sign_flip(fields.type("input"))),
        multiplier_(fields.integer("multiplier")) {}

  std::string kernel() const override { return inner_ == 1 ? "reduce_rows" : "reduce_columns"; }

  void run(const Run& run) const override {
    const size_t outer = run.live(outer_), length = run.live(length_);
    const size_t cycles = outer * inner_ * (length / 16 + 4);
    const size_t threads = run.threads.count_for(cycles), strips = divide_up(inner_, kStrip);
    const size_t tasks = max(threads == 1 ? 1 : 4 * threads, cycles / Threads::kLongestTask);
    const size_t wanted = divide_up(tasks, outer * strips);
    const size_t slice_rows = divide_up(length, wanted), slices = divide_up(length, slice_rows);
    int32_t* const output = run.at<int32_t>(output_);
    if (slices > 1) std::fill_n(output, outer * inner_, 0);

    run.threads.for_ranges(outer * strips * slices, 1, cycles, [&](size_t begin, size_t end) {
      const Scratch sums(kStrip * sizeof(int32_t));
      size_t matrix = begin / slices / strips, left = begin / slices % strips * kStrip;
      size_t top = begin % slices * slice_rows;
      for (size_t task = begin; task < end; ++task) {
        const Target target{output + matrix * inner_ + left, slices > 1};
        reduce(run.at(input_) + (matrix * length + top) * inner_ + left,
               min(slice_rows, length - top), min(kStrip, inner_ - left), sums.data<int32_t>(),
               target);
        if ((top += slice_rows) >= length) top = 0, left += kStrip;
        if (left >= inner_) left = 0, ++matrix;
      }
    });
  }

 private:
  struct Target {
    int32_t* output;
    bool shared;
  };

  void reduce(const uint8_t* bytes, size_t rows, size_t columns, int32_t* sums,
              Target target) const {
    const int32_t excess = rows * flip_, multiplier = multiplier_;
    const auto emit = [=](size_t column, int32_t sum) {
      const int32_t value = (sum - excess) * multiplier;
      if (target.shared)
        return void(__atomic_fetch_add(target.output + column, value, __ATOMIC_RELAXED));
      target.output[column] = value;
    };
    if (inner_ == 1) return emit(0, sum_of_bytes(bytes, rows, flip_));

    // Short rows are joined into longer ones, as far as there are rows to pay for parting the sums.
    const size_t joined = max(clamp(kVectorBytes * 4 / inner_, size_t{1}, divide_up(rows, 32)),
                              min(kStrip / inner_, rows / 512));
    const size_t width = joined * columns, stride = joined * inner_, rest = rows % joined * columns;
    std::fill_n(sums, round_up(width, kVectorBytes), 0);
    add_columns(bytes, stride, rows / joined, width, flip_, sums);
    for (size_t c = 0; c < columns; ++c) {
      int32_t sum = 0;
      for (size_t at = c; at < width; at += columns) {
        sum += sums[place_of(at)] + (at < rest ? bytes[rows / joined * stride + at] ^ flip_ : 0);
      }
      emit(c, sum);
    }
  }

  Operand input_, output_;
  Length outer_, length_;
  size_t inner_;
  uint8_t flip_;
  int32_t multiplier_;
};

}  // namespace

Step* make_reduce(const Fields& fields, const Isa&) { return new Reduce(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
