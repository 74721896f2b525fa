#include "core/program.h"

#include <chrono>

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

void Program::run(uintptr_t* bases, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  const Pool::Seat seat(*pool_);
  const Scratch arena(arena_size_);
  bases[kArenaBase] = reinterpret_cast<uintptr_t>(arena.data());
  Run run{*pool_, bases, weight_bytes_ - most_weight_bytes_ > second_level_cache()};
  for (const auto& [step, afterwards] : steps_) {
    if (run.crowded) run.afterwards = afterwards;
    const auto start = seconds ? Clock::now() : Clock::time_point{};
    step->run(run);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace gemmserve
