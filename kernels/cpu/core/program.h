// A compiled program: steps that run one after another, with no Python in between.
#pragma once

#include <memory>
#include <vector>

#include "core/step.h"

namespace gemmserve {

class Program {
 public:
  // Each extent has an arena for its intermediates, which shrinks with it.
  Program(std::shared_ptr<ThreadPool> pool, std::vector<size_t> arena_sizes)
      : pool_(std::move(pool)), arena_sizes_(std::move(arena_sizes)) {}

  void add(std::unique_ptr<Step> step);
  size_t size() const { return steps_.size(); }

  // `bases` holds 0 and the addresses of the inputs and outputs, and gains those of the arenas.
  // `counts` has each extent's. Unless it is null, `seconds` gets the time of each step.
  void run(std::vector<uintptr_t>& bases, const size_t* counts, StopFlag stop,
           double* seconds) const;

 private:
  struct Entry {
    std::unique_ptr<Step> step;
    Ahead afterwards;
  };

  std::shared_ptr<ThreadPool> pool_;
  std::vector<size_t> arena_sizes_;  // for a count of 1
  std::vector<Entry> steps_;
  size_t weight_bytes_ = 0, most_weight_bytes_ = 0;  // of all steps, and of one
};

}  // namespace gemmserve
