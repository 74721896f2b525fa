// The threads of one backend.
//
// The pool has a slot for each core that it may use, and whoever computes holds one. A caller never
// waits: it takes a slot even if none is free, and invites workers only into free ones. Workers
// leave an oversubscribed pool between two tasks. So a lone caller spreads over all cores, and
// under load each caller has one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace gemmserve {

using std::size_t;

// A reference to a callable that outlives it.
template <class Signature>
class Callback;

template <class Result, class... Arguments>
class Callback<Result(Arguments...)> {
 public:
  template <class Callable>
  Callback(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(erased))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

// Thrown on any thread to end a run whose stop flag is set.
struct Stopped {};

// The byte of a `StopFlag` of kernels/backend.py. The default is never set.
struct StopFlag {
  // Costs one load. `Tasks` calls it, so a step need only do so within a task that can be long.
  void check() const {
    if (__builtin_expect(__atomic_load_n(byte, __ATOMIC_RELAXED), 0)) throw Stopped{};
  }

  static constexpr uint8_t kNever = 0;
  const uint8_t* byte = &kNever;
};

struct Job;

// One thread's view of a job's tasks. It gets a run of neighbouring ones, the same run each time so
// that its cache stays useful, and then helps the others with theirs.
class Tasks {
 public:
  Tasks(Job* job, size_t member, size_t count, StopFlag stop)
      : job_(job), member_(member), count_(count), stop_(stop) {}

  // Claims a task, or returns false when this thread has no more. All threads of a job must agree
  // on whether runs are taken `backwards`.
  bool next(size_t& task, bool backwards = false) {
    stop_.check();
    if (job_) return claim(task, backwards);
    task = backwards ? count_ - ++progress_ : progress_++;  // wraps after task 0
    return task < count_;
  }

 private:
  bool claim(size_t& task, bool backwards);

  Job* job_;  // null when the caller works alone
  size_t member_;
  size_t count_;
  StopFlag stop_;
  size_t progress_ = 0;  // tasks done alone, or else runs found empty
};

class ThreadPool {
 public:
  explicit ThreadPool(size_t threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Ends the workers. Callers then work alone.
  void close();

 private:
  friend class Threads;
  friend struct Job;
  struct State;

  State* state_;
};

// One run's use of a pool. It holds the caller's slot.
class Threads {
 public:
  // About a millisecond. Longer work is cut into tasks even for one thread, so that it can stop.
  static constexpr size_t kLongestTask = 2'000'000;  // in cycles

  Threads(ThreadPool& pool, StopFlag stop);
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads();

  // How many threads are worth using, just now, for work that would take one this many cycles.
  size_t count_for(size_t cycles) const;

  // Calls `work` on up to `threads` threads, the caller among them, which share `count` tasks.
  // Rethrows what any of them throws.
  void share(size_t threads, size_t count, Callback<void(Tasks&)> work) const;

  // Calls `work(begin, end)` on ranges that cover [0, count) and start at multiples of `unit`.
  // `cycles` is a rough cost of the whole.
  template <class Work>
  void for_ranges(size_t count, size_t unit, size_t cycles, const Work& work) const {
    const size_t threads = count_for(cycles);
    if (threads == 1 && cycles <= kLongestTask) return work(size_t{0}, count);
    const size_t ranges = std::max(4 * threads, cycles / kLongestTask);
    const size_t length = (count / (ranges * unit) + 1) * unit;
    share(threads, (count + length - 1) / length, [&](Tasks& tasks) {
      for (size_t i; tasks.next(i);) work(i * length, std::min(count, (i + 1) * length));
    });
  }

 private:
  ThreadPool::State& pool_;
  const StopFlag stop_;
};

}  // namespace gemmserve
