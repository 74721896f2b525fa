#include "products/backlog.h"

namespace gemmserve::GEMMSERVE_LAYER {

void Backlog::requantize(size_t most_rows) {
  size_t rows = min(most_rows, rows_);
  for (rows_ -= rows; rows > 0;) {
    const Sums& run = runs_[next_run_];
    const size_t now = min(run.rows - next_row_, rows);
    requantizer_->write_rows(*requantizer_, Strided{run.data, run.stride}.from_row(next_row_),
                             stage_.bytes(run).from_row(next_row_), now);
    rows -= now;
    if ((next_row_ += now) == run.rows) next_row_ = 0, ++next_run_;
  }
}

void Backlog::finish() {
  requantize(rows_);
  for (size_t i = 0; i < count_; ++i) stage_.complete(runs_[i]);
  count_ = next_run_ = 0;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
