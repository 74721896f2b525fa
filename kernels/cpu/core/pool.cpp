#include "core/pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "core/float_mode.h"
#include "core/memory.h"

namespace gemmserve {
namespace {

// Inviting a worker that is awake and waiting for its results costs about a tenth of this.
constexpr size_t kCyclesPerThread = 20'000;
// Long enough to bridge the steps of a program, and the gap between two calls in a loop.
constexpr std::chrono::microseconds kSpinTime{200};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <class Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (condition()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

struct Worker;

// One thread's part in a job: its run of tasks.
struct alignas(kCacheLine) Member {
  std::atomic<size_t> next;
  size_t begin, end;
  Job* job;
  Worker* worker;  // null for the caller
};

// Marks the mailbox of a worker that has taken up its invitation.
Member accepted;

struct alignas(kCacheLine) Worker {
  std::atomic<Member*> mailbox{nullptr};
  std::atomic<bool> asleep{false};
  std::mutex mutex;
  std::condition_variable wake;
  std::thread thread;

  void wake_up() {
    if (!asleep) return;
    // Once the mutex has been free, the worker is either waiting or has yet to look at its mailbox.
    mutex.lock();
    mutex.unlock();
    wake.notify_one();
  }
};

}  // namespace

struct Job {
  ThreadPool::State& pool;
  Callback<void(Tasks&)> work;
  StopFlag stop;
  Member* members;
  size_t size;
  alignas(kCacheLine) std::atomic<size_t> unfinished;  // invited workers
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void take_part(size_t member) noexcept {
    try {
      Tasks tasks(this, member, 0, stop);
      work(tasks);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

struct ThreadPool::State {
  explicit State(size_t threads) : workers(threads - 1), free_slots(threads) {}

  // Takes as many as are free, up to `wanted`.
  size_t take_slots(ptrdiff_t wanted) {
    ptrdiff_t free = free_slots;
    while (free > 0 && !free_slots.compare_exchange_weak(free, free - std::min(free, wanted))) {
    }
    return std::clamp<ptrdiff_t>(free, 0, wanted);
  }

  // With a slot in hand for it, an idle worker exists: workers are idle before they leave theirs.
  void invite(Member& member, size_t& cursor) {
    for (;; ++cursor) {
      Worker& worker = workers[cursor % workers.size()];
      Member* empty = nullptr;
      if (worker.mailbox.compare_exchange_strong(empty, &member)) {
        member.worker = &worker;
        ++cursor;
        return worker.wake_up();
      }
    }
  }

  void serve(Worker& worker) {
    const DefaultFloatMode mode;  // a thread starts with its creator's
    const auto called = [&] { return worker.mailbox != nullptr || closed; };
    while (!closed) {
      // With every slot taken, spinning would take a core from someone who computes.
      size_t turns = 0;
      spin_until([&] { return called() || (++turns % 256 == 0 && callers > workers.size()); });
      if (!called()) {
        std::unique_lock lock(worker.mutex);
        worker.asleep = true;
        worker.wake.wait(lock, called);
        worker.asleep = false;
      }
      Member* member = worker.mailbox;
      if (!member || !worker.mailbox.compare_exchange_strong(member, &accepted)) continue;
      Job& job = *member->job;
      job.take_part(member - job.members);
      worker.mailbox = nullptr;
      ++free_slots;
      --job.unfinished;
    }
  }

  std::vector<Worker> workers;
  const pid_t process = getpid();
  std::atomic<bool> closed{false};
  alignas(kCacheLine) std::atomic<size_t> callers{0};
  alignas(kCacheLine) std::atomic<ptrdiff_t> free_slots;
};

bool Tasks::claim(size_t& task, bool backwards) {
  if (member_ > 0 && job_->pool.free_slots.load(std::memory_order_relaxed) < 0) return false;
  for (; progress_ < job_->size; ++progress_) {
    Member& owner = job_->members[(member_ + progress_) % job_->size];
    if (owner.next.load(std::memory_order_relaxed) >= owner.end) continue;
    task = owner.next.fetch_add(1, std::memory_order_relaxed);
    if (task >= owner.end) continue;
    if (backwards) task = owner.begin + owner.end - 1 - task;
    return true;
  }
  return false;
}

ThreadPool::ThreadPool(size_t threads) : state_(new State(threads)) {
  try {
    for (Worker& worker : state_->workers) {
      worker.thread = std::thread(&State::serve, state_, std::ref(worker));
    }
  } catch (...) {
    close();
    delete state_;
    throw;
  }
}

ThreadPool::~ThreadPool() {
  close();
  // A forked child has the workers' records but not the workers, and must leave them alone.
  if (state_->process == getpid()) delete state_;
}

void ThreadPool::close() {
  if (state_->closed.exchange(true) || state_->process != getpid()) return;
  for (Worker& worker : state_->workers) worker.wake_up();
  for (Worker& worker : state_->workers) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

Threads::Threads(ThreadPool& pool, StopFlag stop) : pool_(*pool.state_), stop_(stop) {
  ++pool_.callers;
  --pool_.free_slots;
}

Threads::~Threads() {
  --pool_.callers;
  ++pool_.free_slots;
}

size_t Threads::count_for(size_t cycles) const {
  if (cycles < 2 * kCyclesPerThread || pool_.closed) return 1;
  const size_t fair = divide_up(pool_.workers.size() + 1, std::max<size_t>(pool_.callers, 1));
  return std::min(cycles / kCyclesPerThread, fair);
}

void Threads::share(size_t threads, size_t count, Callback<void(Tasks&)> work) const {
  threads = std::min(threads, count);
  const Scratch storage(threads > 1 ? threads * sizeof(Member) : 0);
  const size_t helpers = threads > 1 ? pool_.take_slots(threads - 1) : 0;
  if (helpers == 0) {
    Tasks tasks(nullptr, 0, count, stop_);
    return work(tasks);
  }

  Job job{pool_, work, stop_, storage.data<Member>(), helpers + 1, {helpers}};
  for (size_t i = 0; i < job.size; ++i) {
    const size_t begin = count * i / job.size;
    new (job.members + i) Member{{begin}, begin, count * (i + 1) / job.size, &job, nullptr};
  }
  size_t cursor = 0;
  for (size_t i = 1; i < job.size; ++i) pool_.invite(job.members[i], cursor);
  job.take_part(0);

  // No task is left, so there is no point in waiting for workers that have yet to wake.
  for (size_t i = 1; i < job.size; ++i) {
    Member* invitation = job.members + i;
    std::atomic<Member*>& mailbox = invitation->worker->mailbox;
    if (mailbox == invitation && mailbox.compare_exchange_strong(invitation, nullptr)) {
      ++pool_.free_slots;
      --job.unfinished;
    }
  }
  while (!spin_until([&] { return job.unfinished == 0; })) std::this_thread::yield();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace gemmserve
