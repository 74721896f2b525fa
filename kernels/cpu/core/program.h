// A compiled program: steps that run one after another, with no Python in between.
#pragma once

#include <memory>
#include <vector>

#include "core/step.h"

namespace gemmserve {

struct Program {
  static constexpr size_t kArenaBase = 1;
  static constexpr size_t kFirstArgumentBase = 2;

  std::shared_ptr<Pool> pool;
  size_t arena_size;
  std::vector<std::unique_ptr<Step>> steps;

  // `bases` holds the addresses of the inputs and outputs, and gains the arena's. Unless it is
  // null, `seconds` gets the time of each step.
  void run(uintptr_t* bases, double* seconds) const;
};

}  // namespace gemmserve
