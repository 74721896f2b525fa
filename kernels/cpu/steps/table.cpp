// Every class of kernels/steps.py, and the function that compiles it.
#include <string_view>

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

using Maker = Step*(const Fields&, const Isa&);

Maker make_conv, make_copy, make_gemm;

Step* make_step(const char* kind, const Fields& fields, const Isa& isa) {
  static constexpr std::pair<std::string_view, Maker*> kMakers[] = {
      {"Conv", make_conv},
      {"Copy", make_copy},
      {"Gemm", make_gemm},
  };
  for (const auto& [name, make] : kMakers) {
    if (name == kind) return make(fields, isa);
  }
  return nullptr;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
