// Which Arm extensions this CPU has, as the operating system reports them.
#pragma once

#ifdef __aarch64__
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace gemmserve::arm {

#ifdef __APPLE__
inline bool has(const char* feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

inline bool has_dot() { return has("hw.optional.arm.FEAT_DotProd"); }
inline bool has_i8mm() { return has("hw.optional.arm.FEAT_I8MM"); }
#else
inline bool has_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
// Older C libraries lack the name HWCAP2_I8MM.
inline bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

}  // namespace gemmserve::arm
#endif
