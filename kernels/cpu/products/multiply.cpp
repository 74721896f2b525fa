// A task is a block of rows times a strip of columns. A thread gathers a block once, keeps it in
// its second-level cache, and takes it through strip after strip; each strip's sums go through the
// output stage while they are in the first-level cache.
//
// Kernels multiply raw values. With a and b as they see them, and za and zb shifted alike,
//
//   Σ(a - za)(b - zb) = Σab - za·Σb - zb·(Σa - depth·za).
#include "products/multiply.h"

#include <numeric>

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kBlockBytes = 192 << 10;  // of gathered rows
constexpr size_t kLargestBlockBytes = 4 << 20;
constexpr size_t kFewestRows = 48;  // over which to spread the cost of fetching weights
constexpr size_t kMostRows = 144;
constexpr size_t kStripColumns = 64;
constexpr size_t kStripSums = 4096;  // a block of few rows takes wider strips, up to this
constexpr size_t kPanelBytes = 512;  // of each column, multiplied with all rows before the next

// The work of one call, and how it is cut up.
struct Plan {
  Plan(Pool& pool, const Rows& rows, const Packing& packing) {
    const MatrixKernel& kernel = packing.kernel;
    const size_t depth = packing.shape.depth, columns = packing.shape.columns;
    const size_t row_size = packing.padded_depth * size_of(kernel.a);
    in_place = !rows.geometry && size_of(kernel.a) == size_of(rows.type) &&
               shift_for(kernel, rows.type) == 0 && depth == packing.padded_depth &&
               rows.count % kernel.row_step == 0;
    // An odd number of cache lines spreads the rows over all cache sets.
    row_stride = in_place ? row_size : (divide_up(row_size, kCacheLine) | 1) * kCacheLine;

    const size_t outputs = rows.count * columns;
    const size_t cycles =
        outputs * depth / kernel.macs_per_cycle + outputs / 4 + packing.matrix_stride / 16;
    threads = pool.threads_for(rows.matrices * cycles);

    size_t most = clamp(kBlockBytes / row_size, kFewestRows, kMostRows);
    most = clamp(kLargestBlockBytes / row_size, size_t{1}, most);
    blocks = divide_up(rows.count, most);
    const size_t wanted = threads == 1 ? 1 : divide_up(3 * threads, rows.matrices);
    blocks = max(blocks, divide_up(wanted, divide_up(columns, kStripColumns)));
    block_rows = round_up(divide_up(rows.count, blocks), kernel.tile_rows);
    block_rows = min(block_rows, round_up(rows.count, kernel.row_step));
    blocks = divide_up(rows.count, block_rows);

    const size_t widest = min(kStripSums / block_rows, columns * blocks / wanted);
    strip_columns = max(widest / kStripColumns, size_t{1}) * kStripColumns;
    strip_columns = min(strip_columns, packing.panels * kernel.panel_columns);
    strips = divide_up(columns, strip_columns);

    // Neighbouring tasks go to one thread. Bands of strips make its share of the output about as
    // square, in bytes read, as it can be.
    const double aspect = double(packing.matrix_stride) / (rows.count * row_size);
    const size_t bands = std::lround(std::sqrt(aspect * threads / rows.matrices));
    band_strips = divide_up(strips, clamp(bands, size_t{1}, threads));

    depth_block = block_rows > kernel.tile_rows ? kPanelBytes * 2 / size_of(packing.shape.type)
                                                : packing.padded_depth;
    depth_block =
        round_up(divide_up(packing.padded_depth, divide_up(packing.padded_depth, depth_block)),
                 kernel.depth_step);
  }

  bool in_place;  // the kernel can read the rows where they are
  size_t row_stride;
  size_t threads;
  size_t blocks, block_rows;
  size_t strips, strip_columns, band_strips;
  size_t depth_block;
};

template <class T>
int32_t sum_of(const uint8_t* row, size_t depth) {
  const T* values = reinterpret_cast<const T*>(row);
  return std::accumulate(values, values + depth, 0);
}

// One thread's part.
class Multiplier {
 public:
  Multiplier(const Plan& plan, const Rows& rows, const Weights::Packed& weights,
             const int32_t* weight_zero_points, const Stage& stage)
      : plan_(plan),
        rows_(rows),
        packing_(weights.packing),
        kernel_(packing_.kernel),
        weights_(weights.data),
        weight_zero_points_(weight_zero_points),
        weight_shift_(packing_.shape.type == Type::kUint8 ? -128 : 0),
        stage_(stage),
        sums_size_(plan.block_rows * plan.strip_columns * 4),
        row_sums_size_(round_up(plan.block_rows * 4, kCacheLine)),
        scratch_(round_up(sums_size_, kCacheLine) + row_sums_size_ +
                 (plan.in_place ? 0 : plan.block_rows * plan.row_stride + kVectorBytes)) {
    if (kernel_.enter) kernel_.enter();
  }

  ~Multiplier() {
    if (kernel_.leave) kernel_.leave();
  }

  void run(size_t matrix, size_t block, size_t strip) {
    const size_t first = block * plan_.block_rows;
    const size_t count = min(plan_.block_rows, rows_.count - first);
    if (const size_t key = matrix * plan_.blocks + block; key != loaded_) {
      load_block(matrix, first, count);
      loaded_ = key;
    }
    const WeightShape& shape = packing_.shape;
    const uint8_t* weights = weights_ + matrix % shape.matrices * packing_.matrix_stride;
    const size_t column = strip * plan_.strip_columns;
    Sums sums{scratch_.data(), plan_.strip_columns * 4,
              first,           count,
              column,          min(plan_.strip_columns, shape.columns - column)};
    if (rows_.geometry) {
      sums.column += matrix * shape.columns;
    } else {
      sums.row += matrix * rows_.count;
    }

    const uint8_t* panels = weights + column / kernel_.panel_columns * packing_.panel_stride;
    for (size_t k = 0; k < packing_.padded_depth; k += plan_.depth_block) {
      kernel_.multiply({block_ + k * size_of(kernel_.a),
                        panels + k * kernel_.panel_columns * size_of(shape.type), scratch_.data(),
                        plan_.row_stride, packing_.panel_stride, sums.stride, count,
                        divide_up(sums.columns, kernel_.panel_columns),
                        min(plan_.depth_block, packing_.padded_depth - k), k > 0});
    }
    if (shape.type != Type::kFloat32) correct(sums, packing_.column_sums(weights) + column);
    stage_.finish(sums);
  }

 private:
  int32_t* row_sums() const {
    return reinterpret_cast<int32_t*>(scratch_.data() + round_up(sums_size_, kCacheLine));
  }

  bool asymmetric() const { return weight_zero_points_ || weight_shift_; }

  void load_block(size_t matrix, size_t first, size_t count) {
    const size_t depth = packing_.shape.depth;
    if (plan_.in_place) {
      block_ = rows_.data + (matrix * rows_.count + first) * plan_.row_stride;
    } else {
      uint8_t* block = reinterpret_cast<uint8_t*>(row_sums()) + row_sums_size_;
      gather(rows_, kernel_, depth, matrix, first, count, block, plan_.row_stride);
      block_ = block;
    }
    if (!asymmetric()) return;
    const auto sum = kernel_.a == Operands::kInt16  ? sum_of<int16_t>
                     : kernel_.a == Operands::kInt8 ? sum_of<int8_t>
                                                    : sum_of<uint8_t>;
    for (size_t r = 0; r < count; ++r) row_sums()[r] = sum(block_ + r * plan_.row_stride, depth);
  }

  // The stage takes the usual term, za·Σb, at no cost. The others need a pass of their own.
  void correct(Sums& sums, const int32_t* column_sums) const {
    const int32_t shift = shift_for(kernel_, rows_.type), depth = packing_.shape.depth;
    if (!rows_.zero_points && !asymmetric()) {
      sums.column_sums = column_sums;
      sums.zero_point = rows_.zero_point + shift;
      return;
    }
    for (size_t c = 0; c < sums.columns; c += kLanes) {
      const I32 column_sum = load<I32>(column_sums + c);
      I32 zb = splat<I32>(weight_shift_);
      if (weight_zero_points_) {
        zb += load_first<I32>(weight_zero_points_ + sums.column + c, (sums.columns - c) * 4);
      }
      uint8_t* at = scratch_.data() + c * 4;
      for (size_t r = 0; r < sums.rows; ++r, at += sums.stride) {
        const int32_t za =
            (rows_.zero_points ? rows_.zero_points[sums.row + r] : rows_.zero_point) + shift;
        const int32_t centred = asymmetric() ? row_sums()[r] - depth * za : 0;
        store(at, load<I32>(at) - za * column_sum - zb * centred);
      }
    }
  }

  const Plan& plan_;
  const Rows& rows_;
  const Packing& packing_;
  const MatrixKernel& kernel_;
  const uint8_t* weights_;
  const int32_t* weight_zero_points_;
  const int32_t weight_shift_;
  const Stage& stage_;
  const size_t sums_size_, row_sums_size_;
  const Scratch scratch_;  // the sums, the rows' sums, the gathered rows
  const uint8_t* block_ = nullptr;
  size_t loaded_ = SIZE_MAX;
};

}  // namespace

void multiply(Pool& pool, const Rows& rows, const Weights::Packed& weights,
              const int32_t* weight_zero_points, const Stage& stage) {
  const Plan plan(pool, rows, weights.packing);
  const size_t matrix_tasks = plan.blocks * plan.strips,
               band_tasks = plan.blocks * plan.band_strips;
  pool.share(plan.threads, rows.matrices * matrix_tasks, [&](Tasks& tasks) {
    Multiplier multiplier(plan, rows, weights, weight_zero_points, stage);
    for (size_t task; tasks.next(task);) {
      const size_t in_matrix = task % matrix_tasks, in_band = in_matrix % band_tasks;
      const size_t first_strip = in_matrix / band_tasks * plan.band_strips;
      const size_t strips = min(plan.band_strips, plan.strips - first_strip);
      multiplier.run(task / matrix_tasks, in_band / strips, first_strip + in_band % strips);
    }
  });
}

}  // namespace gemmserve::GEMMSERVE_LAYER
