#include "core/program.h"

#include <chrono>
#include <numeric>

#include "core/float_mode.h"

namespace gemmserve {

void Program::add(std::unique_ptr<Step> step) {
  const Ahead weights = step->constants();
  const size_t size = weights.size();
  if (size > 0) {
    const Ahead first{weights.next, weights.next + std::min(size, room_to_fetch())};
    for (size_t i = steps_.size(); i-- > 0;) {
      steps_[i].afterwards = first;
      if (steps_[i].step->constants().next) break;
    }
  }
  weight_bytes_ += size;
  most_weight_bytes_ = std::max(most_weight_bytes_, size);
  steps_.push_back({std::move(step), {}});
}

void Program::run(std::vector<uintptr_t>& bases, const size_t* counts, StopFlag stop,
                  double* seconds) const {
  using Clock = std::chrono::steady_clock;
  const DefaultFloatMode mode;
  const Threads threads(*pool_, stop);
  const Scratch arenas(
      std::inner_product(arena_sizes_.begin(), arena_sizes_.end(), counts, size_t{0}));
  auto arena = reinterpret_cast<uintptr_t>(arenas.data());
  for (size_t extent = 0; extent < arena_sizes_.size(); ++extent) {
    bases.push_back(arena);
    arena += arena_sizes_[extent] * counts[extent];
  }
  Run run{threads, stop, bases.data(), counts,
          weight_bytes_ - most_weight_bytes_ > second_level_cache()};
  for (const auto& [step, afterwards] : steps_) {
    stop.check();
    if (run.exceeds_cache) run.afterwards = afterwards;
    const auto start = seconds ? Clock::now() : Clock::time_point{};
    step->run(run);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace gemmserve
