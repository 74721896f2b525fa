// The order in which a block's tiles are the rows of Winograd's products:
//
//   on the right edge │ inner │ on the bottom edge │ on both
//
// Tiles that overhang the output can spare some positions. In this order, those that need any one
// position are neighbours.
#pragma once

#include <numeric>

#include "products/rows.h"

namespace gemmserve::GEMMSERVE_LAYER {

class TileOrder {
 public:
  // Tiles are numbered line by line, in images of `down` × `across`.
  TileOrder(Span tiles, size_t down, size_t across)
      : first_(tiles.first), rows_(tiles.count * sizeof(size_t)) {
    size_t* const rows = rows_.data<size_t>();  // a counting sort: they hold places at first
    size_t next[kPlaces] = {};
    for (size_t i = 0, x = first_ % across, y = first_ / across % down; i < tiles.count; ++i) {
      const bool right = x + 1 == across, bottom = y + 1 == down;
      rows[i] = bottom ? (right ? kBoth : kBottom) : (right ? kRight : kInner);
      ++next[rows[i]];
      x = right ? 0 : x + 1;
      if (right) y = bottom ? 0 : y + 1;
    }
    std::inclusive_scan(next, next + kPlaces, ends_);
    std::exclusive_scan(next, next + kPlaces, next, size_t{0});
    for (size_t i = 0; i < tiles.count; ++i) rows[i] = next[rows[i]]++;
  }

  size_t row_of(size_t tile) const { return rows_.data<size_t>()[tile - first_]; }

  // The rows that are left without the tiles on these edges.
  Span without(bool bottom, bool right) const {
    const size_t first = right ? ends_[kRight] : 0;
    return {first, ends_[bottom ? kInner : right ? kBottom : kBoth] - first};
  }

 private:
  enum Place { kRight, kInner, kBottom, kBoth, kPlaces };

  const size_t first_;
  const Scratch rows_;
  size_t ends_[kPlaces];
};

}  // namespace gemmserve::GEMMSERVE_LAYER
