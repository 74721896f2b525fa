#include "core/isa.h"

#include "core/arm.h"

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
namespace neon {
extern const MatrixKernels kernels;
MakeStep make_step;
}  // namespace neon
namespace neon_dot {
extern const MatrixKernels kernels;
}  // namespace neon_dot
namespace neon_i8mm {
extern const MatrixKernels kernels;
}  // namespace neon_i8mm

namespace {

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef GEMMSERVE_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", avx2::kernels, avx2::make_step});
  }
#endif
#ifdef GEMMSERVE_HAS_NEON_I8MM
  if (arm::has_i8mm()) isas.push_back({"neon_i8mm", neon_i8mm::kernels, neon::make_step});
#endif
#ifdef GEMMSERVE_HAS_NEON_DOT
  if (arm::has_dot()) isas.push_back({"neon_dot", neon_dot::kernels, neon::make_step});
#endif
#ifdef GEMMSERVE_HAS_NEON
  isas.push_back({"neon", neon::kernels, neon::make_step});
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
