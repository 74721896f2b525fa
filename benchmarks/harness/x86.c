// What the kernel benchmark needs of an x86 CPU on Linux: its peaks, and a way to hide features.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// Each of these repeats independent multiply-adds on registers, and returns the operations done.

enum { kRepeats = 20000, kSums = 12 };

#define PEAK(name, operations_each, instructions)                                  \
  long name(void) {                                                                \
    asm volatile("vzeroall");                                                      \
    for (int i = 0; i < kRepeats; ++i) {                                           \
      asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr"); \
    }                                                                              \
    asm volatile("vzeroupper");                                                    \
    return (long)kRepeats * kSums * operations_each;                               \
  }

PEAK(float32_avx2, 16, "vfmadd231ps %ymm14, %ymm15, %ymm\\sum")
PEAK(float32_avx512, 32, "vfmadd231ps %zmm14, %zmm15, %zmm\\sum")
PEAK(int8_avx2, 32, "vpmaddwd %ymm14, %ymm15, %ymm13\nvpaddd %ymm13, %ymm\\sum, %ymm\\sum")
PEAK(int8_avx512, 64, "vpmaddwd %zmm14, %zmm15, %zmm13\nvpaddd %zmm13, %zmm\\sum, %zmm\\sum")
PEAK(int8_avx512_vnni, 128, "vpdpbusd %zmm14, %zmm15, %zmm\\sum")

long int8_amx(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" ::"m"(tiles));
  for (int i = 0; i < kRepeats / 4; ++i) {
    asm volatile(".irp sum,0,1,2,3\ntdpbusd %tmm6, %tmm7, %tmm\\sum\n.endr");
  }
  asm volatile("tilerelease");
  return 2L * kRepeats * 16 * 16 * 64;
}

// The bits of CPUID's leaf 7 to clear, for subleaves 0 and 1, in EAX, EBX, ECX and EDX.
static uint32_t hidden[2][4];

static void answer_cpuid(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const uint8_t* instruction = (const uint8_t*)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || instruction[0] != 0x0f || instruction[1] != 0xa2) {
    signal(number, SIG_DFL);  // a real fault, which will now happen again
    return;
  }
  const uint32_t leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  uint32_t answer[4];
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, subleaf, answer[0], answer[1], answer[2], answer[3]);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  const int places[4] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
  for (int i = 0; i < 4; ++i) {
    registers[places[i]] = answer[i] & ~(leaf == 7 && subleaf < 2 ? hidden[subleaf][i] : 0);
  }
  registers[REG_RIP] += 2;
}

// Makes CPUID trap in this thread and those that it starts. Returns 0 if the CPU cannot do that.
int hide_features(const uint32_t bits[8]) {
  for (int i = 0; i < 8; ++i) hidden[i / 4][i % 4] = bits[i];
  const struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0);
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0) == 0;
}
