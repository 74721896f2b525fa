// ByteTable for x86 layers, whose `shuffle(table, index)` looks up only 16 entries, and gives 0 for
// a negative index.
//
// Each row of 16 entries is kept XOR the row before it. An index that falls by 16 from row to row
// reads every row up to its own and then turns negative, so the XOR of all reads is its entry.
#pragma once

namespace gemmserve::GEMMSERVE_LAYER {

class ByteTable {
 public:
  GEMMSERVE_INLINE explicit ByteTable(const uint8_t* entries) {
    GEMMSERVE_UNROLL
    for (size_t row = 0; row < 16; ++row) {
      rows_[row] = repeat16(entries + 16 * row);
      if (row % 8) rows_[row] ^= repeat16(entries + 16 * (row - 1));
    }
  }

  GEMMSERVE_INLINE U8 operator()(U8 x) const {
    U8 index = x & 127, lower{}, upper{};
    GEMMSERVE_UNROLL
    for (size_t row = 0; row < 8; ++row, index -= 16) {
      asm("" : "+v"(index));  // or each row gets a constant of its own, and those spill
      lower ^= shuffle(rows_[row], index);
      upper ^= shuffle(rows_[8 + row], index);
    }
    return x < 128 ? lower : upper;
  }

 private:
  U8 rows_[16];
};

}  // namespace gemmserve::GEMMSERVE_LAYER
