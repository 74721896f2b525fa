// The module gemmserve.kernels.cpu._native. Only this file and numpy.h know of Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>

#include "core/float_mode.h"
#include "core/numpy.h"
#include "core/opencl.h"
#include "core/program.h"

namespace nb = nanobind;

namespace gemmserve {
namespace {

// From this size on malloc maps and unmaps, and every page of a new output would fault.
constexpr size_t kRecycledOutput = 64 << 10;
constexpr size_t kFewFloats = 1 << 14;

// Valid while the array lives, since NumPy does not move the data of one that is referenced.
uintptr_t address_of(nb::handle array, size_t* size = nullptr) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  if (size) *size = view.len;
  const auto address = reinterpret_cast<uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

Length to_length(nb::handle pair) { return {nb::cast<size_t>(pair[0]), nb::cast<size_t>(pair[1])}; }

// Answers through a kernels/cpu/fields.py Fields.
class PythonFields final : public Fields {
 public:
  explicit PythonFields(nb::handle fields) : fields_(fields) {}

  bool has(Path path) const override { return !value(path).is_none(); }
  int64_t integer(Path path) const override { return nb::cast<int64_t>(nb::int_(value(path))); }
  float real(Path path) const override { return nb::cast<double>(nb::float_(value(path))); }
  std::string text(Path path) const override { return nb::cast<std::string>(value(path)); }
  size_t length(Path path) const override { return nb::len(value(path)); }
  Type type(Path path) const override { return Type(nb::cast<int>(ask("type", path))); }
  Shape shape(Path path) const override { return nb::cast<Shape>(value(path + ".shape")); }
  bool is_constant(Path path) const override { return has(path + ".source"); }

  Length live_size(Path path) const override { return to_length(ask("live_size", path)); }
  Length live_length(Path path, size_t axis) const override {
    return to_length(ask("live_length", path, axis));
  }

  Operand operand(Path path) const override {
    const nb::object place = ask("operand", path);
    return {nb::cast<size_t>(place[0]), to_length(place[1])};
  }

  const uint8_t* prepared(Path path, const std::string& packing,
                          Callback<Memory(const void*)> pack) const override {
    const nb::object pack_array = nb::cpp_function([pack](nb::handle array) {
      const auto* elements = reinterpret_cast<const void*>(address_of(array));
      const nb::gil_scoped_release released;
      return pack(elements);
    });
    return nb::cast<const Memory&>(ask("prepared", path, bytes(packing), pack_array)).data();
  }

  bool has_room(Path path, const std::string& packing, size_t size) const override {
    return nb::cast<bool>(nb::bool_(ask("has_room", path, bytes(packing), size)));
  }

  size_t other_constants() const override { return nb::cast<size_t>(ask("other_constants")); }

 private:
  const void* elements(Path path) const override {
    return reinterpret_cast<const void*>(nb::cast<uintptr_t>(ask("elements", path)));
  }

  template <class... Arguments>
  nb::object ask(const char* method, const Arguments&... arguments) const {
    return fields_.attr(method)(arguments...);
  }
  nb::object value(Path path) const { return ask("value", path); }
  static nb::bytes bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

  nb::handle fields_;
};

const Isa& find_isa(const std::string& name) {
  for (const Isa& isa : available_isas()) {
    if (name == isa.name) return isa;
  }
  throw std::invalid_argument("no instruction set " + name);
}

numpy::Kind kind_of(nb::handle buffer) {
  return {buffer.attr("dtype"), nb::cast<std::vector<Py_ssize_t>>(buffer.attr("shape"))};
}

// Tells whether keyword arguments are just the arrays that a program takes. In Python that would
// take longer than a small product does.
class Signature {
 public:
  Signature(nb::iterable names, nb::iterable buffers) {
    for (nb::handle name : names) names_.push_back(nb::borrow(name));
    for (nb::handle buffer : buffers) kinds_.push_back(kind_of(buffer));
  }

  // The arrays in order, or None.
  nb::object match(nb::dict arguments) const {
    if (arguments.size() != names_.size()) return nb::none();
    const nb::object arrays = nb::steal(PyTuple_New(names_.size()));
    if (!arrays.is_valid()) throw nb::python_error();
    for (size_t i = 0; i < names_.size(); ++i) {
      const nb::handle array = PyDict_GetItem(arguments.ptr(), names_[i].ptr());
      if (!array.is_valid() || !kinds_.at(i).describes(array)) return nb::none();
      PyTuple_SET_ITEM(arrays.ptr(), i, array.inc_ref().ptr());
    }
    return arrays;
  }

 private:
  std::vector<nb::object> names_;
  std::vector<numpy::Kind> kinds_;
};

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
      outputs_.push_back({kind_of(output), bytes_of(output)});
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
      const nb::gil_scoped_release released;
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

nb::bytes floats_as_json(nb::handle array, const std::string& isa) {
  WriteFloats* const write = find_isa(isa).write_floats;
  size_t size;
  const auto* values = reinterpret_cast<const float*>(address_of(array, &size));
  const size_t count = nb::cast<size_t>(array.attr("size"));
  if (Py_TYPE(array.ptr()) != numpy::ndarray() || !count || size != count * sizeof(float)) {
    throw std::invalid_argument("it takes an array of float32 that is not empty");
  }
  const numpy::Fields& fields = numpy::fields(array);
  const Scratch scratch((count + 1) * (kTextPerFloat + 2 * fields.rank));
  char *text = scratch.data<char>(), *end;
  {
    std::optional<nb::gil_scoped_release> released;  // taking it back can take longer than a few
    if (count > kFewFloats) released.emplace();
    const DefaultFloatMode mode;
    end = write(values, count, fields.shape, fields.rank, text);
  }
  return nb::bytes(text, end - text);
}

// A context manager. Its scope is one `with` statement.
struct FloatModeScope {
  std::optional<DefaultFloatMode> mode;
};

void concatenate(nb::list parts, nb::handle target) {
  const nb::tuple kept(parts);
  std::vector<std::pair<uintptr_t, size_t>> sources(kept.size());
  size_t room, total = 0;
  auto* to = reinterpret_cast<char*>(address_of(target, &room));
  for (size_t i = 0; i < kept.size(); total += sources[i++].second) {
    sources[i].first = address_of(kept[i], &sources[i].second);
  }
  if (total != room) throw std::invalid_argument("the parts do not fill the target");
  const nb::gil_scoped_release released;
  for (auto [from, size] : sources) to = std::copy_n(reinterpret_cast<const char*>(from), size, to);
}

nb::tuple enqueue(const OpenClDriver& driver, uintptr_t queue, nb::bytes commands, bool watched) {
  const char* data = commands.c_str();
  const size_t size = commands.size();
  void* event = nullptr;
  int status;
  {
    const nb::gil_scoped_release released;
    status = driver.enqueue(reinterpret_cast<void*>(queue), data, size, watched ? &event : nullptr);
  }
  return nb::make_tuple(status, reinterpret_cast<uintptr_t>(event));
}

int wait_for(const OpenClDriver& driver, uintptr_t event, double waited, double spin_limit,
             double limit) {
  const nb::gil_scoped_release released;
  return driver.wait(reinterpret_cast<void*>(event), waited, spin_limit, limit);
}

void translate(const std::exception_ptr& exception, void*) {
  const auto raise = [](const char* type, const auto&... texts) {
    PyErr_SetObject(nb::module_::import_("gemmserve.kernels.backend").attr(type).ptr(),
                    nb::make_tuple(texts...).ptr());
  };
  try {
    std::rethrow_exception(exception);
  } catch (const NotFinite& failure) {
    raise("NotFiniteError", failure.label.c_str());
  } catch (const BadValue& failure) {
    raise("BadValueError", failure.label.c_str(), failure.complaint.c_str());
  } catch (const Stopped&) {
    raise("StoppedError", "the run was stopped");
  }
}

}  // namespace
}  // namespace gemmserve

NB_MODULE(_native, module) {
  using namespace gemmserve;
  nb::set_leak_warnings(false);  // a daemon thread may well hold an executable at exit
  numpy::import();
  nb::register_exception_translator(translate);

  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : available_isas()) names.emplace_back(isa.name);
    return names;
  });
  module.def("floats_as_json", floats_as_json, nb::arg("array"),
             nb::arg("isa") = available_isas().front().name);
  module.def("free_recycled", free_recycled);
  module.def("concatenate", &concatenate);
  module.def("address_of", [](nb::handle array) { return address_of(array); });

  nb::class_<FloatModeScope>(module, "default_float_mode")
      .def(nb::init<>())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, nb::args) { scope.mode.reset(); });

  nb::class_<Memory>(module, "Memory", nb::is_weak_referenceable())
      .def_prop_ro("nbytes", &Memory::size);

  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<size_t>())
      .def("close", &ThreadPool::close, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<OpenClDriver>(module, "OpenClDriver")
      .def(nb::init<const std::vector<uintptr_t>&>())
      .def("enqueue", &enqueue)
      .def("wait", &wait_for);

  nb::class_<Signature>(module, "Signature")
      .def(nb::init<nb::iterable, nb::iterable>())
      .def("match", &Signature::match);

  nb::class_<Executable>(module, "Executable")
      .def(nb::init<std::shared_ptr<ThreadPool>, const std::string&, nb::handle>())
      .def("add_step", &Executable::add_step)
      .def("run",
           [](const Executable& self, nb::handle inputs) { return self.run(inputs, {}, nullptr); })
      .def("run_profiled", &Executable::run_profiled, nb::arg("inputs"),
           nb::arg("stop_byte").none());
}
