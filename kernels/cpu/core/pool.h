// The threads of one backend.
//
// The pool has as many seats as it may use cores, and whoever computes holds one. A caller never
// waits: it sits down even if that overbooks the pool, and invites workers only onto free seats.
// Workers leave an overbooked pool between two tasks. So a lone caller spreads over all cores, and
// under load each caller has one.
#pragma once

#include <algorithm>
#include <cstddef>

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

struct Job;

// One thread's view of a job's tasks. It gets a run of neighbouring ones, the same run each time so
// that its cache stays useful, and then helps the others with theirs.
class Tasks {
 public:
  Tasks(Job* job, size_t member, size_t count) : job_(job), member_(member), count_(count) {}

  // Claims a task, or returns false when this thread should stop. All threads of a job must agree
  // on whether runs are taken `backwards`.
  bool next(size_t& task, bool backwards = false) {
    if (job_) return claim(task, backwards);
    task = backwards ? count_ - ++progress_ : progress_++;  // wraps after task 0
    return task < count_;
  }

 private:
  bool claim(size_t& task, bool backwards);

  Job* job_;  // null when the caller works alone
  size_t member_;
  size_t count_;
  size_t progress_ = 0;  // tasks done alone, or else runs found empty
};

class Pool {
 public:
  explicit Pool(size_t threads);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Ends the workers. Callers then work alone.
  void close();

  // Held by a caller for a whole run.
  class Seat {
   public:
    explicit Seat(Pool& pool);
    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;
    ~Seat();

   private:
    Pool& pool_;
  };

  // How many threads are worth using, just now, for work that would take one this many cycles.
  size_t threads_for(size_t cycles) const;

  // Calls `work` on up to `threads` threads, the caller among them, which share `count` tasks.
  // Rethrows what any of them throws.
  void share(size_t threads, size_t count, Callback<void(Tasks&)> work);

  // Calls `work(begin, end)` on ranges that cover [0, count) and start at multiples of `unit`.
  // `cycles` is a rough cost of the whole.
  template <class Work>
  void for_ranges(size_t count, size_t unit, size_t cycles, const Work& work) {
    const size_t threads = threads_for(cycles);
    if (threads == 1) return work(size_t{0}, count);
    const size_t length = (count / (4 * threads * unit) + 1) * unit;
    share(threads, (count + length - 1) / length, [&](Tasks& tasks) {
      for (size_t i; tasks.next(i);) work(i * length, std::min(count, (i + 1) * length));
    });
  }

  struct State;

 private:
  State* state_;
};

}  // namespace gemmserve
