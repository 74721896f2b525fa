#include "core/program.h"

#include <chrono>

namespace gemmserve {

void Program::run(uintptr_t* bases, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  const Pool::Seat seat(*pool);
  const Scratch arena(arena_size);
  bases[kArenaBase] = reinterpret_cast<uintptr_t>(arena.data());
  const Run run{*pool, bases};
  for (const auto& step : steps) {
    const auto start = seconds ? Clock::now() : Clock::time_point{};
    step->run(run);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace gemmserve
