// The module gemmserve.kernels.cpu._native.
#include <optional>
#include <stdexcept>

#include "binding/binding.h"
#include "binding/numpy.h"
#include "core/float_mode.h"
#include "core/step.h"

namespace gemmserve {
namespace {

// A context manager. Its scope is one `with` statement.
struct FloatModeScope {
  std::optional<DefaultFloatMode> mode;
};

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

const Isa& find_isa(const std::string& name) {
  for (const Isa& isa : available_isas()) {
    if (name == isa.name) return isa;
  }
  throw std::invalid_argument("no instruction set " + name);
}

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
  module.def("free_recycled", free_recycled);
  module.def("lock_waits", [] { return Unlocked::waited; });

  nb::class_<FloatModeScope>(module, "default_float_mode")
      .def(nb::init<>())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, nb::args) { scope.mode.reset(); });

  nb::class_<Memory>(module, "Memory", nb::is_weak_referenceable())
      .def_prop_ro("nbytes", &Memory::size);

  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<size_t>())
      .def("close", &ThreadPool::close, nb::call_guard<nb::gil_scoped_release>());

  bind_arrays(module);
  bind_executable(module);
  bind_opencl(module);
}
