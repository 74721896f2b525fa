// What an instruction set brings, and the contract of its matrix kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/memory.h"

namespace gemmserve {

using std::size_t;

// Weights that a later call will read. A kernel may fetch them into the second-level cache.
struct Ahead {
  size_t size() const { return end - next; }
  // For the call that does `count` of so many parts of the work, from `first` on.
  Ahead share(size_t first, size_t count, size_t parts) const {
    return {next + size() * first / parts, next + size() * (first + count) / parts};
  }

  const uint8_t *next, *end;
};

// A stretch of depth, as offsets in bytes into a row of `a` and into a panel.
struct DepthRun {
  size_t a, b;
};

inline constexpr DepthRun kWholeDepth{0, 0};

// sums[rows × columns] = a[rows × depth] · b[depth × columns]
//
// `a` is row-major, and may be a caller's buffer: nothing past a row's `depth` is read. `b` is
// packed in panels that are one vector of sums wide. A panel interleaves `group` steps of depth:
//
//   panel[k / group][column][k % group]
//
// Sums are float32 or int32. Integer sums wrap and never saturate. A float sum takes one fma for
// each term in the order of k, so its bits do not depend on how a product is cut into blocks. It is
// stored as `finished_sum` of simd/vector.h has it.
struct Block {
  const uint8_t* a;
  const uint8_t* b;
  uint8_t* sums;
  size_t a_stride, panel_stride, sums_stride;  // in bytes
  size_t rows;                                 // `a` and `sums` have room for whole row_steps
  size_t panels;
  size_t depth;  // of each run; a multiple of depth_step
  Ahead ahead{};
  bool sole = false;       // no other call reads these panels
  bool cold_sums = false;  // they lie in an output that the first-level cache cannot hold
  const DepthRun* runs = &kWholeDepth;
  size_t run_count = 1;
  // These are null, or of the kernel's SIMD layer. See Fusion.
  const void* requantizer = nullptr;
  void* backlog = nullptr;
  bool resume = false;  // float sums go on from the values that they hold
  // If set, this is added to finished float sums. It has a value for each column of the panels.
  const float* bias = nullptr;
};

// What a kernel can do of the output stage, in blocks of up to four panels.
enum class Fusion {
  kNone,
  kRequantizer,  // given a Requantizer and more than a tile of rows, writes bytes in place of sums
  kBacklog,      // given a Backlog, writes its bytes too
};

// How a kernel wants the elements of `a`. Its `b` is float32, int16 or int8 as its slot says.
enum class Operands {
  kFloat32,
  kUint8,
  kInt8,
  kInt16,  // in the `bytes` slot: uint8 values, widened
};

struct MatrixKernel {
  const char* name;  // operand types and tile, such as "u8s8_6x16"
  void (*multiply)(const Block&);
  Operands a;
  size_t group;
  size_t depth_step;      // a multiple of group
  size_t row_step;        // only a kernel of `bytes` may have more than 1
  size_t tile_rows;       // blocks run best on multiples of this
  size_t macs_per_cycle;  // roughly, to weigh methods and to size tasks
  Fusion fusion = Fusion::kNone;
  // If set, these bracket each thread's calls of `multiply`.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

// The part of some weights that a SplitKernel multiplies separately. Column c has the pairs from
// starts[c] to starts[c + 1].
struct Outliers {
  // Each names a weight in a panel of 8 columns, as 8·k + column.
  struct Pair {
    uint16_t positive, negative;
  };
  static constexpr size_t kDeepest = UINT16_MAX / 8 - 8;

  struct Builder {
    size_t size() const { return (starts.size() + pairs.size()) * 4; }  // in bytes

    std::vector<uint32_t> starts{0};
    std::vector<Pair> pairs;
  };

  Outliers from_column(size_t column) const { return {starts + column, pairs}; }

  const uint32_t* starts;
  const Pair* pairs;
};

// A quicker way with constant weights, if few of them are large. See avx2/split.h.
struct SplitKernel {
  static constexpr size_t kBandRows = 64;
  // From these sizes on, each kernel is worth its extra work. Fitted on Xeons and Zen 3.
  static constexpr size_t kDepthForTwos = 64, kDepthForFours = 1024, kRowsForFours = 128;

  // They read the same panels, through `multiply` below. The second is quicker on many rows.
  MatrixKernel twos, fours;
  // Takes the outliers off a packed panel, and appends them column by column. `meeting` is 2 or 4.
  void (*take_outliers)(uint8_t* panel, size_t depth, size_t meeting, Outliers::Builder& outliers);
  // Writes a block's `a` in depth + 1 bytes for each row of whole bands.
  void (*transpose)(const Block& block, uint8_t* transposed);
  // By fours, unless `of_fours` is empty.
  void (*multiply)(const Block& block, const uint8_t* transposed, const Outliers& of_twos,
                   const Outliers& of_fours);
};

struct MatrixKernels {
  MatrixKernel floats;                 // float32 × float32
  MatrixKernel bytes;                  // 8 bits × int8
  MatrixKernel words;                  // int16 × int16, for Winograd's transformed operands
  const SplitKernel* split = nullptr;  // for constant weights, in place of `bytes`
};

class Fields;
class Step;
struct Isa;

// Returns a new step of the kind that the Python class `kind` describes, or null.
using MakeStep = Step*(const char* kind, const Fields& fields, const Isa& isa);

// Writes floats as JSON's nested lists, and returns the end. Each reads back as the same float,
// also by way of a double. It touches at most kTextPerFloat + 2·rank bytes for each, and for one
// more.
using WriteFloats = char*(const float* values, size_t count, const std::ptrdiff_t* shape, int rank,
                          char* out);
inline constexpr size_t kTextPerFloat = 17;

struct Isa {
  const char* name;
  const MatrixKernels& kernels;
  // Of its SIMD layer
  MakeStep* make_step;
  WriteFloats* write_floats;
};

// Those that were built and that this CPU runs, best first.
const std::vector<Isa>& available_isas();

}  // namespace gemmserve
