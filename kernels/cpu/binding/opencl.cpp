// Makes the OpenCL calls of a whole run in one go, for kernels/opencl/runtime/commands.py. Python
// would add a fifth to each, and would hold up its other threads meanwhile.
//
// It needs no OpenCL header or library to build. Statuses are OpenCL's own.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#include "binding/binding.h"

namespace gemmserve {
namespace {

class OpenClDriver {
 public:
  // The addresses of the functions below, in that order.
  explicit OpenClDriver(const std::vector<uintptr_t>& functions)
      : set_argument_(reinterpret_cast<SetArgument*>(functions.at(0))),
        launch_(reinterpret_cast<Launch*>(functions.at(1))),
        write_(reinterpret_cast<Transfer*>(functions.at(2))),
        read_(reinterpret_cast<Transfer*>(functions.at(3))),
        flush_(reinterpret_cast<Flush*>(functions.at(4))),
        event_info_(reinterpret_cast<EventInfo*>(functions.at(5))) {}

  // If there is an `event`, it gets the last command's, and the queue is flushed.
  int enqueue(void* queue, const char* commands, size_t size, void** event) const {
    for (const char* end = commands + size; commands < end;) {
      Command c;
      std::memcpy(&c, commands, sizeof c);
      const char* record = commands + sizeof c;
      commands = record + (c.kind == kLaunch ? c.size : 0);
      void** own = commands == end ? event : nullptr;
      int status;
      if (c.kind == kLaunch) {
        status = set_argument_(c.handle, c.record_place, c.size, record);
        if (!status) status = launch_(queue, c.handle, 1, {}, &c.items, &c.threads, 0, {}, own);
      } else {
        status =
            (c.kind == kWrite ? write_ : read_)(queue, c.handle, 0, 0, c.size, c.host, 0, {}, own);
      }
      if (status) return status;
    }
    return event ? flush_(queue) : 0;
  }

  // Polls until an event has ended, or until it has been `waited` for until `limit`, in seconds.
  // Returns 0 if it is complete, less for an error, and more if it has not ended.
  int wait(void* event, double waited, double spin_limit, double limit) const {
    using Seconds = std::chrono::duration<double>;
    const auto start = std::chrono::steady_clock::now() - Seconds(waited);
    while (true) {
      int state;
      if (int status = event_info_(event, kExecutionStatus, sizeof state, &state, {}))
        return status;
      waited = Seconds(std::chrono::steady_clock::now() - start).count();
      if (state <= 0 || waited > limit) return state;
      if (waited < spin_limit) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(Seconds(std::min(waited / 32, 0.01)));  // about 3% late
      }
    }
  }

 private:
  enum : size_t { kLaunch, kWrite, kRead };
  static constexpr uint32_t kExecutionStatus = 0x11D3;

  struct Command {
    void* handle;  // of a kernel or a buffer
    size_t kind;
    size_t size;  // of a transfer, or of the record that follows a launch
    void* host;
    size_t record_place, items, threads;
  };

  using SetArgument = int(void*, uint32_t, size_t, const void*);
  using Launch = int(void*, void*, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,
                     void* const*, void**);
  using Transfer = int(void*, void*, uint32_t, size_t, size_t, void*, uint32_t, void* const*,
                       void**);
  using Flush = int(void*);
  using EventInfo = int(void*, uint32_t, size_t, void*, size_t*);

  SetArgument* set_argument_;
  Launch* launch_;
  Transfer *write_, *read_;
  Flush* flush_;
  EventInfo* event_info_;
};

nb::tuple enqueue(const OpenClDriver& driver, uintptr_t queue, nb::bytes commands, bool watched) {
  const char* data = commands.c_str();
  const size_t size = commands.size();
  void* event = nullptr;
  int status;
  {
    const Unlocked unlocked;
    status = driver.enqueue(reinterpret_cast<void*>(queue), data, size, watched ? &event : nullptr);
  }
  return nb::make_tuple(status, reinterpret_cast<uintptr_t>(event));
}

int wait_for(const OpenClDriver& driver, uintptr_t event, double waited, double spin_limit,
             double limit) {
  const Unlocked unlocked;
  return driver.wait(reinterpret_cast<void*>(event), waited, spin_limit, limit);
}

}  // namespace

void bind_opencl(nb::module_& module) {
  nb::class_<OpenClDriver>(module, "OpenClDriver")
      .def(nb::init<const std::vector<uintptr_t>&>())
      .def("enqueue", &enqueue)
      .def("wait", &wait_for);
}

}  // namespace gemmserve
