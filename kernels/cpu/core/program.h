// A compiled program: steps that run one after another, with no Python in between.
#pragma once

#include <memory>
#include <vector>

#include "core/step.h"

namespace gemmserve {

class Program {
 public:
  static constexpr size_t kArenaBase = 1;
  static constexpr size_t kFirstArgumentBase = 2;

  Program(std::shared_ptr<Pool> pool, size_t arena_size)
      : pool_(std::move(pool)), arena_size_(arena_size) {}

  void add(std::unique_ptr<Step> step);
  size_t size() const { return steps_.size(); }

  // `bases` holds the addresses of the inputs and outputs, and gains the arena's. Unless it is
  // null, `seconds` gets the time of each step.
  void run(uintptr_t* bases, double* seconds) const;

 private:
  struct Entry {
    std::unique_ptr<Step> step;
    Ahead afterwards;
  };

  std::shared_ptr<Pool> pool_;
  size_t arena_size_;
  std::vector<Entry> steps_;
  size_t weight_bytes_ = 0, most_weight_bytes_ = 0;  // of all steps, and of one
};

}  // namespace gemmserve
