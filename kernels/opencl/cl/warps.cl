// Instructions of NVIDIA's GPUs from Ampere on, for which OpenCL C has no words.

// The value of the lane whose number differs in these bits. The whole warp must call it.
INLINE float exchange(float x, int bits) {
  __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(bits));
  return x;
}

// Each hexadecimal digit of the choice names a byte: 0 to 3 of `a`, and 4 to 7 of `b`.
INLINE uint pick_bytes(uint a, uint b, uint choice) {
  __asm__("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(choice));
  return a;
}

// Unlike fmax and fmin, these three keep a NaN.
INLINE float greater(float a, float b) {
  __asm__("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE uint greater_halves(uint a, uint b) {
  __asm__("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE uint lesser_halves(uint a, uint b) {
  __asm__("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE float2 unpack_halves(uint word) {
  float low, high;
  __asm__("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
          : "=f"(low), "=f"(high)
          : "r"(word));
  return (float2)(low, high);
}

// Adds 16 × 32 bytes times 32 × 8 unsigned ones to the sums. Lane 4·g + t holds:
//
//   a     in x and z, a quarter of row g; in y and w, the same of row g + 8
//   b     that quarter of column g
//   sums  columns 2·t and 2·t + 1: of row g in x and y, and of row g + 8 in z and w
INLINE int4 multiply_bytes(uint4 a, bool is_signed, uint2 b, int4 sums) {
  int x, y, z, w;
#define MMA(type)                                                                                \
  __asm__ volatile("mma.sync.aligned.m16n8k32.row.col.s32." type                                 \
                   ".u8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
                   : "=r"(x), "=r"(y), "=r"(z), "=r"(w)                                          \
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(sums.x),    \
                     "r"(sums.y), "r"(sums.z), "r"(sums.w))
  if (is_signed) {
    MMA("s8");
  } else {
    MMA("u8");
  }
  return (int4)(x, y, z, w);
}

// ------------------------------------------------------------------------------ made of those

// Takes a span's tasks from its end, since the cache still holds what the last kernel wrote last.
INLINE uint last_first(Span span, uint turn) { return span.end - 1 - turn; }

INLINE float4 exchange4(float4 x, int bits) {
  return (float4)(exchange(x.x, bits), exchange(x.y, bits), exchange(x.z, bits),
                  exchange(x.w, bits));
}

INLINE float4 unpack_halves4(uint2 words) {
  return (float4)(unpack_halves(words.x), unpack_halves(words.y));
}

INLINE float greatest_size(float so_far, float4 x) {
  return greater(greater(so_far, greater(fabs(x.x), fabs(x.y))), greater(fabs(x.z), fabs(x.w)));
}

// Of floats to which ROUNDER has been added.
INLINE uint lowest_bytes(float4 x) {
  uint4 bits = as_uint4(x);
  return pick_bytes(pick_bytes(bits.x, bits.y, 0x40), pick_bytes(bits.z, bits.w, 0x40), 0x5410);
}
