#include "products/blocking.h"

#include <cmath>

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

constexpr size_t kLargestBlockBytes = 4 << 20;  // of gathered rows
constexpr size_t kFewestRows = 64;              // over which to spread the cost of fetching weights
constexpr size_t kMostRows = 192;
constexpr size_t kStripBytes = 128 << 10;  // of weights
constexpr size_t kResidentRows = 512;      // repay waiting for weights that then stay in the cache
constexpr size_t kSlabRows = 24;
constexpr size_t kLoadedBytes = 16 << 10;  // of rows that go straight on from the first-level cache
constexpr size_t kPartDepth = 768;
constexpr size_t kTasksPerThread = 3;
constexpr size_t kPieceColumns = 64;
constexpr size_t kPieceSums = 1024;  // a single tile of rows takes wider pieces, up to this

}  // namespace

Blocking::Blocking(const Threads& available, const Rows& input, const Weights& weights,
                   bool weight_zero_points)
    : packing(weights.packing()),
      kernel(weights.kernel(input.count)),
      split(weights.split()),
      by_fours(split && &kernel == &split->fours),
      asymmetric(weight_zero_points || packing.shape.type == Type::kUint8),
      matrices(input.matrices),
      rows(input.count) {
  const size_t depth = packing.shape.depth, columns = packing.shape.columns;
  const bool in_parts = input.type == Type::kFloat32 && !input.geometry && rows > kFewestRows &&
                        sums_fit_output(columns) && depth > 2 * kPartDepth;
  part_depth = in_parts ? round_up(divide_up(depth, divide_up(depth, kPartDepth)), kLanes) : depth;
  depth_parts = divide_up(depth, part_depth);
  size_t row_size = round_up(part_depth, kernel.depth_step) * size_of(kernel.a);
  row_stride = spread(input.geometry ? max(row_size, room_for_patch(input, kernel)) : row_size);
  if (input.geometry && matrices == 1 && !asymmetric &&
      PaddedImage::suits(*input.geometry, kernel)) {
    padded.emplace(*input.geometry);
    matrices = input.geometry->images;
    rows = padded->rows();
    row_stride = padded->row_stride();
    row_size = padded->planes() * row_stride;
  }
  in_place = !input.geometry && size_of(kernel.a) == size_of(input.type) &&
             shift_for(kernel, input.type) == 0 && depth == packing.padded_depth;
  // Rows a few pages apart would evict one another, over and over.
  if (depth * size_of(kernel.a) % 1024 == 0 && rows > kernel.tile_rows &&
      columns > 4 * kPieceColumns) {
    in_place = false;
  }
  // A load across two cache lines costs as much as two.
  if (reinterpret_cast<uintptr_t>(input.data) % kernel.depth_step && columns > kPieceColumns) {
    in_place = false;
  }

  const size_t outputs = rows * columns;
  const size_t cycles = outputs * depth / kernel.macs_per_cycle + outputs / 4 +
                        streaming_cycles(packing.matrix_stride);
  threads = available.count_for(matrices * cycles);
  const size_t wanted_tasks = threads == 1 ? 1 : divide_up(kTasksPerThread * threads, matrices);
  cut_rows(row_size, wanted_tasks);
  cut_columns(wanted_tasks);
  const size_t loaded_slabs = max<size_t>(kLoadedBytes / (slab_rows * row_stride), 1);
  loaded_rows = strips == 1 && !padded ? min(loaded_slabs * slab_rows, block_rows) : block_rows;

  // Neighbouring tasks go to one thread. Bands of strips make its share of the output about as
  // square, in bytes read, as it can be.
  band_strips = strips;
  if (threads == 1) return;
  const double aspect = double(packing.matrix_stride) / (rows * row_size);
  const size_t bands = std::lround(std::sqrt(aspect * threads / matrices));
  band_strips = divide_up(strips, clamp(bands, size_t{1}, threads));
}

Blocking::Task Blocking::task(size_t number) const {
  const size_t in_matrix = number % (blocks * strips), in_band = in_matrix % (blocks * band_strips);
  const size_t first_strip = in_matrix / (blocks * band_strips) * band_strips;
  const size_t width = min(band_strips, strips - first_strip);
  return {number / (blocks * strips), in_band / width, first_strip + in_band % width};
}

Span Blocking::part(size_t number) const {
  return {number * part_depth, min(part_depth, packing.shape.depth - number * part_depth)};
}

bool Blocking::sums_fit_output(size_t columns) const {
  return kernel.row_step == 1 && columns % kLanes == 0;  // it writes whole steps and vectors
}

Ahead Blocking::strip_of(const uint8_t* weights, size_t matrix, size_t strip) const {
  const size_t panels = strip_columns / kLanes, first = strip * panels;
  const uint8_t* const start = weights + matrix % packing.shape.matrices * packing.matrix_stride;
  return {start + first * packing.panel_stride,
          start + min(first + panels, packing.panels) * packing.panel_stride};
}

void Blocking::cut_rows(size_t row_size, size_t wanted_tasks) {
  const size_t block_bytes = second_level_cache() * 3 / 8;
  // A split's block is also its slab, so it is small unless the weights are costly to meet again.
  const bool costly = by_fours || packing.matrix_stride > second_level_cache() / 2;
  const size_t most_rows = !split ? 4 * kMostRows : costly ? kMostRows : SplitKernel::kBandRows;
  size_t most = clamp(block_bytes / row_size, kFewestRows, most_rows);
  most = clamp(kLargestBlockBytes / row_size, size_t{1}, most);
  // Weights that make one strip are cheaper for every thread to read than rows are to gather twice.
  const size_t pieces =
      packing.matrix_stride <= kStripBytes && rows >= wanted_tasks * kernel.tile_rows
          ? 1
          : divide_up(packing.shape.columns, kPieceColumns);
  blocks = max(divide_up(rows, most), divide_up(wanted_tasks, pieces));
  block_rows = round_up(divide_up(rows, blocks), kernel.tile_rows);
  block_rows = min(block_rows, round_up(rows, kernel.row_step));
  blocks = divide_up(rows, block_rows);
  slab_rows = split ? block_rows : min(block_rows, round_up(kSlabRows, kernel.tile_rows));
}

void Blocking::cut_columns(size_t wanted_tasks) {
  const size_t columns = packing.shape.columns, pieces = divide_up(columns, kPieceColumns);
  size_t strip_pieces = 1;
  const bool one_tile = block_rows <= kernel.tile_rows;
  const size_t fitting = max(kStripBytes, room_to_fetch()) * kLanes * depth_parts /
                         (packing.panel_stride * kPieceColumns);
  if (one_tile) {
    // In pairs, since the widest tiles span two.
    strip_pieces = min(kPieceSums / (block_rows * kPieceColumns), round_up(fitting + 1, 2));
  } else if (slab_rows < block_rows) {
    const bool resident = rows >= kResidentRows &&
                          packing.matrix_stride <= second_level_cache() * 5 / 8 &&
                          blocks >= wanted_tasks;
    strip_pieces = resident ? pieces : fitting;
  }
  strip_pieces = clamp(min(strip_pieces, pieces * blocks / wanted_tasks), size_t{1}, pieces);
  strips = divide_up(pieces, strip_pieces);
  strip_columns = strip_pieces * kPieceColumns;
  piece_columns = one_tile ? strip_columns : kPieceColumns;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
