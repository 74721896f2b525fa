// Every kind of step, and the function that compiles it.
#include <string_view>

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

using Maker = Step*(const Fields&, const Isa&);

Maker make_add, make_average_pool, make_concat, make_conv, make_copy, make_cumulative_sum,
    make_dequantize, make_elementwise, make_float_attention, make_gather, make_gemm,
    make_integer_attention, make_lookup, make_lstm, make_max_pool, make_normalize, make_pointwise,
    make_pool_sequences, make_quantize, make_quantize_normalized, make_quantize_rotated,
    make_quantize_rows, make_reduce, make_reduce_axis, make_requantize, make_resample, make_rotary,
    make_softmax, make_top_k;

Step* make_step(const char* kind, const Fields& fields, const Isa& isa) {
  static constexpr std::pair<std::string_view, Maker*> kMakers[] = {
      {"Add", make_add},
      {"AveragePool", make_average_pool},
      {"Concat", make_concat},
      {"Conv", make_conv},
      {"Copy", make_copy},
      {"CumulativeSum", make_cumulative_sum},
      {"Dequantize", make_dequantize},
      {"Elementwise", make_elementwise},
      {"FloatAttention", make_float_attention},
      {"Gather", make_gather},
      {"Gemm", make_gemm},
      {"IntegerAttention", make_integer_attention},
      {"Lookup", make_lookup},
      {"Lstm", make_lstm},
      {"MaxPool", make_max_pool},
      {"Normalize", make_normalize},
      {"Pointwise", make_pointwise},
      {"PoolSequences", make_pool_sequences},
      {"Quantize", make_quantize},
      {"QuantizeNormalized", make_quantize_normalized},
      {"QuantizeRotated", make_quantize_rotated},
      {"QuantizeRows", make_quantize_rows},
      {"Reduce", make_reduce},
      {"ReduceAxis", make_reduce_axis},
      {"Requantize", make_requantize},
      {"Resample", make_resample},
      {"Rotary", make_rotary},
      {"Softmax", make_softmax},
      {"TopK", make_top_k},
  };
  for (const auto& [name, make] : kMakers) {
    if (name == kind) return make(fields, isa);
  }
  return nullptr;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
