// The float32 curves of docs/arithmetic.md, rounding by rounding. A device's own exp and tanh
// would differ from another's in the last bits.

enum { IDENTITY, SIGMOID, TANH, HARD_SWISH, LEAKY_RELU, GELU, GELU_TANH };

// (p, q) such that e^x = p·(1 + q) and p is a power of two, for x from -87 to 0.
INLINE float2 exp_parts(float x) {
  float n = rint(x * 0x1.715476p0f);
  float r = (x - n * 0x1.63p-1f) - n * -0x1.bd0106p-13f;
  float series = 0x1.a01a02p-13f;  // 1/7!, then down to 1/2!
  series = series * r + 0x1.6c16c2p-10f;
  series = series * r + 0x1.111112p-7f;
  series = series * r + 0x1.555556p-5f;
  series = series * r + 0x1.555556p-3f;
  series = series * r + 0.5f;
  return (float2)(as_float(((int)n + 127) << 23), series * (r * r) + r);
}

// For x up to 0.
INLINE float exp_or_zero(float x, float cutoff) {
  float2 parts = exp_parts(fmax(x, cutoff));
  return x < cutoff ? 0.0f : parts.x * (parts.y + 1.0f);
}

INLINE float sigmoid_of(float x) {
  float e = exp_or_zero(-fabs(x), -87.0f);
  return (x < 0 ? e : 1.0f) / (e + 1.0f);
}

// For x from -125 to 0. NaN gives NaN.
INLINE float power_of_two(float x) {
  float shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
  float series = fma(0.0013264742f, r, 0.009671518f);
  series = fma(fma(series, r, 0.055507336f), r, 0.24022242f);
  series = fma(fma(series, r, 0.693147f), r, 1.0f);
  return series * as_float((as_uint(shifted) + 127) << 23);
}

INLINE float gelu(float x) {
  float size = fabs(x) < 6.0f ? fabs(x) : 0.0f;
  float tail = fma(fma(2.657352e-5f, size, -0.000711013f), size, 0.007885677f);
  tail = fma(fma(tail, size, -0.053105216f), size, -0.45900184f);
  tail = fma(fma(tail, size, -1.1511277f), size, -1.0f);
  return fma(-size, power_of_two(tail), x < 0 ? 0.0f : x);
}

INLINE float short_gelu(float x) {
  float size = fmin(fabs(x), 5.5f);
  float tail = fma(fma(fma(0.00535302f, size, -0.04057651f), size, -0.08663586f), size, 0.9162076f);
  UNROLL for (int i = 0; i < 3; i++) tail *= tail;
  return fma(-size, tail, x < 0 ? 0.0f : x);
}

INLINE float apply_curve(float x, int curve, float slope) {
  if (curve == IDENTITY || isnan(x)) return x;
  if (curve == SIGMOID) return sigmoid_of(x);
  if (curve == GELU) return gelu(x);
  if (curve == GELU_TANH) {
    float t = fmax(x, -10.0f);
    return t * sigmoid_of((t * t * 0.044715f + 1.0f) * t * 1.5957692f);
  }
  if (curve == TANH) {
    float2 parts = exp_parts(fmin(fabs(x), 10.0f) * -2.0f);
    float less_one = parts.x * parts.y + (parts.x - 1.0f);
    return copysign(less_one / (less_one + 2.0f), x);
  }
  if (curve == HARD_SWISH) {
    float t = fmax(x, -3.0f);
    return t * (fmin(t + 3.0f, 6.0f) * 0x1.555556p-3f);
  }
  return x < 0 ? x * slope : x;
}
