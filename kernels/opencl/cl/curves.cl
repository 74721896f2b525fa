// The float32 curves of docs/arithmetic.md, rounding by rounding. A device's own exp and tanh
// would differ from another's in the last bits.

enum { IDENTITY, SIGMOID, TANH, HARD_SWISH, LEAKY_RELU };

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

INLINE float apply_curve(float x, int curve, float slope) {
  if (curve == IDENTITY || isnan(x)) return x;
  if (curve == SIGMOID) {
    float e = exp_or_zero(-fabs(x), -87.0f);
    return (x < 0 ? e : 1.0f) / (e + 1.0f);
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
