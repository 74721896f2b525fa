#include "core/isa.h"

namespace gemmserve {

// Each folder defines its kernels as constant data, since none of its code may run before the CPU
// has been checked.
namespace portable {
extern const MatrixKernels kernels;
MakeStep make_step;
}  // namespace portable
namespace avx2 {
extern const MatrixKernels kernels;
MakeStep make_step;
}  // namespace avx2

namespace {

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef GEMMSERVE_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", avx2::kernels, avx2::make_step});
  }
#endif
  isas.push_back({"portable", portable::kernels, portable::make_step});
  return isas;
}

}  // namespace

const std::vector<Isa>& available_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

}  // namespace gemmserve
