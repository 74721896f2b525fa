#include "products/feed.h"

#include <numeric>

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

template <class T>
int32_t sum_of(const uint8_t* row, size_t depth) {
  const T* values = reinterpret_cast<const T*>(row);
  return std::accumulate(values, values + depth, 0);
}

}  // namespace

Feed::Feed(const Plan& plan, const Rows& rows, Span depth, Block& block)
    : plan_(plan),
      rows_(rows),
      depth_(depth),
      capacity_(plan.fed_rows),
      gathered_(plan.canvas ? plan.canvas->size(capacity_)
                : plan.in_place && plan.kernel.row_step == 1
                    ? 0
                    : capacity_ * plan.row_stride + kVectorBytes),
      runs_(plan.canvas ? rows.geometry->taps() * sizeof(DepthRun) : 0),
      row_sums_(plan.asymmetric ? capacity_ * 4 : 0),
      transposed_(plan.split ? round_up(capacity_, SplitKernel::kBandRows) *
                                   (plan.packing.padded_depth + 1)
                             : 0) {
  block.depth = plan.depth_parts > 1 ? depth.count : plan.packing.padded_depth;
  if (!plan.canvas) return;
  plan.canvas->locate_taps(capacity_, runs_.data<DepthRun>());
  block.runs = runs_.data<DepthRun>();
  block.run_count = rows.geometry->taps();
  block.depth = rows.geometry->channels;
}

void Feed::load(size_t matrix, Span rows) {
  const auto [first, count] = rows;
  const MatrixKernel& kernel = plan_.kernel;
  const size_t depth = plan_.packing.shape.depth, element = size_of(kernel.a);
  matrix_ = matrix;
  first_ = first;
  end_ = first + count;
  loaded_ = gathered_.data();
  stride_ = plan_.row_stride;
  if (plan_.canvas) {
    plan_.canvas->paint(rows_, matrix, first, count, capacity_, gathered_.data());
  } else if (plan_.in_place && (kernel.row_step == 1 || count % kernel.row_step == 0)) {
    stride_ = depth * element;
    loaded_ = rows_.data + (matrix * rows_.count + first) * stride_ + depth_.first * element;
  } else {
    gather(rows_, kernel, depth, depth_, matrix, rows, {gathered_.data(), stride_});
  }
  if (plan_.split) {
    Block block{};
    point(block, first);
    block.rows = count;
    block.depth = plan_.packing.padded_depth;
    plan_.split->transpose(block, transposed());
  }
  if (!plan_.asymmetric) return;
  const auto sum = kernel.a == Operands::kInt16  ? sum_of<int16_t>
                   : kernel.a == Operands::kInt8 ? sum_of<int8_t>
                                                 : sum_of<uint8_t>;
  for (size_t r = 0; r < count; ++r)
    row_sums_.data<int32_t>()[r] = sum(loaded_ + r * stride_, depth);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
