// The one driver behind Gemm, Conv and Lstm.
#pragma once

#include "products/rows.h"
#include "products/stage.h"
#include "products/weights.h"

namespace gemmserve::GEMMSERVE_LAYER {

// Runs `stage` on (rows - their zero point)·(weights - weight_zero_points). Matrix i of the rows
// meets matrix i of the weights, counting round. `weight_zero_points` has one value for each column
// of the output, or is null for zeros.
void multiply(const Run& run, const Rows& rows, const Weights::Packed& weights,
              const int32_t* weight_zero_points, const Stage& stage);

}  // namespace gemmserve::GEMMSERVE_LAYER
