// A compiled program as Python sees it: arrays in, and new arrays out.
#include <stdexcept>

#include "binding/binding.h"
#include "binding/fields.h"
#include "binding/numpy.h"
#include "core/float_mode.h"
#include "core/program.h"

namespace gemmserve {
namespace {

// From this size on malloc maps and unmaps, and every page of a new output would fault.
constexpr size_t kRecycledOutput = 64 << 10;

class Executable {
 public:
  // `layout` is a Layout of kernels/cpu/fields.py.
  Executable(std::shared_ptr<ThreadPool> pool, const std::string& isa, nb::handle layout)
      : program_(std::move(pool), nb::cast<std::vector<size_t>>(layout.attr("arena_sizes"))),
        isa_(find_isa(isa)),
        held_(layout.attr("held")),
        capacities_(nb::cast<std::vector<size_t>>(layout.attr("capacities"))) {
    const auto bytes_of = [&](nb::handle buffer) {
      return to_length(layout.attr("live")(buffer, buffer.attr("nbytes")));
    };
    const nb::object program = layout.attr("program");
    for (nb::handle input : program.attr("inputs")) input_sizes_.push_back(bytes_of(input));
    for (nb::handle output : program.attr("outputs"))
      outputs_.push_back({numpy::kind_of(output), bytes_of(output)});
  }

  Executable(const Executable&) = delete;

  std::string add_step(const std::string& kind, nb::handle fields) {
    const DefaultFloatMode mode;
    std::unique_ptr<Step> step(isa_.make_step(kind.c_str(), PythonFields(fields), isa_));
    if (!step) {
      PyErr_Format(PyExc_NotImplementedError, "the CPU has no kernel for %s", kind.c_str());
      throw nb::python_error();
    }
    const std::string kernel = step->kernel() + "_" + isa_.name;
    program_.add(std::move(step));
    return kernel;
  }

  nb::list run(nb::handle inputs, StopFlag stop, double* seconds) const {
    const nb::tuple arrays(inputs);  // keeps them alive, whatever becomes of the caller's list
    if (arrays.size() != input_sizes_.size()) {
      throw std::invalid_argument("the program takes " + std::to_string(input_sizes_.size()) +
                                  " inputs, not " + std::to_string(arrays.size()));
    }
    std::vector<uintptr_t> bases;
    bases.reserve(1 + arrays.size() + outputs_.size() + capacities_.size());
    bases.push_back(0);
    std::vector<size_t> counts(capacities_.size());
    counts[0] = 1;
    for (size_t i = 0, size; i < arrays.size(); ++i) {
      bases.push_back(address_of(arrays[i], &size));
      // The first input that has an extent sets its count.
      const auto [each, extent] = input_sizes_[i];
      if (counts[extent] == 0)
        counts[extent] = std::clamp<size_t>(size / each, 1, capacities_[extent]);
      if (size != each * counts[extent]) {
        throw std::invalid_argument("input " + std::to_string(i) + " has " + std::to_string(size) +
                                    " bytes, not " + std::to_string(each * counts[extent]));
      }
    }
    nb::list results;
    for (const Output& output : outputs_) {
      const nb::object array = allocate(output, counts[output.size.extent]);
      bases.push_back(reinterpret_cast<uintptr_t>(numpy::fields(array).data));
      results.append(array);
    }
    {
      const Unlocked unlocked;
      program_.run(bases, counts.data(), stop, seconds);
    }
    return results;
  }

  nb::tuple run_profiled(nb::handle inputs, nb::handle stop_byte) const {
    StopFlag stop;
    if (!stop_byte.is_none()) stop.byte = reinterpret_cast<const uint8_t*>(address_of(stop_byte));
    std::vector<double> seconds(program_.size());
    const nb::list results = run(inputs, stop, seconds.data());
    return nb::make_tuple(results, seconds);
  }

 private:
  struct Output {
    numpy::Kind kind;  // at full capacity
    Length size;
  };

  nb::object allocate(const Output& output, size_t count) const {
    const size_t capacity = capacities_[output.size.extent];
    if (count == capacity) return allocate(output.kind, output.size.each * count);
    numpy::Kind kind = output.kind;
    auto& length =
        *std::find_if(kind.shape.begin(), kind.shape.end(), [](auto n) { return n > 1; });
    length = length / capacity * count;
    return allocate(kind, output.size.each * count);
  }

  static nb::object allocate(const numpy::Kind& kind, size_t size) {
    if (size < kRecycledOutput) return kind.make();
    auto* memory = new Memory(take_recycled(size));
    const nb::capsule owner(memory, [](void* dead) noexcept {
      recycle(std::move(*std::unique_ptr<Memory>(static_cast<Memory*>(dead))));
    });
    return kind.make(memory->data(), owner);
  }

  Program program_;
  const Isa& isa_;
  nb::object held_;                 // all that the steps point into
  std::vector<size_t> capacities_;  // of each extent
  std::vector<Length> input_sizes_;
  std::vector<Output> outputs_;
};

}  // namespace

void bind_executable(nb::module_& module) {
  nb::class_<Executable>(module, "Executable")
      .def(nb::init<std::shared_ptr<ThreadPool>, const std::string&, nb::handle>())
      .def("add_step", &Executable::add_step)
      .def("run",
           [](const Executable& self, nb::handle inputs) { return self.run(inputs, {}, nullptr); })
      .def("run_profiled", &Executable::run_profiled, nb::arg("inputs"),
           nb::arg("stop_byte").none());
}

}  // namespace gemmserve
