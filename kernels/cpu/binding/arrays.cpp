// Work on a request's arrays that Python would do too slowly, or only with its lock held.
#include <optional>
#include <stdexcept>

#include "binding/binding.h"
#include "binding/numpy.h"
#include "core/float_mode.h"
#include "core/memory.h"

namespace gemmserve {
namespace {

constexpr size_t kFewFloats = 1 << 14;

// Tells whether keyword arguments are just the arrays that a program takes. In Python that would
// take longer than a small product does.
class Signature {
 public:
  Signature(nb::iterable names, nb::iterable buffers) {
    for (nb::handle name : names) names_.push_back(nb::borrow(name));
    for (nb::handle buffer : buffers) kinds_.push_back(numpy::kind_of(buffer));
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

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::class_<Signature>(module, "Signature")
      .def(nb::init<nb::iterable, nb::iterable>())
      .def("match", &Signature::match);
  module.def("floats_as_json", floats_as_json, nb::arg("array"),
             nb::arg("isa") = available_isas().front().name);
  module.def("concatenate", &concatenate);
  module.def("address_of", [](nb::handle array) { return address_of(array); });
}

}  // namespace gemmserve
