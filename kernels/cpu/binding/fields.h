// How a step's constructor reads its Python record.
#pragma once

#include "binding/binding.h"
#include "core/step.h"

namespace gemmserve {

inline Length to_length(nb::handle pair) {
  return {nb::cast<size_t>(pair[0]), nb::cast<size_t>(pair[1])};
}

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

}  // namespace gemmserve
