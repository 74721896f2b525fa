#include "products/row_loader.h"

#include "steps/lanes.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

template <class T>
void sum_rows(const uint8_t* rows, size_t stride, size_t count, size_t depth, int32_t* sums) {
  const size_t whole = depth / kLanes * kLanes;
  const I32 in_tail = lane_numbers() < int32_t(depth - whole);
  for (size_t r = 0; r < count; ++r) {
    const T* row = reinterpret_cast<const T*>(rows + r * stride);
    I32 sum{};
    for (size_t i = 0; i < whole; i += kLanes) sum += widen(row + i);
    const size_t readable = (count - 1 - r) * stride / sizeof(T) + depth - whole;
    if (whole < depth) sum += widen_first(row + whole, readable) & in_tail;
    sums[r] = fold_lanes(sum, [](I32 a, I32 b) { return a + b; });
  }
}

}  // namespace

RowLoader::RowLoader(const Blocking& blocking, const Rows& rows, Span depth, Block& block)
    : blocking_(blocking),
      rows_(rows),
      depth_(depth),
      capacity_(blocking.loaded_rows),
      gathered_(blocking.padded ? blocking.padded->size(capacity_)
                : blocking.in_place && blocking.kernel.row_step == 1
                    ? 0
                    : capacity_ * blocking.row_stride + kVectorBytes),
      runs_(blocking.padded ? rows.geometry->taps() * sizeof(DepthRun) : 0),
      row_sums_(blocking.asymmetric ? capacity_ * 4 : 0),
      transposed_(blocking.split ? round_up(capacity_, SplitKernel::kBandRows) *
                                       (blocking.packing.padded_depth + 1)
                                 : 0) {
  block.depth = blocking.depth_parts > 1 ? depth.count : blocking.packing.padded_depth;
  if (!blocking.padded) return;
  blocking.padded->locate_taps(capacity_, runs_.data<DepthRun>());
  block.runs = runs_.data<DepthRun>();
  block.run_count = rows.geometry->taps();
  block.depth = rows.geometry->channels;
}

void RowLoader::load(size_t matrix, Span rows) {
  const auto [first, count] = rows;
  const MatrixKernel& kernel = blocking_.kernel;
  const size_t depth = blocking_.packing.shape.depth, element = size_of(kernel.a);
  matrix_ = matrix;
  first_ = first;
  end_ = first + count;
  loaded_ = gathered_.data();
  stride_ = blocking_.row_stride;
  if (blocking_.padded) {
    blocking_.padded->fill(rows_, matrix, first, count, capacity_, gathered_.data());
  } else if (blocking_.in_place && (kernel.row_step == 1 || count % kernel.row_step == 0)) {
    stride_ = depth * element;
    loaded_ = rows_.data + (matrix * rows_.count + first) * stride_ + depth_.first * element;
  } else {
    gather(rows_, kernel, depth, depth_, matrix, rows, {gathered_.data(), stride_});
  }
  if (blocking_.split) {
    Block block{};
    point(block, first);
    block.rows = count;
    block.depth = blocking_.packing.padded_depth;
    blocking_.split->transpose(block, transposed());
  }
  if (!blocking_.asymmetric) return;
  const auto sum = kernel.a == Operands::kInt16  ? sum_rows<int16_t>
                   : kernel.a == Operands::kInt8 ? sum_rows<int8_t>
                                                 : sum_rows<uint8_t>;
  sum(loaded_, stride_, count, depth, row_sums_.data<int32_t>());
}

}  // namespace gemmserve::GEMMSERVE_LAYER
