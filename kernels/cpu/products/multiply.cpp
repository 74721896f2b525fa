// Kernels multiply raw values. With a and b as they see them, and za and zb shifted alike,
//
//   Σ(a - za)(b - zb) = Σab - za·Σb - zb·(Σa - depth·za).
#include "products/multiply.h"

#include <numeric>
#include <utility>

#include "products/backlog.h"
#include "products/plan.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

bool is_asymmetric(const Weights& weights, const int32_t* zero_points) {
  return zero_points || weights.packing().shape.type == Type::kUint8;
}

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
        shift_(shift_for(kernel_, rows.type)),
        weight_shift_(packing_.shape.type == Type::kUint8 ? -128 : 0),
        stage_(stage),
        asymmetric_(is_asymmetric(weights.weights, weight_zero_points)),
        capacity_(plan.by_slab ? plan.slab_rows : plan.block_rows),
        sums_(2 * plan.slab_rows * plan.piece_columns * 4),
        gathered_(plan.canvas ? plan.canvas->size(capacity_)
                  : plan.in_place && kernel_.row_step == 1
                      ? 0
                      : capacity_ * plan.row_stride + kVectorBytes),
        notes_(notes_size()),
        fuses_(may_fuse()),
        requantizers_(fuses_ ? plan.strip_columns / Requantizer::kColumns * sizeof(Requantizer)
                             : 0) {
    block_.panel_stride = packing_.panel_stride;
    block_.depth = packing_.padded_depth;
    block_.sole = plan.slab_rows == plan.block_rows;
    if (plan.canvas) {
      plan.canvas->locate_taps(capacity_, notes_.data<DepthRun>());
      block_.runs = notes_.data<DepthRun>();
      block_.run_count = rows.geometry->taps();
      block_.depth = rows.geometry->channels;
    }
    if (kernel_.enter) kernel_.enter();
  }

  ~Multiplier() {
    if (kernel_.leave) kernel_.leave();
  }

  void run(size_t matrix, size_t block, size_t strip) {
    const size_t top = block * plan_.block_rows, bottom = min(top + plan_.block_rows, plan_.rows);
    const size_t left = strip * plan_.strip_columns;
    const size_t right = min(left + plan_.strip_columns, packing_.shape.columns);
    if (const size_t key = matrix * plan_.blocks + block; key != loaded_ && !plan_.by_slab) {
      load_rows(matrix, top, bottom - top);
      loaded_ = key;
    }
    index_ = matrix % packing_.shape.matrices;
    const uint8_t* const weights = weights_.data + index_ * packing_.matrix_stride;
    const size_t piece_size = plan_.piece_columns / kLanes * packing_.panel_stride;
    const size_t pieces = divide_up(right - left, plan_.piece_columns);
    const uint8_t* const first_piece = weights + left / kLanes * packing_.panel_stride;
    column_sums_ = packing_.column_sums(weights);
    if (const size_t key = matrix * plan_.strips + strip; key != prepared_ && fuses_) {
      flush();
      const Sums sums = place(matrix, top, left, right - left);
      fused_ = true;
      for (size_t i = 0; i < pieces && fused_; ++i) {
        fused_ =
            stage_.prepare(sums, i * Requantizer::kColumns, requantizers_.data<Requantizer>()[i]);
      }
      prepared_ = key;
    }

    // Each call of the kernel fetches its share of the next strip, unless it has only one tile of
    // rows, and so no time to spare.
    size_t slabs = divide_up(bottom - top, plan_.slab_rows);
    const size_t share = right < packing_.shape.columns && plan_.block_rows > kernel_.tile_rows
                             ? round_up(piece_size / slabs, kCacheLine)
                             : 0;
    block_.ahead.end = first_piece + pieces * piece_size;
    for (size_t row = top; row < bottom; row += block_.rows, --slabs) {
      // The last two share their rows, or the very last might have too few to run well.
      block_.rows = slabs == 2 ? round_up(divide_up(bottom - row, 2), kernel_.row_step)
                               : min(plan_.slab_rows, bottom - row);
      if (plan_.by_slab) load_rows(matrix, row, block_.rows);
      block_.a = loaded_rows_ + (row - first_loaded_) * block_.a_stride;
      block_.b = first_piece;
      for (size_t i = 0; i < pieces; ++i, block_.b += piece_size) {
        const size_t column = left + i * plan_.piece_columns;
        const Sums sums = place(matrix, row, column, min(plan_.piece_columns, right - column));
        block_.panels = divide_up(sums.columns, kLanes);
        block_.ahead = {block_.ahead.end, block_.ahead.end + share};
        if (!plan_.canvas) stage_.prefetch(sums);
        const Requantizer* const requantizer = requantizers_.data<Requantizer>() + i;
        if (!fused_) {
          multiply_piece(sums, matrix, row, column);
        } else if (kernel_.fusion == Fusion::kRequantizer) {
          multiply_fused(sums, requantizer);
        } else {
          multiply_deferred(sums, requantizer, matrix);
        }
      }
    }
  }

  // Call this after the last task.
  void flush() {
    if (backlog_.rows) backlog_.write_all();
    complete_backlog();
  }

 private:
  bool may_fuse() const {
    if (asymmetric_ || rows_.zero_points || plan_.block_rows <= kernel_.tile_rows) return false;
    if (kernel_.fusion != Fusion::kBacklog) return kernel_.fusion == Fusion::kRequantizer;
    return plan_.slab_rows <= Backlog::kMostRows && packing_.padded_depth >= Backlog::kLeastDepth;
  }

  // A canvas's runs; or else the sums of the rows, and then their transposition for a split.
  size_t notes_size() const {
    const size_t depth = packing_.padded_depth;
    if (plan_.canvas) return rows_.geometry->taps() * sizeof(DepthRun);
    return row_sums_size() +
           (plan_.split ? round_up(capacity_, SplitKernel::kBandRows) * (depth + 1) : 0);
  }
  size_t row_sums_size() const { return asymmetric_ ? round_up(capacity_ * 4, kCacheLine) : 0; }
  int32_t* row_sums() const { return notes_.data<int32_t>(); }
  uint8_t* transposed() const { return notes_.data() + row_sums_size(); }

  void load_rows(size_t matrix, size_t first, size_t count) {
    const size_t depth = packing_.shape.depth;
    first_loaded_ = first;
    loaded_rows_ = gathered_.data();
    block_.a_stride = plan_.row_stride;
    if (plan_.canvas) {
      plan_.canvas->paint(rows_, matrix, first, count, capacity_, gathered_.data());
    } else if (plan_.in_place && (kernel_.row_step == 1 || count % kernel_.row_step == 0)) {
      block_.a_stride = depth * size_of(kernel_.a);
      loaded_rows_ = rows_.data + (matrix * rows_.count + first) * block_.a_stride;
    } else {
      gather(rows_, kernel_, depth, matrix, first, count, gathered_.data(), plan_.row_stride);
    }
    if (plan_.split) {
      block_.a = loaded_rows_;
      block_.rows = count;
      plan_.split->transpose(block_, transposed());
    }
    if (!asymmetric_) return;
    const auto sum = kernel_.a == Operands::kInt16  ? sum_of<int16_t>
                     : kernel_.a == Operands::kInt8 ? sum_of<int8_t>
                                                    : sum_of<uint8_t>;
    for (size_t r = 0; r < count; ++r) {
      row_sums()[r] = sum(loaded_rows_ + r * block_.a_stride, depth);
    }
  }

  // The stage takes the usual term, za·Σb, at no cost.
  Sums place(size_t matrix, size_t row, size_t column, size_t columns) const {
    Sums sums{sums_.data(), plan_.piece_columns * 4, row, block_.rows, column, columns};
    if (!rows_.geometry) {
      sums.row += matrix * rows_.count;
    } else if (!plan_.canvas) {
      sums.column += matrix * packing_.shape.columns;
    }
    if (rows_.type != Type::kFloat32) {
      sums.column_sums = column_sums_ + column;
      sums.zero_point = rows_.zero_point + shift_;
    }
    return sums;
  }

  // Calls `work` on the parts of `sums` that are rows of the output.
  template <class Work>
  void for_each_run(Sums sums, size_t matrix, const Work& work) const {
    if (!plan_.canvas) return work(sums);
    uint8_t* const data = sums.data;
    plan_.canvas->for_each_run(matrix, sums.row, sums.rows,
                               [&](size_t skip, size_t pixel, size_t count) {
                                 sums.data = data + skip * sums.stride;
                                 sums.row = pixel;
                                 sums.rows = count;
                                 work(sums);
                               });
  }

  void multiply_fused(const Sums& sums, const Requantizer* requantizer) {
    Block block = block_;
    block.sums = stage_.bytes(sums);
    block.sums_stride = stage_.columns;
    block.requantizer = requantizer;
    kernel_.multiply(block);
    stage_.complete(sums);
  }

  void multiply_deferred(Sums sums, const Requantizer* requantizer, size_t matrix) {
    if (backlog_.rows && deferred_.data == sums.data) sums.data += plan_.slab_rows * sums.stride;
    Block block = block_;
    block.sums = sums.data;
    block.sums_stride = sums.stride;
    block.backlog = backlog_.rows ? &backlog_ : nullptr;
    kernel_.multiply(block);
    complete_backlog();
    deferred_ = sums;
    deferred_matrix_ = matrix;
    backlog_.requantizer = requantizer;
    backlog_.stride = stage_.columns;
    Backlog::Run* next = backlog_.runs;
    for_each_run(sums, matrix, [&](const Sums& run) {
      *next++ = {run.data, stage_.bytes(run), run.rows};
      backlog_.rows += run.rows;
    });
  }

  void complete_backlog() {
    if (!std::exchange(backlog_.rows, 0)) return;
    for_each_run(deferred_, deferred_matrix_, [&](const Sums& run) { stage_.complete(run); });
  }

  void multiply_piece(Sums sums, size_t matrix, size_t row, size_t column) {
    // The misses of writing a large output are hidden among the multiplications, if the kernel is
    // the one that writes it.
    if (size_of(stage_.output_type) == 4 && kernel_.row_step == 1 && sums.columns % kLanes == 0) {
      sums.stride = stage_.columns * 4;
      sums.data = static_cast<uint8_t*>(stage_.output) + sums.row * sums.stride + sums.column * 4;
    }
    block_.sums = sums.data;
    block_.sums_stride = sums.stride;
    if (plan_.split) {
      Outliers outliers = weights_.weights.outliers();
      outliers.starts += index_ * packing_.panels * kLanes + column;
      plan_.split->multiply(block_, transposed(), outliers);
    } else {
      kernel_.multiply(block_);
    }

    if (rows_.zero_points || asymmetric_) correct(sums, row - first_loaded_);
    for_each_run(sums, matrix, [&](const Sums& run) { stage_.finish(run); });
  }

  // Any other terms need a pass of their own.
  void correct(Sums& sums, size_t loaded_row) const {
    const int32_t shift = shift_, depth = packing_.shape.depth;
    const int32_t* const column_sums = std::exchange(sums.column_sums, nullptr);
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
        const int32_t centred = asymmetric_ ? row_sums()[loaded_row + r] - depth * za : 0;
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
  const int32_t shift_, weight_shift_;
  const Stage& stage_;
  const bool asymmetric_;
  const size_t capacity_;  // in rows
  const Scratch sums_, gathered_, notes_;
  const bool fuses_;            // the kernel may run the output stage
  const Scratch requantizers_;  // one for each piece of the strip
  size_t prepared_ = SIZE_MAX;
  bool fused_ = false;
  Backlog backlog_;
  Sums deferred_{};  // those of the backlog
  size_t deferred_matrix_ = 0;
  const int32_t* column_sums_ = nullptr;  // of the task's matrix
  Block block_{};
  size_t index_ = 0;  // of the task's matrix of weights
  size_t loaded_ = SIZE_MAX, first_loaded_ = 0;
  const uint8_t* loaded_rows_ = nullptr;
};

}  // namespace

void multiply(Pool& pool, const Rows& rows, const Weights::Packed& weights,
              const int32_t* weight_zero_points, const Stage& stage) {
  const Plan plan(pool, rows, weights.weights, is_asymmetric(weights.weights, weight_zero_points));
  const size_t matrix_tasks = plan.blocks * plan.strips,
               band_tasks = plan.blocks * plan.band_strips;
  pool.share(plan.threads, plan.matrices * matrix_tasks, [&](Tasks& tasks) {
    Multiplier multiplier(plan, rows, weights, weight_zero_points, stage);
    for (size_t task; tasks.next(task);) {
      const size_t in_matrix = task % matrix_tasks, in_band = in_matrix % band_tasks;
      const size_t first_strip = in_matrix / band_tasks * plan.band_strips;
      const size_t strips = min(plan.band_strips, plan.strips - first_strip);
      multiplier.run(task / matrix_tasks, in_band / strips, first_strip + in_band % strips);
    }
    multiplier.flush();
  });
}

}  // namespace gemmserve::GEMMSERVE_LAYER
