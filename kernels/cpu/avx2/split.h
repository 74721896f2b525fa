#pragma once

#include "core/isa.h"

namespace gemmserve::avx2 {

extern const SplitKernel split_kernel;

}  // namespace gemmserve::avx2
