// The kernels that later Arm extensions do not improve on, compiled once for all.
#pragma once

#include "core/isa.h"

namespace gemmserve::neon {

void multiply_floats(const Block& block);
void multiply_words(const Block& block);

// No Arm CPU has been timed: all rates assume two vector instructions a cycle.
constexpr MatrixKernel kFloats = {"f32_5x16", multiply_floats, Operands::kFloat32, 1, 1, 1, 5, 8};
constexpr MatrixKernel kWords = {"s16_5x16", multiply_words, Operands::kInt16, 2, 2, 1, 5, 8};

}  // namespace gemmserve::neon
