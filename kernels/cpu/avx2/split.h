// An exact use of vpmaddubsw, which multiplies twice as many values as vpmaddwd but saturates.
//
// Two weights meet in each of its 16-bit lanes. Their sum with any uint8 values fits if the
// positive ones total at most 128, and the negative ones at least -128. Taking 64 off the largest,
// as often as needed, makes that so: about one Gaussian weight in 100. Packing takes these outliers
// off, and lists them.
//
// It is quicker still to add two results in 16 bits, so that four weights meet. Then one weight in
// 20 is an outlier, which only many rows repay. So those are listed apart, and a run takes them off
// a copy of each panel just before it multiplies.
//
// What was taken off needs no multiplication. For a column it is 64·Σ(a[k+] - a[k-]) over its pairs
// of outliers, which runs on many rows at once of a transposed `a`.
#pragma once

#include "core/isa.h"

namespace gemmserve::avx2 {

constexpr int kOutlierUnit = 64;

extern const SplitKernel split_kernel;

// In outliers.cpp.
void take_outliers(uint8_t* panel, size_t depth, size_t meeting, Outliers::Builder& outliers);
// Adds `amount` to the positive outliers of a panel, and takes it from the negative ones. The panel
// has room for a step past its end.
void move_outliers(uint8_t* panel, const Outliers& outliers, int amount);

// In bands.cpp.
void transpose_bands(const Block& block, uint8_t* transposed);
void add_outliers(const Block& block, const uint8_t* transposed, const Outliers& outliers);

}  // namespace gemmserve::avx2
