// What every program starts with: typed access to untyped memory, and the exact arithmetic of
// docs/arithmetic.md.
//
// A kernel takes its buffers, of which optional ones may be null, and then one record of scalars.
// records.py reads the layout of records from their typedefs. Each starts with a `Span`. Given a
// record of zeros, a kernel touches nothing: that is how it is warmed.

#pragma OPENCL FP_CONTRACT OFF

#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define KERNEL(threads) kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void

// A GPU keeps an array in registers only if every index is a constant. A CPU gains little from
// that, and would take several times as long to compile.
#if IS_GPU
#define UNROLL _Pragma("unroll")
#define INLINE static inline __attribute__((always_inline))
#define INLINE_ON_GPU INLINE
#else
#define UNROLL _Pragma("nounroll")
#define INLINE static
#define INLINE_ON_GPU __attribute__((noinline))
#endif

enum { UINT8, INT8, INT16, INT32, FLOAT32, FLOAT16 };
enum { RULE_DOUBLE, RULE_SINGLE, RULE_FLOAT, RULE_NONE };

// The tasks that one launch does, such as elements, rows or tiles. The host ends it at the live
// count, and cuts a long step into several so that a run can stop between them.
typedef struct {
  uint first, end;
} Span;

// Where each work-item has a task. Spare ones get one past the end.
INLINE uint own_task(Span span) { return span.first + (uint)get_global_id(0); }

// Divides numbers under 2^31 by multiplying.
typedef struct {
  uint value, multiplier, shift;
} Divisor;

INLINE uint quotient(uint x, Divisor d) { return (mul_hi(x, d.multiplier) + x) >> d.shift; }

// Leaves the quotient in x, and returns the remainder.
INLINE uint split_off(uint* x, Divisor d) {
  uint whole = *x;
  *x = quotient(whole, d);
  return whole - *x * d.value;
}

INLINE uint modulo(uint x, Divisor d) { return split_off(&x, d); }

// A window that slides over an NHWC image.
typedef struct {
  int height, width;
  Divisor output_height, output_width;
  int size_y, size_x, stride_y, stride_x, dilation_y, dilation_x, padding_y, padding_x;
} Window;

// The first tap of an output pixel's window, which may lie in the padding.
typedef struct {
  int y, x;
  uint pixel;  // counted through all images, modulo 2^32
} Corner;

INLINE Corner corner_of(uint output_pixel, Window w) {
  Corner corner;
  corner.x = split_off(&output_pixel, w.output_width) * w.stride_x - w.padding_x;
  corner.y = split_off(&output_pixel, w.output_height) * w.stride_y - w.padding_y;
  corner.pixel = (output_pixel * w.height + corner.y) * w.width + corner.x;
  return corner;
}

INLINE bool is_inside(Corner corner, uint dy, uint dx, Window w) {
  return (corner.y + dy < (uint)w.height) & (corner.x + dx < (uint)w.width);
}

// ------------------------------------------------------------------------------------ memory
// Elements of every type travel as int; a float32 as its bits.

INLINE int load(global const void* data, uint index, int type) {
  if (type == UINT8) return ((global const uchar*)data)[index];
  if (type == INT8) return ((global const char*)data)[index];
  if (type == INT16) return ((global const short*)data)[index];
  return ((global const int*)data)[index];
}

INLINE void store(global void* data, uint index, int type, int value) {
  if (type <= INT8) {
    ((global uchar*)data)[index] = value;
  } else if (type == INT16) {
    ((global ushort*)data)[index] = value;
  } else {
    ((global int*)data)[index] = value;
  }
}

// Of float32 or float16.
INLINE float load_float(global const void* data, uint index, int type) {
  if (type == FLOAT16) return vload_half(index, (global const half*)data);
  return ((global const float*)data)[index];
}

// The bits of the nearest float16 values.
INLINE uint pack_halves(float low, float high) {
#if TENSOR_CORES
  uint word;
  __asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
#else
  ushort bits[2];
  vstore_half_rte(low, 0, (half*)bits), vstore_half_rte(high, 1, (half*)bits);
  return upsample(bits[1], bits[0]);
#endif
}

// A step that meets a float it cannot quantize leaves its number here. The earliest step wins.
INLINE void report(global uint* failure, uint number) { atomic_min(failure, number); }

// Brings a line into the cache ahead of its use.
INLINE void fetch_early(global const uchar* address) {
#if NVIDIA
  __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

INLINE int element(int4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Four neighbours in one access: the index is a multiple of 4.
INLINE int4 load4(global const void* data, uint index, int type) {
  if (type == UINT8) return convert_int4(((global const uchar4*)data)[index / 4]);
  if (type == INT8) return convert_int4(((global const char4*)data)[index / 4]);
  if (type == INT16) return convert_int4(((global const short4*)data)[index / 4]);
  return ((global const int4*)data)[index / 4];
}

INLINE void store4(global void* data, uint index, int type, int4 values) {
  if (type <= INT8) {
    ((global uchar4*)data)[index / 4] = convert_uchar4(values);
  } else if (type == INT16) {
    ((global ushort4*)data)[index / 4] = convert_ushort4(values);
  } else {
    ((global int4*)data)[index / 4] = values;
  }
}

// Four neighbours at any index. Only `count` need exist; the last of those stands in for the rest.
INLINE int4 load_up_to4(global const void* data, uint index, int count, int type) {
  if (count >= 4 && index % 4 == 0) return load4(data, index, type);
  int4 values = 0;
#pragma nounroll
  for (int i = 0; i < 4; i++) {
    values = (int4)(values.yzw, load(data, index + min(i, count - 1), type));
  }
  return values;
}

INLINE void store_up_to4(global void* data, uint index, int count, int type, int4 values) {
  if (count >= 4 && index % 4 == 0) {
    store4(data, index, type, values);
    return;
  }
#pragma nounroll
  for (int i = 0; i < min(count, 4); i++, values = values.yzwx) {
    store(data, index + i, type, values.x);
  }
}

// -------------------------------------------------------------------------------- arithmetic

// The upper half of a·b plus a 64-bit number. NVIDIA's compiler would take three times as long.
INLINE int multiply_add_upper(int a, int b, uint lower, int upper) {
#if NVIDIA
  __asm__("mad.lo.cc.s32 %0, %2, %3, %0; madc.hi.s32 %1, %2, %3, %1;"
          : "+r"(lower), "+r"(upper)
          : "r"(a), "r"(b));
  return upper;
#else
  return ((long)a * b + upsample(upper, lower)) >> 32;
#endif
}

INLINE long up(long x, int bits) { return (x + ((1L << bits) >> 1)) >> bits; }
INLINE long away(long x, int bits) { return up(x - (x < 0 && bits > 0), bits); }
INLINE int sat32(long x) { return (int)clamp(x, (long)INT_MIN, (long)INT_MAX); }
INLINE int mul32(int a, int b) { return sat32(up((long)a * b, 31)); }

INLINE int double_rounding(int x, int multiplier, int exponent) {
  int shifted = sat32((long)x * (1L << max(exponent, 0)));
  return (int)away(mul32(shifted, multiplier), max(-exponent, 0));
}

// Wide enough that adding a zero point cannot bring a saturated value back into int32.
INLINE long rounded_to_long(float whole) { return (long)clamp(whole, -0x1p40f, 0x1p40f); }

INLINE long rescale(int x, int rule, int multiplier, int exponent) {
  if (rule == RULE_DOUBLE) return double_rounding(x, multiplier, exponent);
  if (rule == RULE_SINGLE) return up((long)x * multiplier, 31 - exponent);
  if (rule == RULE_FLOAT) return rounded_to_long(rint((float)x * as_float(multiplier)));
  return x;
}

// Adding this rounds a float within 2^22 to a whole number, with ties to even, and leaves that in
// the low bits: several times faster than a conversion. Larger floats still keep their order.
#define ROUNDER 0x1.8p23f

// clamp(nearest(x) + zero_point, low, high), for bounds within 2^21.
INLINE int round_into(float x, int zero_point, int low, int high) {
  int origin = as_int(ROUNDER) - zero_point;
  return min(max(as_int(x + ROUNDER), origin + low) - origin, high);
}

// Devices differ in the NaN that they make, so every computed float leaves through this.
INLINE float canonical(float x) { return isnan(x) ? as_float(0x7fc00000) : x; }

INLINE float bound(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

typedef struct {
  float a_ratio, b_ratio, offset;
  int low, high;
} QuantizedSum;

INLINE int quantized_sum(int a, int b, QuantizedSum by) {
  float sum = fma((float)a, by.a_ratio, fma((float)b, by.b_ratio, by.offset));
  return round_into(sum, 0, by.low, by.high);
}
