// What the files of the module share. Only this folder knows of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <optional>

#include "core/isa.h"

namespace gemmserve {

namespace nb = nanobind;

const Isa& find_isa(const std::string& name);

// Valid while the array lives, since NumPy does not move the data of one that is referenced.
inline uintptr_t address_of(nb::handle array, size_t* size = nullptr) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  if (size) *size = view.len;
  const auto address = reinterpret_cast<uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

// The interpreter lock is let go for its scope.
class Unlocked {
 public:
  // The seconds that this thread has waited to get it back, in all.
  static inline thread_local double waited = 0;

  ~Unlocked() {
    const auto start = std::chrono::steady_clock::now();
    released_.reset();
    waited += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::optional<nb::gil_scoped_release> released_{std::in_place};
};

// Each adds the names of its file to the module.
void bind_arrays(nb::module_& module);
void bind_executable(nb::module_& module);
void bind_opencl(nb::module_& module);

}  // namespace gemmserve
