// Sums that wait for their output stage. A kernel that multiplies on a unit of its own leaves the
// vector units idle, so it requantizes the sums of its previous call between its steps.
#pragma once

#include "products/stage.h"

namespace gemmserve::GEMMSERVE_LAYER {

class Backlog {
 public:
  static constexpr size_t kMostRows = 32;

  explicit Backlog(const Stage& stage) : stage_(stage) {}

  // All runs between two calls of `finish` have the same requantizer.
  void add(const Sums& run, const Requantizer& requantizer) {
    requantizer_ = &requantizer;
    runs_[count_++] = run;
    rows_ += run.rows;
  }

  size_t rows() const { return rows_; }  // that are yet to be requantized
  void requantize(size_t most_rows);

  // Does the rest of the stage, and forgets the runs. A residual waits until here, because its
  // conversions run at half speed beside AMX.
  void finish();

 private:
  const Stage& stage_;
  const Requantizer* requantizer_ = nullptr;
  size_t count_ = 0, rows_ = 0;
  size_t next_run_ = 0, next_row_ = 0;
  union {  // left uninitialized, for the sake of small products
    Sums runs_[kMostRows];
  };
};

}  // namespace gemmserve::GEMMSERVE_LAYER
