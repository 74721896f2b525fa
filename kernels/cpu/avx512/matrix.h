// The kernel that every later instruction set shares.
#pragma once

#include "core/isa.h"

namespace gemmserve::avx512 {

void multiply_floats(const Block& block);

constexpr MatrixKernel kFloats = {"f32_6x64", multiply_floats, Operands::kFloat32, 1, 1, 1, 6, 30};

}  // namespace gemmserve::avx512
