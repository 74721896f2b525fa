// Kernels multiply raw values. With a and b as they see them, and za and zb shifted alike,
//
//   Σ(a - za)(b - zb) = Σab - za·Σb - zb·(Σa - depth·za).
#include "products/multiply.h"

#include <utility>

#include "products/backlog.h"
#include "products/row_loader.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kWarmOutputBytes = 32 << 10;  // fit the first-level cache

// One thread's part.
class Multiplier {
 public:
  Multiplier(const Blocking& blocking, const Rows& rows, const Weights::Packed& weights,
             const int32_t* weight_zero_points, const Stage& stage, Span depth, StopFlag stop)
      : blocking_(blocking),
        rows_(rows),
        packing_(blocking.packing),
        kernel_(blocking.kernel),
        weights_(weights),
        weight_zero_points_(weight_zero_points),
        shift_(shift_for(kernel_, rows.type)),
        stage_(stage),
        depth_(depth),
        stop_(stop),
        loader_(blocking, rows, depth, block_),
        sums_(2 * blocking.slab_rows * blocking.piece_columns * 4),
        fuses_(may_fuse()),
        requantizers_(fuses_ ? blocking.strip_columns / Requantizer::kColumns * sizeof(Requantizer)
                             : 0),
        backlog_(stage) {
    block_.panel_stride = packing_.panel_stride;
    block_.sole = blocking.slab_rows == blocking.block_rows;
    block_.resume = depth.first > 0;
    if (kernel_.enter) kernel_.enter();
  }

  ~Multiplier() {
    if (kernel_.leave) kernel_.leave();
  }

  // Fetches `ahead` meanwhile.
  void run(const Blocking::Task& task, Ahead ahead) {
    const auto [matrix, block, strip] = task;
    const size_t top = block * blocking_.block_rows,
                 bottom = min(top + blocking_.block_rows, blocking_.rows);
    const size_t left = strip * blocking_.strip_columns;
    const size_t right = min(left + blocking_.strip_columns, packing_.shape.columns);
    matrix_ = matrix;
    index_ = matrix % packing_.shape.matrices;
    column_sums_ = packing_.column_sums(weights_.data + index_ * packing_.matrix_stride);
    if (const size_t key = matrix * blocking_.strips + strip; key != prepared_ && fuses_) {
      prepare(place(top, left, right - left));
      prepared_ = key;
    }

    const size_t piece_size = blocking_.piece_columns / kLanes * packing_.panel_stride;
    const uint8_t* const panels =
        blocking_.strip_of(weights_.data, matrix, strip).next + depth_.first * kLanes * 4;
    size_t slabs = divide_up(bottom - top, blocking_.slab_rows);
    const size_t calls = slabs * divide_up(right - left, blocking_.piece_columns);
    for (size_t row = top, call = 0; row < bottom; row += block_.rows, --slabs) {
      stop_.check();
      // The last two share their rows, or the very last might have too few to run well.
      block_.rows = slabs == 2 ? round_up(divide_up(bottom - row, 2), kernel_.row_step)
                               : min(blocking_.slab_rows, bottom - row);
      if (!loader_.holds(matrix, {row, block_.rows})) {
        loader_.load(matrix, {row, min(blocking_.loaded_rows, bottom - row)});
      }
      loader_.point(block_, row);
      block_.b = panels;
      const Requantizer* requantizer = requantizers_.data<Requantizer>();
      for (size_t column = left; column < right; column += blocking_.piece_columns) {
        const Sums sums = place(row, column, min(blocking_.piece_columns, right - column));
        block_.panels = divide_up(sums.columns, kLanes);
        block_.ahead = ahead.share(call++, 1, calls);
        if (!blocking_.padded) stage_.prefetch(sums);
        if (!fused_) {
          multiply_plainly(sums, row, column);
        } else if (kernel_.fusion == Fusion::kRequantizer) {
          multiply_fused(sums, *requantizer++);
        } else {
          multiply_deferred(sums, *requantizer++);
        }
        block_.b += piece_size;
      }
    }
  }

  // Call this after the last task.
  void flush() { backlog_.finish(); }

 private:
  bool may_fuse() const {
    if (blocking_.asymmetric || rows_.zero_points) return false;
    if (blocking_.block_rows <= kernel_.tile_rows) return false;
    if (kernel_.fusion != Fusion::kBacklog) return kernel_.fusion == Fusion::kRequantizer;
    // The last call's sums have nothing to hide behind.
    const size_t pieces = divide_up(packing_.shape.columns, blocking_.piece_columns);
    return blocking_.slab_rows <= Backlog::kMostRows &&
           blocking_.rows * pieces > 2 * blocking_.slab_rows;
  }

  void prepare(const Sums& strip) {
    flush();
    Requantizer* requantizer = requantizers_.data<Requantizer>();
    fused_ = true;
    for (size_t first = 0; first < strip.columns && fused_; first += Requantizer::kColumns) {
      fused_ = stage_.prepare(strip, first, *requantizer++);
    }
  }

  // The stage takes the usual term, za·Σb, at no cost.
  Sums place(size_t row, size_t column, size_t columns) const {
    Sums sums{sums_.data(), blocking_.piece_columns * 4, row, block_.rows, column, columns};
    if (!rows_.geometry) {
      sums.row += matrix_ * rows_.count;
    } else if (!blocking_.padded) {
      sums.column += matrix_ * packing_.shape.columns;
    }
    if (rows_.type != Type::kFloat32) {
      sums.column_sums = column_sums_ + column;
      sums.zero_point = rows_.zero_point + shift_;
    }
    return sums;
  }

  // Calls `work` on the parts of `sums` that are rows of the output.
  template <class Work>
  void for_each_run(Sums sums, const Work& work) const {
    if (!blocking_.padded) return work(sums);
    uint8_t* const data = sums.data;
    blocking_.padded->for_each_run(matrix_, sums.row, sums.rows,
                                   [&](size_t skip, size_t pixel, size_t count) {
                                     sums.data = data + skip * sums.stride;
                                     sums.row = pixel;
                                     sums.rows = count;
                                     work(sums);
                                   });
  }

  // The kernel requantizes the sums in its registers.
  void multiply_fused(const Sums& sums, const Requantizer& requantizer) {
    const Strided bytes = stage_.bytes(sums);
    block_.sums = bytes.data;
    block_.sums_stride = bytes.stride;
    block_.requantizer = &requantizer;
    kernel_.multiply(block_);
    block_.requantizer = nullptr;
    stage_.complete(sums);
  }

  // The kernel's next call requantizes the sums, and leaves its own in the other half of `sums_`.
  void multiply_deferred(Sums sums, const Requantizer& requantizer) {
    if ((second_half_ = !second_half_)) sums.data += blocking_.slab_rows * sums.stride;
    block_.sums = sums.data;
    block_.sums_stride = sums.stride;
    block_.backlog = backlog_.rows() ? &backlog_ : nullptr;
    kernel_.multiply(block_);
    block_.backlog = nullptr;
    backlog_.finish();
    for_each_run(sums, [&](const Sums& run) { backlog_.add(run, requantizer); });
  }

  void multiply_plainly(Sums sums, size_t row, size_t column) {
    // The misses of writing a large output are hidden among the multiplications, if the kernel is
    // the one that writes it. Sums also wait there between depth_parts.
    if (size_of(stage_.output_type) == 4 && blocking_.sums_fit_output(sums.columns)) {
      sums.stride = stage_.columns * 4;
      sums.data = static_cast<uint8_t*>(stage_.output) + sums.row * sums.stride + sums.column * 4;
      block_.cold_sums = blocking_.rows * sums.stride > kWarmOutputBytes;
    }
    block_.sums = sums.data;
    block_.sums_stride = sums.stride;
    if (blocking_.split) {
      const Weights& all = weights_.weights;
      const size_t first = index_ * packing_.panels * kLanes + column;
      blocking_.split->multiply(block_, loader_.transposed(), all.outliers_of_twos(first),
                                blocking_.by_fours ? all.outliers_of_fours(first) : Outliers{});
    } else {
      kernel_.multiply(block_);
    }

    if (depth_.first + depth_.count < packing_.shape.depth) return;
    if (rows_.zero_points || blocking_.asymmetric) correct(sums, row);
    for_each_run(sums, [&](const Sums& run) { stage_.finish(run); });
  }

  // Any other terms need a pass of their own.
  void correct(Sums& sums, size_t row) const {
    const int32_t shift = shift_, depth = packing_.shape.depth, usual = rows_.zero_point + shift;
    const int32_t* const own = rows_.zero_points ? rows_.zero_points + sums.row : nullptr;
    const int32_t* const row_sums = blocking_.asymmetric ? loader_.sums_from(row) : nullptr;
    const int32_t* const column_sums = own ? std::exchange(sums.column_sums, nullptr) : nullptr;
    const size_t rows = sums.rows, stride = sums.stride;
    for (size_t c = 0; c < sums.columns; c += kLanes) {
      const I32 column_sum = own ? load<I32>(column_sums + c) : I32{};
      I32 zb = splat<I32>(packing_.shape.type == Type::kUint8 ? -128 : 0);
      if (weight_zero_points_) {
        zb += load_first<I32>(weight_zero_points_ + sums.column + c, (sums.columns - c) * 4);
      }
      uint8_t* at = sums.data + c * 4;
      for (size_t r = 0; r < rows; ++r, at += stride) {
        const int32_t za = own ? own[r] + shift : usual;
        I32 sum = load<I32>(at);
        if (own) sum -= za * column_sum;
        if (row_sums) sum -= zb * (row_sums[r] - depth * za);
        store(at, sum);
      }
    }
  }

  const Blocking& blocking_;
  const Rows& rows_;
  const Packing& packing_;
  const MatrixKernel& kernel_;
  const Weights::Packed& weights_;
  const int32_t* weight_zero_points_;
  const int32_t shift_;
  const Stage& stage_;
  const Span depth_;
  const StopFlag stop_;
  Block block_{};
  RowLoader loader_;
  const Scratch sums_;
  const bool fuses_;            // the kernel may run the output stage
  const Scratch requantizers_;  // one for each piece of the strip
  bool fused_ = false;          // it does, on this strip
  bool second_half_ = false;
  Backlog backlog_;
  size_t prepared_ = SIZE_MAX;            // the strip
  size_t matrix_ = 0, index_ = 0;         // of the task's rows, and of its weights
  const int32_t* column_sums_ = nullptr;  // of those weights
};

}  // namespace

void multiply(const Run& run, const Rows& rows, const Weights::Packed& weights,
              const int32_t* weight_zero_points, const Stage& stage) {
  const Blocking blocking(run.threads, rows, weights.weights, weight_zero_points != nullptr);
  const bool backwards =
      blocking.blocks == 1 && !run.exceeds_cache && turns_back(blocking.packing.size());
  // A single tile of rows has no time to spare for fetching.
  const bool fetches = blocking.block_rows > blocking.kernel.tile_rows && blocking.depth_parts == 1;
  const auto after = [&](size_t number, const Blocking::Task& task) {
    const size_t strip = backwards ? task.strip - 1 : task.strip + 1;  // may wrap
    if (strip < blocking.strips) return blocking.strip_of(weights.data, task.matrix, strip);
    return blocking.threads == 1 && number + 1 == blocking.tasks() ? run.afterwards : Ahead{};
  };
  for (size_t part = 0; part < blocking.depth_parts; ++part) {
    run.threads.share(blocking.threads, blocking.tasks(), [&](Tasks& tasks) {
      Multiplier multiplier(blocking, rows, weights, weight_zero_points, stage, blocking.part(part),
                            run.stop);
      for (size_t number; tasks.next(number, backwards);) {
        const Blocking::Task task = blocking.task(number);
        multiplier.run(task, fetches ? after(number, task) : Ahead{});
      }
      multiplier.flush();
    });
  }
}

}  // namespace gemmserve::GEMMSERVE_LAYER
