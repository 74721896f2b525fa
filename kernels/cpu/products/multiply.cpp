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

constexpr size_t kBlockBytes = 256 << 10;  // of gathered rows
constexpr size_t kLargestBlockBytes = 4 << 20;
constexpr size_t kFewestRows = 64;  // over which to spread the cost of fetching weights
constexpr size_t kMostRows = 192;
constexpr size_t kStripColumns = 64;
constexpr size_t kStripSums = 4096;  // a block of few rows takes wider strips, up to this

// The work of one call, and how it is cut up.
struct Plan {
  Plan(Pool& pool, const Rows& rows, const Weights& weights)
      : packing(weights.packing()),
        kernel(weights.kernel(rows.count)),
        split(weights.split(kernel)) {
    const size_t depth = packing.shape.depth, columns = packing.shape.columns;
    const size_t row_size = packing.padded_depth * size_of(kernel.a);
    in_place = !rows.geometry && size_of(kernel.a) == size_of(rows.type) &&
               shift_for(kernel, rows.type) == 0 && depth == packing.padded_depth &&
               kernel.row_step == 1;
    // Rows a few pages apart would evict one another, over and over.
    if (row_size % 1024 == 0 && rows.count > kernel.tile_rows && columns > 256) in_place = false;
    row_stride = in_place ? row_size : spread(row_size);

    const size_t outputs = rows.count * columns;
    const size_t cycles = outputs * depth / kernel.macs_per_cycle + outputs / 4 +
                          streaming_cycles(packing.matrix_stride);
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
  }

  const Packing& packing;
  const MatrixKernel& kernel;
  const SplitKernel* split;
  bool in_place;  // the kernel can read the rows where they are
  size_t row_stride;
  size_t threads;
  size_t blocks, block_rows;
  size_t strips, strip_columns, band_strips;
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
        packing_(plan.packing),
        kernel_(plan.kernel),
        weights_(weights),
        weight_zero_points_(weight_zero_points),
        weight_shift_(packing_.shape.type == Type::kUint8 ? -128 : 0),
        stage_(stage),
        sums_(plan.block_rows * plan.strip_columns * 4),
        gathered_(plan.in_place ? 0 : plan.block_rows * plan.row_stride + kVectorBytes),
        row_sums_(asymmetric() ? plan.block_rows * 4 : 0),
        transposed_(plan.split ? round_up(plan.block_rows, SplitKernel::kBandRows) *
                                     (packing_.padded_depth + 1)
                               : 0) {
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
    const size_t column = strip * plan_.strip_columns;
    Sums sums{sums_.data(), plan_.strip_columns * 4,
              first,        count,
              column,       min(plan_.strip_columns, shape.columns - column)};
    if (rows_.geometry) {
      sums.column += matrix * shape.columns;
    } else {
      sums.row += matrix * rows_.count;
    }
    // The misses of writing a large output are hidden among the multiplications, if the kernel is
    // the one that writes it.
    if (size_of(stage_.output_type) == 4 && kernel_.row_step == 1 &&
        sums.columns % kernel_.panel_columns == 0) {
      sums.stride = stage_.columns * 4;
      sums.data = static_cast<uint8_t*>(stage_.output) + sums.row * sums.stride + sums.column * 4;
    }

    const size_t index = matrix % shape.matrices;
    const uint8_t* weights = weights_.data + index * packing_.matrix_stride;
    block_.b = weights + column / kernel_.panel_columns * packing_.panel_stride;
    block_.panels = divide_up(sums.columns, kernel_.panel_columns);
    block_.sums = sums.data;
    block_.sums_stride = sums.stride;
    if (plan_.split) {
      Outliers outliers = weights_.weights.outliers();
      outliers.starts += index * packing_.panels * kernel_.panel_columns + column;
      plan_.split->multiply(block_, transposed_.data(), outliers);
    } else {
      kernel_.multiply(block_);
    }
    if (shape.type != Type::kFloat32) correct(sums, packing_.column_sums(weights) + column);
    stage_.finish(sums);
  }

 private:
  bool asymmetric() const { return weight_zero_points_ || weight_shift_; }

  void load_block(size_t matrix, size_t first, size_t count) {
    const size_t depth = packing_.shape.depth;
    block_.a = gathered_.data();
    block_.a_stride = plan_.row_stride;
    block_.panel_stride = packing_.panel_stride;
    block_.rows = count;
    block_.depth = packing_.padded_depth;
    if (plan_.in_place) {
      block_.a = rows_.data + (matrix * rows_.count + first) * plan_.row_stride;
    } else {
      gather(rows_, kernel_, depth, matrix, first, count, gathered_.data(), plan_.row_stride);
    }
    if (plan_.split) plan_.split->transpose(block_, transposed_.data());
    if (!asymmetric()) return;
    const auto sum = kernel_.a == Operands::kInt16  ? sum_of<int16_t>
                     : kernel_.a == Operands::kInt8 ? sum_of<int8_t>
                                                    : sum_of<uint8_t>;
    for (size_t r = 0; r < count; ++r) {
      row_sums_.data<int32_t>()[r] = sum(block_.a + r * plan_.row_stride, depth);
    }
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
      uint8_t* at = sums.data + c * 4;
      for (size_t r = 0; r < sums.rows; ++r, at += sums.stride) {
        const int32_t za =
            (rows_.zero_points ? rows_.zero_points[sums.row + r] : rows_.zero_point) + shift;
        const int32_t centred = asymmetric() ? row_sums_.data<int32_t>()[r] - depth * za : 0;
        store(at, load<I32>(at) - za * column_sum - zb * centred);
      }
    }
  }

  const Plan& plan_;
  const Rows& rows_;
  const Packing& packing_;
  const MatrixKernel& kernel_;
  const Weights::Packed& weights_;
  const int32_t* weight_zero_points_;
  const int32_t weight_shift_;
  const Stage& stage_;
  const Scratch sums_, gathered_, row_sums_, transposed_;
  Block block_{};
  size_t loaded_ = SIZE_MAX;
};

}  // namespace

void multiply(Pool& pool, const Rows& rows, const Weights::Packed& weights,
              const int32_t* weight_zero_points, const Stage& stage) {
  const Plan plan(pool, rows, weights.weights);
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
