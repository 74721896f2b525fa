// ReduceAxis. Vectors lie along the axis if it is the last, and otherwise across it.
#include <cmath>

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

enum class Reducer { kSum, kProduct, kMax, kMin, kArgMax, kArgMin };

constexpr size_t kPartials = 32;

// Both kinds of line give `fold`: the join of `term(elements, their indices)` over the axis, in the
// contract's order. This kind has one result, which it gives in every lane.
template <class T>
struct Along {
  template <class V, class Term, class Join>
  GEMMSERVE_INLINE V fold(V identity, Term term, Join join) const {
    constexpr size_t kVectors = kPartials / kLanes;
    V partials[kVectors];
    for (V& partial : partials) partial = identity;
    for (size_t start = 0; start < length; start += kPartials) {
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const size_t i = start + v * kLanes;
        if (i >= length) break;
        const I32 indices = lane_numbers() + int32_t(i);
        const V x = term(widen_first(data + i, readable - i), indices);
        partials[v] = join(partials[v], indices < int32_t(length) ? x : identity);
      }
    }
    GEMMSERVE_UNROLL
    for (size_t half = kVectors / 2; half > 0; half /= 2) {
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < half; ++v) partials[v] = join(partials[v], partials[v + half]);
    }
    return splat<V>(fold_lanes(partials[0], join));
  }

  const T* data;
  size_t length;
  size_t readable;  // with the lines that follow. Whole vectors are quicker to read
};

// Up to a vector of neighbouring columns, each with its own result.
template <class T>
struct Across {
  template <class V, class Term, class Join>
  GEMMSERVE_INLINE V fold(V identity, Term term, Join join) const {
    V partials[kPartials];
    const size_t used = min(length, kPartials);
    std::fill_n(partials, max(used, size_t{1}), identity);
    for (size_t i = 0; i < length; ++i) {
      V& partial = partials[i % kPartials];
      partial = join(partial, term(widen_first(data + i * stride, columns), splat<I32>(i)));
    }
    for (size_t half = kPartials / 2; half > 0; half /= 2) {
      for (size_t p = 0; p < half && p + half < used; ++p) {
        partials[p] = join(partials[p], partials[p + half]);
      }
    }
    return partials[0];
  }

  const T* data;
  size_t length, stride, columns;
};

class ReduceAxis final : public Step {
 public:
  explicit ReduceAxis(const Fields& fields)
      : input_(fields.operand("input")),
        output_(fields.operand("output")),
        type_(fields.type("input")),
        output_size_(size_of(fields.type("output"))),
        outer_(fields.live_length("input", 0)),
        length_(fields.shape("input")[1]),
        inner_(fields.shape("input")[2]),
        reducer_(Reducer(fields.integer("reducer"))) {}

  std::string kernel() const override { return "reduce_axis"; }

  void run(const Run& run) const override {
    const size_t lines = run.live(outer_) * divide_up(inner_, kLanes);
    const size_t cycles = lines * (40 + 4 * (inner_ == 1 ? length_ / kLanes : length_));
    run.threads.for_ranges(lines, 1, cycles, [&](size_t begin, size_t end) {
      with_integer_type(type_, [&](auto zero) {
        reduce(run.at<decltype(zero)>(input_), run.at(output_), begin, end);
      });
    });
  }

 private:
  template <class T>
  void reduce(const T* input, uint8_t* output, size_t begin, size_t end) const {
    const size_t across = divide_up(inner_, kLanes);
    size_t row = begin / across, column = begin % across * kLanes;
    for (size_t line = begin; line < end; ++line) {
      const T* data = input + row * length_ * inner_ + column;
      const size_t columns = min(kLanes, inner_ - column), at = row * inner_ + column;
      const I32 result = inner_ == 1 ? result_of(Along<T>{data, length_, (end - line) * length_})
                                     : result_of(Across<T>{data, length_, inner_, columns});
      if (output_size_ == 4) {
        store_first(output + 4 * at, result, 4 * columns);
      } else {
        for (size_t i = 0; i < columns; ++i) reinterpret_cast<T*>(output)[at + i] = result[i];
      }
      if ((column += kLanes) >= inner_) column = 0, ++row;
    }
  }

  template <class Line>
  GEMMSERVE_INLINE I32 result_of(const Line line) const {
    const bool floats = sizeof *line.data == 4 && type_ == Type::kFloat32;
    if (reducer_ <= Reducer::kProduct) {
      return floats ? I32(canonical(accumulate<F32>(line))) : accumulate<I32>(line);
    }
    // Keys are integers, and the wanted element has the greatest.
    const int32_t flip = reducer_ == Reducer::kMin || reducer_ == Reducer::kArgMin ? -1 : 0;
    const I32 highest = splat<I32>(INT32_MAX);
    const auto ordered = [](I32 bits) { return bits ^ ((bits >> 31) & INT32_MAX); };
    const auto key = [=](I32 x, I32) {
      if (!floats) return x ^ flip;
      return F32(x) == F32(x) ? ordered(I32(F32(x) + 0.0f)) ^ flip : highest;
    };
    const auto greater = [](I32 a, I32 b) { return max(a, b); };
    if (sizeof *line.data < 4 && reducer_ > Reducer::kMin && length_ <= 0x10000) {
      const auto with_place = [=](I32 x, I32 index) {
        return (x ^ flip) * 0x10000 + 0xffff - index;
      };
      return ~line.fold(~highest, with_place, greater) & 0xffff;
    }
    const I32 best = line.fold(~highest, key, greater);
    if (reducer_ <= Reducer::kMin) {
      return floats ? I32(canonical(F32(ordered(best ^ flip)))) : best ^ flip;
    }
    const auto place = [=](I32 x, I32 index) { return key(x, index) == best ? index : highest; };
    return line.fold(highest, place, [](I32 a, I32 b) { return min(a, b); });
  }

  template <class V, class Line>
  GEMMSERVE_INLINE V accumulate(const Line& line) const {
    const auto term = [](I32 x, I32) { return V(x); };
    if (reducer_ == Reducer::kSum) return line.fold(V{}, term, [](V a, V b) { return a + b; });
    return line.fold(splat<V>(1), term, [](V a, V b) { return a * b; });
  }

  Operand input_, output_;
  Type type_;
  size_t output_size_;
  Length outer_;
  size_t length_, inner_;
  Reducer reducer_;
};

}  // namespace

Step* make_reduce_axis(const Fields& fields, const Isa&) { return new ReduceAxis(fields); }

}  // namespace gemmserve::GEMMSERVE_LAYER
