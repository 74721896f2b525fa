// Which x86 instruction sets this CPU and its operating system support.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace gemmserve::x86 {

// Compilers differ in which of the newer features __builtin_cpu_supports knows by name.
struct ExtendedFeatures {
  explicit ExtendedFeatures(unsigned subleaf) {
    __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

inline bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

inline bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

inline bool has_avx_vnni() {
  return has_avx2() && ExtendedFeatures(0).eax >= 1 && (ExtendedFeatures(1).eax >> 4 & 1);
}

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

// Tests define GEMMSERVE_EMULATE_X86, to run the VNNI and AMX paths on any CPU with AVX-512.
inline bool has_avx512_vnni() {
#ifdef GEMMSERVE_EMULATE_X86
  return has_avx512();
#else
  return has_avx512() && __builtin_cpu_supports("avx512vnni");
#endif
}

// Linux keeps the tile registers from a process that has not asked for them.
inline bool enable_amx() {
#if defined(GEMMSERVE_EMULATE_X86)
  return has_avx512_vnni();
#elif defined(SYS_arch_prctl)
  constexpr unsigned kTileAndInt8 = 3 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return has_avx512_vnni() && (ExtendedFeatures(0).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace gemmserve::x86
#endif
