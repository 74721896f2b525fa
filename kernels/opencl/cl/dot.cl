// The product of two words of depth: one float32 each, or four int8 each. A chunk is four words.

#if FLOAT_SUMS

typedef float Sum;
INLINE Sum dot_add(uint a, uint b, Sum sum) { return fma(as_float(a), as_float(b), sum); }

#else

typedef uint Sum;  // partial sums may wrap

#if ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

INLINE Sum dot_add(uint a, uint b, Sum sum) {
#if NVIDIA
  __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
#elif KHRONOS
  return sum + dot_4x8packed_ss_int(a, b);
#elif ARM
  return sum + arm_dot(as_char4(a), as_char4(b));
#else
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return sum + (products.x + products.y + products.z + products.w);
#endif
}

#endif

INLINE Sum dot_add_chunks(uint4 a, uint4 b, Sum sum) {
  return dot_add(a.w, b.w, dot_add(a.z, b.z, dot_add(a.y, b.y, dot_add(a.x, b.x, sum))));
}
