// Float32 tensors as decimal text. For a JSON answer, writing them costs more than computing them.
#pragma once

#include <cstddef>
#include <vector>

namespace gemmserve {

// The bytes that `write_nested` may touch.
size_t nested_text_bound(const std::vector<size_t>& shape);

// Writes nested lists, as in [[0.1,2.0],[1e-9,"NaN"]], and returns their end. No dimension is 0.
// Each number reads back as the same float32, also by way of a float64.
char* write_nested(const float* values, const std::vector<size_t>& shape, char* out);

}  // namespace gemmserve
