#include "products/weights.h"

#include <numeric>

#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

// Panels are read side by side, and must not all fall into the same cache sets.
size_t skewed(size_t stride) { return stride % 2048 == 0 ? stride + kCacheLine : stride; }

// `T` is uint8_t for 8-bit weights, and uint32_t for the bits of floats.
template <class T, size_t Group>
struct PanelPacker {
  const Packing& packing;
  const T* weights;  // of one matrix
  uint8_t* packed;
  T flip;

  T* panel(size_t index) const {
    return reinterpret_cast<T*>(packed + index * packing.panel_stride);
  }

  // From [columns, depth], a group at a time.
  void transpose(size_t index, size_t depth) const {
    const size_t width = kLanes, stride = packing.shape.depth;
    const T* from = weights + index * width * stride;
    T* to = panel(index);
    using Word = std::conditional_t<sizeof(T) * Group == 2, uint16_t,
                                    std::conditional_t<sizeof(T) * Group == 4, uint32_t, uint64_t>>;
    const Word flips = flip * (Word(~Word{}) / 0xff);
    for (size_t k = 0; k < depth; k += Group, to += width * Group) {
      for (size_t c = 0; c < width; c += 4) {
        GEMMSERVE_UNROLL
        for (size_t i = c; i < c + 4; ++i) {
          store<Word>(to + i * Group, load<Word>(from + i * stride + k) ^ flips);
        }
      }
    }
  }

  // From [depth, columns], in bands of rows, so that each line that is read is used in full.
  void interleave(size_t begin, size_t end, size_t depth) const {
    constexpr size_t kBand = 8;
    const size_t width = kLanes, stride = packing.shape.columns;
    const T mask = flip;
    for (size_t band = 0; band < depth; band += kBand) {
      const size_t band_end = min(band + kBand, depth);
      for (size_t index = begin; index < end; ++index) {
        for (size_t k = band; k < band_end; k += Group) {
          const T* __restrict from = weights + k * stride + index * width;
          T* __restrict to = panel(index) + k * width;
          for (size_t c = 0; c < width; c += kLanes) {
            for (size_t i = 0; i < kLanes; ++i) {
              GEMMSERVE_UNROLL
              for (size_t g = 0; g < Group; ++g) {
                to[(c + i) * Group + g] = from[g * stride + c + i] ^ mask;
              }
            }
          }
        }
      }
    }
  }

  // From step `first` on, an element at a time, with the padding.
  void finish(size_t index, size_t first) const {
    const WeightShape& shape = packing.shape;
    const size_t width = kLanes;
    const size_t columns = min(width, shape.columns - index * width);
    T* to = panel(index);
    std::memset(to + first * width, 0, (packing.padded_depth - first) * width * sizeof(T));
    for (size_t k = first; k < shape.depth; ++k) {
      for (size_t c = 0, n = index * width; c < columns; ++c, ++n) {
        const T value = weights[shape.transposed ? n * shape.depth + k : k * shape.columns + n];
        to[(k / Group * width + c) * Group + k % Group] = value ^ flip;
      }
    }
  }

  void sum_columns(size_t index) const {
    const size_t width = kLanes, steps = packing.padded_depth / Group;
    int32_t* sums = const_cast<int32_t*>(packing.column_sums(packed)) + index * width;
    for (size_t c = 0; c < width; c += kLanes) {
      const int8_t* from = reinterpret_cast<const int8_t*>(panel(index)) + c * Group;
      I32 totals[Group / 2] = {};  // of each pair of steps
      for (size_t step = 0; step < steps; ++step, from += width * Group) {
        GEMMSERVE_UNROLL
        for (size_t v = 0; v < Group / 2; ++v) {
          totals[v] = dot(totals[v], widen_to_words(from + v * 2 * kLanes), splat<I16>(1));
        }
      }
      int32_t pairs[kLanes][Group / 2];
      std::memcpy(pairs, totals, sizeof pairs);
      for (size_t i = 0; i < kLanes; ++i) {
        sums[c + i] = std::accumulate(pairs[i], pairs[i] + Group / 2, 0);
      }
    }
  }

  void pack(size_t begin, size_t end) const {
    const size_t whole_panels = packing.shape.columns / kLanes;
    const size_t whole_depth = packing.shape.depth / Group * Group;
    if (!packing.shape.transposed) interleave(begin, min(end, whole_panels), whole_depth);
    for (size_t index = begin; index < end; ++index) {
      if (packing.shape.transposed && index < whole_panels) transpose(index, whole_depth);
      finish(index, index < whole_panels ? whole_depth : 0);
      if constexpr (sizeof(T) == 1) sum_columns(index);
    }
  }
};

template <class T, size_t Group>
void pack_panels(const Packing& packing, const void* weights, uint8_t* packed, size_t begin,
                 size_t end) {
  constexpr size_t kPanelsAtOnce = 64;
  const WeightShape& shape = packing.shape;
  while (begin < end) {
    const size_t matrix = begin / packing.panels, first = begin % packing.panels;
    const size_t count = min(min(end - begin, packing.panels - first), kPanelsAtOnce);
    const PanelPacker<T, Group> packer{
        packing, static_cast<const T*>(weights) + matrix * shape.depth * shape.columns,
        packed + matrix * packing.matrix_stride, T(shape.type == Type::kUint8 ? 0x80 : 0)};
    packer.pack(first, first + count);
    begin += count;
  }
}

// A split costs time for each row, column and outlier, which only a fairly large matrix wins back.
// The very widest are not worth the search.
bool may_split(const WeightShape& shape) {
  return shape.type != Type::kFloat32 && shape.depth >= SplitKernel::kDepthForTwos &&
         shape.columns >= 32 && shape.depth <= Outliers::kDeepest && shape.columns <= (1 << 16);
}

// Constant weights start with this, on a cache line of its own.
struct alignas(kCacheLine) Header {
  size_t twos, fours;  // where the outliers of a split begin, or 0
};

Memory pack_whole(const Packing& packing, const void* weights) {
  Memory packed(sizeof(Header) + packing.size());
  *packed.data<Header>() = {};
  packing.pack(weights, packed.data() + sizeof(Header), 0, packing.all_panels());
  return packed;
}

// The panels, then the starts and pairs of each kind of outlier. Empty if there are too many.
Memory pack_split(const SplitKernel& kernel, const WeightShape& shape, const void* weights) {
  constexpr size_t kWeightsPerPair = 25;  // of twos, at the least
  const Packing packing(kernel.twos, shape);
  const Memory panels = pack_whole(packing, weights);
  const size_t panel_weights = shape.depth * kLanes;
  const bool wants_fours = shape.depth >= SplitKernel::kDepthForFours;
  Outliers::Builder twos, fours;
  std::vector<uint8_t> copy;
  for (size_t i = 0; i < packing.all_panels(); ++i) {
    uint8_t* const panel = panels.data() + sizeof(Header) +
                           i / packing.panels * packing.matrix_stride +
                           i % packing.panels * packing.panel_stride;
    if (wants_fours) {
      copy.assign(panel, panel + packing.padded_depth * kLanes);
      kernel.take_outliers(copy.data(), packing.padded_depth, 4, fours);
    }
    kernel.take_outliers(panel, packing.padded_depth, 2, twos);
    const size_t judged = min(i + 16, packing.all_panels());  // a few large panels may come first
    if (twos.pairs.size() * kWeightsPerPair > judged * panel_weights) return {};
  }
  const size_t room = packing.all_panels() * panel_weights * 13 / 10;
  const bool keeps_fours = wants_fours && panels.size() + twos.size() + fours.size() <= room;

  Memory packed(panels.size() + twos.size() + (keeps_fours ? fours.size() : 0));
  std::copy_n(panels.data(), panels.size(), packed.data());
  const auto append = [&](const Outliers::Builder& outliers, size_t at) {
    uint32_t* const pairs = std::copy(outliers.starts.begin(), outliers.starts.end(),
                                      reinterpret_cast<uint32_t*>(packed.data() + at));
    std::copy(outliers.pairs.begin(), outliers.pairs.end(),
              reinterpret_cast<Outliers::Pair*>(pairs));
    return at;
  };
  *packed.data<Header>() = {append(twos, panels.size()),
                            keeps_fours ? append(fours, panels.size() + twos.size()) : 0};
  return packed;
}

}  // namespace

Packing::Packing(const MatrixKernel& kernel, const WeightShape& shape)
    : kernel(&kernel),
      shape(shape),
      padded_depth(round_up(shape.depth, kernel.depth_step)),
      panels(divide_up(shape.columns, kLanes)),
      panel_stride(skewed(padded_depth * kLanes * size_of(shape.type))) {
  const size_t sums_size = shape.type == Type::kFloat32 ? 0 : kLanes * 4;
  matrix_stride = panels * (panel_stride + sums_size);
}

void Packing::pack(const void* weights, uint8_t* packed, size_t begin, size_t end) const {
  const auto pack = shape.type == Type::kFloat32 ? pack_panels<uint32_t, 1>
                    : kernel->group == 2         ? pack_panels<uint8_t, 2>
                    : kernel->group == 4         ? pack_panels<uint8_t, 4>
                                                 : pack_panels<uint8_t, 8>;
  pack(*this, weights, packed, begin, end);
}

Weights::Weights(const Fields& fields, Fields::Path path, const Isa& isa, const WeightShape& shape)
    : packing_(shape.type == Type::kFloat32 ? isa.kernels.floats : isa.kernels.bytes, shape) {
  if (!fields.is_constant(path)) {
    variable_ = fields.operand(path);
    return;
  }
  const std::string name = std::string(isa.name) + " panels of " + std::to_string(shape.matrices) +
                           (shape.transposed ? " transposed" : "");
  const SplitKernel* const split = isa.kernels.split;
  const uint8_t* const prepared = fields.prepared(path, name, [&](const void* weights) {
    Memory packed = split && may_split(shape) ? pack_split(*split, shape, weights) : Memory();
    return packed.size() > 0 ? std::move(packed) : pack_whole(packing_, weights);
  });
  constant_ = prepared + sizeof(Header);
  const Header& header = *reinterpret_cast<const Header*>(prepared);
  if (!header.twos) return;
  split_ = split;
  packing_ = Packing(split->twos, shape);
  const auto outliers_at = [&](size_t offset) {
    const auto* const starts = reinterpret_cast<const uint32_t*>(prepared + offset);
    const uint32_t* const pairs = starts + packing_.all_panels() * kLanes + 1;
    return Outliers{starts, reinterpret_cast<const Outliers::Pair*>(pairs)};
  };
  twos_ = outliers_at(header.twos);
  if (header.fours) fours_ = outliers_at(header.fours);
}

const MatrixKernel& Weights::kernel(size_t rows) const {
  return fours_.starts && rows >= SplitKernel::kRowsForFours ? split_->fours : *packing_.kernel;
}

Weights::Packed::Packed(const Weights& weights, const Run& run)
    : weights(weights), data(weights.constant_), scratch_(data ? 0 : weights.packing_.size()) {
  if (data) return;
  const Packing& packing = weights.packing_;
  data = scratch_.data();
  run.threads.for_ranges(packing.all_panels(), 4, packing.size() / 4,
                         [&](size_t begin, size_t end) {
                           packing.pack(run.at(weights.variable_), scratch_.data(), begin, end);
                         });
}

}  // namespace gemmserve::GEMMSERVE_LAYER
