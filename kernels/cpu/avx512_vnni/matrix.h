// The kernels that AMX shares.
#pragma once

#include "avx512/matrix.h"

namespace gemmserve::avx512_vnni {

void multiply_bytes(const Block& block);
void multiply_words(const Block& block);

constexpr MatrixKernel kBytes = {"u8s8_6x64", multiply_bytes,      Operands::kUint8, 4, 4, 1, 6,
                                 110,         Fusion::kRequantizer};
constexpr MatrixKernel kWords = {"s16_6x64", multiply_words, Operands::kInt16, 2, 2, 1, 6, 55};

}  // namespace gemmserve::avx512_vnni
