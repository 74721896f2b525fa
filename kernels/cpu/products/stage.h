// The output stage of kernels/stage.py. It runs on a block of sums that is still in cache.
#pragma once

#include <cmath>

#include "core/step.h"
#include "products/requantizer.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Part of a product. Its rows can be read up to the next whole vector. They may lie in their place
// in the output, if that has four bytes to an element.
struct Sums {
  uint8_t* data;
  size_t stride;  // in bytes
  size_t row, rows, column, columns;
  // Unless this is null, the true sum is data[r][c] - zero_point·column_sums[c].
  const int32_t* column_sums = nullptr;
  int32_t zero_point = 0;
  size_t row_step = 1;  // how many rows of the output lie between two of these
};

// The defaults pass int32 sums through.
struct Stage {
  void finish(const Sums& sums) const;

  // The same in parts. `prepare` takes the columns of `sums` from `first` on, and returns false if
  // they need `finish`. After their `bytes` are written, `complete` applies a residual and a table.
  bool prepare(const Sums& sums, size_t first, Requantizer& requantizer) const;
  // Bytes that await a residual lie over their sums, because the output may be the residual itself.
  Strided bytes(const Sums& sums) const {
    return residual ? Strided{sums.data, sums.stride} : place(output, sums);
  }
  void complete(const Sums& sums) const {
    if (residual) add_residual(sums);
    if (table) apply_table(sums);
  }

  // Fetches what `finish` or `complete` will wait for, if there is work to do meanwhile.
  void prefetch(const Sums& sums) const {
    if (addend) fetch_lines(addend, 4, sums);
    if (output_type == Type::kFloat16) fetch_lines(output, 2, sums);
    if (!residual) return;
    auto [from, stride] = place(residual, sums);
    for (size_t r = 0; r < sums.rows; ++r, from += stride) __builtin_prefetch(from);
  }

  void* output = nullptr;
  size_t columns = 0;  // of the output
  Type output_type = Type::kInt32;
  bool float_sums = false;
  const int32_t* sum_bias = nullptr;

  // For integer outputs.
  Rule rule = Rule::kDouble;
  const int32_t* multiplier = nullptr;  // floats under Rule::kFloat
  const int32_t* exponent = nullptr;
  int32_t zero_point = 0, low = INT32_MIN, high = INT32_MAX;
  // Positive if the sums suit the quick forms of rescale.h: they do up to a bias of this size.
  int32_t bias_limit = 0;
  Form form = Form::kFloat;
  uint8_t* residual = nullptr;
  QuantizedSum residual_sum{};
  bool residual_is_a = false;
  const uint8_t* table = nullptr;

  // For float outputs.
  const float *scale = nullptr, *row_scale = nullptr, *addend = nullptr, *bias = nullptr;
  float beta = 1, float_low = -INFINITY, float_high = INFINITY;

 private:
  // Of `sums`, in an 8-bit tensor of the output's shape.
  Strided place(void* tensor, const Sums& sums) const {
    return {static_cast<uint8_t*>(tensor) + sums.row * columns + sums.column,
            columns * sums.row_step};
  }

  // Into the second-level cache, from a tensor of the output's shape.
  void fetch_lines(const void* tensor, size_t element, const Sums& sums) const {
    const char* row =
        static_cast<const char*>(tensor) + (sums.row * columns + sums.column) * element;
    for (size_t r = 0; r < sums.rows; ++r, row += columns * element) {
      for (size_t i = 0; i < sums.columns * element; i += kCacheLine)
        __builtin_prefetch(row + i, 0, 2);
    }
  }

  void add_residual(const Sums& sums) const {
    const Strided own = bytes(sums), other = place(residual, sums);
    residual_sum.apply(residual_is_a ? other : own, residual_is_a ? own : other,
                       place(output, sums), sums.columns, sums.rows);
  }

  void apply_table(const Sums& sums) const;
};

// The stage of a `Product` step, before its buffers have addresses.
class UnboundStage {
 public:
  // `depth` is the number of terms in a sum.
  UnboundStage(const Fields& fields, size_t depth);
  Stage bind(const Run& run) const;

 private:
  Stage stage_;
  Operand output_, sum_bias_, residual_, row_scale_, addend_, bias_;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
