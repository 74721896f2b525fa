// An exact fused multiply-add for processors that have none.
//
// The product of two floats is exact in a double. The sum is not, and rounding it twice goes wrong
// only if the first rounding lands on a tie of the second.
#pragma once

namespace gemmserve::portable {

// Rounds an inexact sum to its odd neighbour, which is never a tie.
inline float fma_rounding_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c, share_of_c = sum - product;
  const double lost = (product - (sum - share_of_c)) + (c - share_of_c);  // NaN unless finite
  int64_t bits = load<int64_t>(&sum);
  if (bits % 2 == 0 && (lost < 0 || lost > 0)) bits += (lost > 0) == (sum > 0) ? 1 : -1;
  return load<double>(&bits);
}

__attribute__((noinline, cold)) inline F32 fma_near_ties(F32 a, F32 b, F32 c) {
  for (size_t i = 0; i < kLanes; ++i) c[i] = fma_rounding_to_odd(a[i], b[i], c[i]);
  return c;
}

GEMMSERVE_INLINE F32 fma_by_doubles(F32 a, F32 b, F32 c) {
  using F64 = double __attribute__((vector_size(2 * kVectorBytes)));
  using U64 = uint64_t __attribute__((vector_size(2 * kVectorBytes)));
  const F64 sum = __builtin_convertvector(a, F64) * __builtin_convertvector(b, F64) +
                  __builtin_convertvector(c, F64);
  const F32 rounded = __builtin_convertvector(sum, F32);
  // A normal float drops the last 29 bits of a double. A subnormal one drops more.
  const I32 tie = __builtin_convertvector(U64(sum), U32) << 3 == 0x80000000;
  const I32 subnormal = (U32(rounded) & INT32_MAX) - 1 < 0x00800000;
  using Halves = uint64_t __attribute__((vector_size(kVectorBytes)));
  const Halves doubtful = Halves(tie | subnormal);
  return __builtin_expect(doubtful[0] | doubtful[1], 0) ? fma_near_ties(a, b, c) : rounded;
}

}  // namespace gemmserve::portable
