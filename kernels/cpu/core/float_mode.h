// Another library may have set this thread to flush subnormals, or to round in another direction.
#pragma once

#include <cfenv>
#include <cstdint>

namespace gemmserve {

// For the length of a scope, floats round to nearest, keep their subnormals and never trap.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__
  // <cfenv> would also save the x87 unit, which takes as long as a small product.
  DefaultFloatMode() : saved_(__builtin_ia32_stmxcsr()) {
    if (differs()) __builtin_ia32_ldmxcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) __builtin_ia32_ldmxcsr(saved_);
  }

 private:
  static constexpr uint32_t kDefault = 0x1f80, kStatusFlags = 0x3f;

  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  const uint32_t saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace gemmserve
