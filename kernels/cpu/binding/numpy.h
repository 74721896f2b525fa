// The little of NumPy's stable C interface that a quick call needs, so that building needs no
// NumPy.
#pragma once

#include <algorithm>
#include <vector>

#include "binding/binding.h"

namespace gemmserve::numpy {

// How every ndarray starts.
struct Fields {
  PyObject head;
  char* data;
  int rank;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;
};

constexpr int kDense = 0x1, kAligned = 0x100, kWriteable = 0x400;

inline void** api;  // the table of types and functions

inline void import() {
  const nb::object table = nb::module_::import_("numpy._core.multiarray").attr("_ARRAY_API");
  api = static_cast<void**>(nb::cast<nb::capsule>(table).data());
}

inline PyTypeObject* ndarray() { return static_cast<PyTypeObject*>(api[2]); }

inline const Fields& fields(nb::handle array) { return *reinterpret_cast<Fields*>(array.ptr()); }

// A type and a shape.
struct Kind {
  nb::object dtype;
  std::vector<Py_ssize_t> shape;

  // Whether a kernel can read `object` as it is.
  bool describes(nb::handle object) const {
    if (Py_TYPE(object.ptr()) != ndarray()) return false;
    const Fields& array = fields(object);
    return array.dtype == dtype.ptr() && (~array.flags & (kDense | kAligned)) == 0 &&
           std::equal(shape.begin(), shape.end(), array.shape, array.shape + array.rank);
  }

  // An uninitialized array: in memory of its own, or at `data`, which `owner` keeps alive.
  nb::object make(void* data = nullptr, nb::object owner = {}) const {
    using NewFromDescr = PyObject*(PyTypeObject*, PyObject*, int, const Py_ssize_t*,
                                   const Py_ssize_t*, void*, int, PyObject*);
    using SetBaseObject = int(PyObject*, PyObject*);
    // Both take over the reference that they are given.
    const nb::object array = nb::steal(reinterpret_cast<NewFromDescr*>(api[94])(
        ndarray(), dtype.inc_ref().ptr(), shape.size(), shape.data(), nullptr, data,
        data ? kWriteable : 0, nullptr));
    if (!array.is_valid() ||
        (data && reinterpret_cast<SetBaseObject*>(api[282])(array.ptr(), owner.release().ptr()))) {
      throw nb::python_error();
    }
    return array;
  }
};

// Of a Buffer of kernels/buffers.py.
inline Kind kind_of(nb::handle buffer) {
  return {buffer.attr("dtype"), nb::cast<std::vector<Py_ssize_t>>(buffer.attr("shape"))};
}

}  // namespace gemmserve::numpy
