// What a step's C++ class sees: the fields of its Python record when it is compiled, and the
// addresses and live sizes of its buffers when it runs. kernels/steps.py defines what each step
// computes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/isa.h"
#include "core/memory.h"
#include "core/pool.h"

namespace gemmserve {

enum class Type { kFloat32, kUint8, kInt8, kInt16, kInt32, kFloat16 };

constexpr size_t size_of(Type type) {
  if (type == Type::kUint8 || type == Type::kInt8) return 1;
  return type == Type::kInt16 || type == Type::kFloat16 ? 2 : 4;
}

using Shape = std::vector<size_t>;

// A number that may follow the live count of an `Extent` of kernels/program.py. A step takes these
// from `Fields` for whatever may shrink, and asks `Run::live` for their values.
struct Length {
  size_t each = 0;    // for a count of 1
  size_t extent = 0;  // 0 for none, whose count is always 1
};

// Where a buffer is during a run. The default is an absent one, whose address is null.
struct Operand {
  size_t base = 0;  // 0: no base, as for constants; then the inputs, the outputs and the arenas
  Length offset;
};

// Reads a step's record. A path names a field, as in "stage.rescale.rule" or "window.size.0".
// Whatever a returned pointer points to lives as long as the program.
class Fields {
 public:
  using Path = const std::string&;

  // False if the path leads to or through None, or names a field that the record lacks.
  virtual bool has(Path path) const = 0;
  virtual int64_t integer(Path path) const = 0;  // also a bool or an enum
  virtual float real(Path path) const = 0;
  virtual std::string text(Path path) const = 0;
  virtual size_t length(Path path) const = 0;  // of a tuple

  // These take a buffer or a NumPy array. Shapes and sizes are those at full capacity.
  virtual Type type(Path path) const = 0;
  virtual Shape shape(Path path) const = 0;
  size_t size(Path path) const { return integer(path + ".size"); }

  // A buffer's number of elements, and the length of one of its axes.
  virtual Length live_size(Path path) const = 0;
  virtual Length live_length(Path path, size_t axis) const = 0;

  // A buffer, which may be a constant or absent.
  virtual Operand operand(Path path) const = 0;

  // A NumPy array's elements, dense and not padded, or null if it is absent.
  template <class T>
  const T* array(Path path) const {
    return static_cast<const T*>(elements(path));
  }

  virtual bool is_constant(Path path) const = 0;
  // What `pack` makes of a constant's elements, shared through the weight cache. Together with the
  // constant and its shape, the bytes of `packing` must decide the result.
  virtual const uint8_t* prepared(Path path, const std::string& packing,
                                  Callback<Memory(const void*)> pack) const = 0;
  // Whether the cache holds such a packing, or has room for it.
  virtual bool has_room(Path path, const std::string& packing, size_t size) const = 0;
  // The raw size of the constants that the program's other steps read.
  virtual size_t other_constants() const = 0;

 protected:
  ~Fields() = default;
  virtual const void* elements(Path path) const = 0;
};

// One run of a program.
struct Run {
  const Threads& threads;
  StopFlag stop;
  const uintptr_t* bases;
  const size_t* counts;  // of each extent
  // Its weights are too many to last in the cache from run to run, and belong to several steps.
  bool exceeds_cache = false;
  Ahead afterwards{};  // then these are the first that the next such step reads

  size_t live(Length length) const { return length.each * counts[length.extent]; }

  template <class T = uint8_t>
  T* at(Operand operand) const {
    return reinterpret_cast<T*>(bases[operand.base] + live(operand.offset));
  }
};

// Thrown by a step, on any thread, to raise NotFiniteError(label).
struct NotFinite {
  std::string label;
};

// The same for BadValueError(label, complaint).
struct BadValue {
  std::string label, complaint;
};

// Constructed from `(const Fields&, const Isa&)`. Many threads may run one step at once.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(const Run& run) const = 0;
  // The prepared weights, if it reads them from their start to their end.
  virtual Ahead constants() const { return {}; }
  // Such as "copy". The instruction set's name is added to it.
  virtual std::string kernel() const = 0;
};

}  // namespace gemmserve
