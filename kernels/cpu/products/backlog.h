// Sums that wait for their output stage. A kernel that multiplies on a unit of its own leaves the
// vector units idle, so it runs the stage of its previous call between its steps.
#pragma once

#include "products/stage.h"

namespace gemmserve::GEMMSERVE_LAYER {

struct Backlog {
  static constexpr size_t kMostRows = 32;
  static constexpr size_t kLeastDepth = 192;  // a shallower product has too few steps to hide it

  // Rows that are evenly spaced in both places.
  struct Run {
    const uint8_t* sums;
    uint8_t* bytes;
    size_t rows;
  };

  // Works through a backlog, with all that it needs in registers.
  template <Form F>
  class Worker {
   public:
    GEMMSERVE_INLINE explicit Worker(const Backlog& backlog)
        : requantizer_(*backlog.requantizer),
          run_(backlog.runs[0]),
          next_(backlog.runs + 1),
          left_(backlog.rows),
          stride_(backlog.stride) {}

    GEMMSERVE_INLINE void write(size_t rows) {
      rows = min(rows, left_);
      for (left_ -= rows; rows > 0; --rows, --run_.rows) {
        if (run_.rows == 0) run_ = *next_++;
        requantizer_.write_row<F, 4>(run_.sums, run_.bytes);
        run_.sums += Requantizer::kColumns * 4;
        run_.bytes += stride_;
      }
    }

   private:
    const Requantizer& requantizer_;
    Run run_;
    const Run* next_;
    size_t left_, stride_;
  };

  void write_all() const {
    requantizer->with_form([&](auto form) { Worker<form()>(*this).write(rows); });
  }

  const Requantizer* requantizer;
  size_t stride;    // of the bytes
  size_t rows = 0;  // of all runs
  Run runs[kMostRows];
};

}  // namespace gemmserve::GEMMSERVE_LAYER
