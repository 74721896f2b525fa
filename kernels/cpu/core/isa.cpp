#include "core/isa.h"

#include "core/arm.h"
#include "core/x86.h"

namespace gemmserve {

// Each folder defines its kernels as constant data, since none of its code may run before the CPU
// has been checked.
namespace portable {
extern const MatrixKernels kernels;
MakeStep make_step;
WriteFloats write_floats;
}  // namespace portable
namespace avx2 {
extern const MatrixKernels kernels;
MakeStep make_step;
WriteFloats write_floats;
}  // namespace avx2
namespace avx_vnni {
extern const MatrixKernels kernels;
}  // namespace avx_vnni
namespace avx512 {
extern const MatrixKernels kernels;
MakeStep make_step;
WriteFloats write_floats;
}  // namespace avx512
namespace avx512_vnni {
extern const MatrixKernels kernels;
}  // namespace avx512_vnni
namespace amx {
extern const MatrixKernels kernels;
}  // namespace amx
namespace neon {
extern const MatrixKernels kernels;
MakeStep make_step;
WriteFloats write_floats;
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
#ifdef GEMMSERVE_HAS_AMX
  if (x86::enable_amx())
    isas.push_back({"amx", amx::kernels, avx512::make_step, avx512::write_floats});
#endif
#ifdef GEMMSERVE_HAS_AVX512_VNNI
  if (x86::has_avx512_vnni()) {
    isas.push_back({"avx512_vnni", avx512_vnni::kernels, avx512::make_step, avx512::write_floats});
  }
#endif
#ifdef GEMMSERVE_HAS_AVX512
  if (x86::has_avx512())
    isas.push_back({"avx512", avx512::kernels, avx512::make_step, avx512::write_floats});
#endif
#ifdef GEMMSERVE_HAS_AVX_VNNI
  if (x86::has_avx_vnni())
    isas.push_back({"avx_vnni", avx_vnni::kernels, avx2::make_step, avx2::write_floats});
#endif
#ifdef GEMMSERVE_HAS_AVX2
  if (x86::has_avx2()) isas.push_back({"avx2", avx2::kernels, avx2::make_step, avx2::write_floats});
#endif
#ifdef GEMMSERVE_HAS_NEON_I8MM
  if (arm::has_i8mm())
    isas.push_back({"neon_i8mm", neon_i8mm::kernels, neon::make_step, neon::write_floats});
#endif
#ifdef GEMMSERVE_HAS_NEON_DOT
  if (arm::has_dot())
    isas.push_back({"neon_dot", neon_dot::kernels, neon::make_step, neon::write_floats});
#endif
#ifdef GEMMSERVE_HAS_NEON
  isas.push_back({"neon", neon::kernels, neon::make_step, neon::write_floats});
#endif
  isas.push_back({"portable", portable::kernels, portable::make_step, portable::write_floats});
  return isas;
}

}  // namespace

const std::vector<Isa>& available_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

}  // namespace gemmserve
