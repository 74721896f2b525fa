// The outliers' share of a product (see split.h), on bands of transposed rows.
#include "avx2/split.h"
#include "core/memory.h"
#include "simd.h"

namespace gemmserve::avx2 {
namespace {

constexpr size_t kVectorRows = 16;    // in a vector of 16-bit totals
constexpr size_t kPairsAtOnce = 128;  // whose total fits 16 bits

using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using PanelTotals = __m256i[kLanes];  // a vector of rows for each column

// Interleaves the elements of `Side` vectors, within each of their halves.
template <class Element, size_t Side>
GEMMSERVE_INLINE void interleave_halves(__m256i (&rows)[Side]) {
  constexpr bool kBytes = sizeof(Element) == 1;
  GEMMSERVE_UNROLL
  for (size_t round = 1; round < Side; round *= 2) {
    __m256i mixed[Side];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Side / 2; ++i) {
      const __m256i x = rows[i], y = rows[i + Side / 2];
      mixed[2 * i] = kBytes ? _mm256_unpacklo_epi8(x, y) : _mm256_unpacklo_epi16(x, y);
      mixed[2 * i + 1] = kBytes ? _mm256_unpackhi_epi8(x, y) : _mm256_unpackhi_epi16(x, y);
    }
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Side; ++i) rows[i] = mixed[i];
  }
}

// Adds up to 16 rows of totals to the first `rows` rows of a panel's sums.
template <size_t MostRows>
GEMMSERVE_INLINE void add_totals(const PanelTotals& columns, Strided sums, size_t rows) {
  __m256i totals[kLanes];
  GEMMSERVE_UNROLL
  for (size_t c = 0; c < kLanes; ++c) totals[c] = columns[c];
  interleave_halves<int16_t>(totals);
  GEMMSERVE_UNROLL
  for (size_t r = 0; r < MostRows; ++r, sums.data += sums.stride) {
    if (r == rows) return;
    const __m128i row = r < kLanes ? _mm256_castsi256_si128(totals[r % kLanes])
                                   : _mm256_extracti128_si256(totals[r % kLanes], 1);
    store(sums.data, load<I32>(sums.data) + I32(_mm256_cvtepi16_epi32(row)) * kOutlierUnit);
  }
}

// Up to `Rows` rows, transposed. A few are held as words, which add straight from memory. Many are
// held as bytes, of which more stay in the cache, and their even and odd rows are summed apart.
template <size_t Rows>
struct Band {
  static constexpr bool kWords = Rows <= kVectorRows;
  using Element = std::conditional_t<kWords, uint16_t, uint8_t>;
  static constexpr size_t kStride = Rows * sizeof(Element);  // of a step
  static constexpr size_t kVectors = divide_up(Rows, kVectorRows);
  static constexpr size_t kSide = kWords ? Rows : kVectorRows;  // transposed at once

  static void transpose(const Block block, size_t row, uint8_t* band) {
    constexpr size_t kSteps = kVectorBytes / sizeof(Element), kHalf = kVectorBytes / 2;
    constexpr size_t kPitch = kWords ? kHalf : kStride;
    std::memset(band + block.depth * kStride, 0, kStride);
    for (size_t v = 0; v < kVectors && row < block.rows; ++v, row += kSide, band += kSide) {
      for (size_t next = 0; next < block.depth; next += kSteps) {
        const size_t k = min(next, block.depth - kSteps);  // the last vector overlaps
        __m256i rows[kSide];
        GEMMSERVE_UNROLL
        for (size_t r = 0; r < kSide; ++r) {
          const uint8_t* const from = block.a + min(row + r, block.rows - 1) * block.a_stride + k;
          rows[r] = kWords ? __m256i(widen_to_words(from)) : load<__m256i>(from);
        }
        interleave_halves<Element>(rows);
        GEMMSERVE_UNROLL
        for (size_t i = 0; i < kSide; ++i) {
          uint8_t* const to = band + k * kStride + i * kPitch;
          store(to, _mm256_castsi256_si128(rows[i]));
          store(to + kSteps / 2 * kStride, _mm256_extracti128_si256(rows[i], 1));
        }
      }
    }
  }

  // `origin` is the band, less the place that the pair's column has in its names.
  static GEMMSERVE_INLINE void add_pair(U16 (&totals)[kVectors], const uint8_t* origin,
                                        const Outliers::Pair& pair) {
    const auto read = [&](size_t name, size_t v) {
      const uint8_t* const from = origin + name * (kStride / kLanes) + v * kVectorRows;
      if (Rows == 4) return U16(_mm256_castsi128_si256(_mm_loadu_si64(from)));
      return U16(Rows == 8 ? _mm256_castsi128_si256(load<__m128i>(from)) : load<__m256i>(from));
    };
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < kVectors; v += 2) {
      const U16 positive = read(pair.positive, v), negative = read(pair.negative, v);
      totals[v] += positive - negative;
      if constexpr (!kWords) totals[v + 1] += (positive >> 8) - (negative >> 8);
    }
  }

  // Column by column, from pair `done` on. Returns whether there are more.
  static GEMMSERVE_INLINE bool sum_columns(const uint8_t* band, const Outliers& outliers,
                                           size_t done, PanelTotals (&totals)[kVectors]) {
    bool more = false;
    for (size_t c = 0; c < kLanes; ++c) {
      const size_t begin = outliers.starts[c] + done;
      const size_t end = min<size_t>(outliers.starts[c + 1], begin + kPairsAtOnce);
      more |= end < outliers.starts[c + 1];
      U16 column[kVectors] = {};
#pragma GCC unroll 1
      for (const auto* pair = outliers.pairs + begin; pair < outliers.pairs + end; ++pair) {
        add_pair(column, band - c * (kStride / kLanes), *pair);
      }
      GEMMSERVE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        if constexpr (!kWords) {
          if (v % 2 == 0) column[v] -= column[v + 1] << 8;  // the odd rows were its upper bytes
        }
        totals[v][c] = __m256i(column[v]);
      }
    }
    return more;
  }

  // The same for a few pairs, by running totals: short loops would end in mispredictions.
  static GEMMSERVE_INLINE void sum_panel(const uint8_t* band, const Outliers& outliers,
                                         PanelTotals& totals) {
    const size_t first = outliers.starts[0], count = outliers.starts[kLanes] - first;
    U16 before[kPairsAtOnce + 1], running[kVectors] = {};
    before[0] = running[0];
    for (size_t i = 0; i < count; ++i) {
      const Outliers::Pair& pair = outliers.pairs[first + i];
      add_pair(running, band - pair.positive % kLanes * (kStride / kLanes), pair);
      before[i + 1] = running[0];
    }
    GEMMSERVE_UNROLL
    for (size_t c = 0; c < kLanes; ++c) {
      totals[c] =
          __m256i(before[outliers.starts[c + 1] - first] - before[outliers.starts[c] - first]);
    }
  }

  static void add(const Block block, size_t row, const uint8_t* band, Outliers outliers) {
    Strided sums = Strided{block.sums, block.sums_stride}.from_row(row);
    const size_t rows = min(block.rows - row, Rows);
    for (size_t panel = 0; panel < block.panels; ++panel) {
      const size_t pairs = outliers.starts[kLanes] - outliers.starts[0];
      bool more = pairs > 0;
      for (size_t done = 0; more; done += kPairsAtOnce) {
        PanelTotals totals[kVectors];
        if (kWords && pairs <= kPairsAtOnce) {
          sum_panel(band, outliers, totals[0]);
          more = false;
        } else {
          more = sum_columns(band, outliers, done, totals);
        }
        if constexpr (kWords) {
          add_totals<Rows>(totals[0], sums, rows);
        } else {
          // Each vector has the even or the odd ones of 32 rows.
          for (size_t v = 0; v < kVectors; ++v) {
            const size_t top = v / 2 * 2 * kVectorRows + v % 2;
            if (top >= rows) break;
            add_totals<kVectorRows>(totals[v], {sums.from_row(top).data, 2 * sums.stride},
                                    divide_up(rows - top, 2));
          }
        }
      }
      outliers.starts += kLanes;
      sums.data += sizeof(I32);
    }
  }
};

// Calls `work(Band<…>(), first row)` for each band of a block.
template <class Work>
void for_each_band(const Block& block, const Work& work) {
  for (size_t row = 0; row < block.rows; row += SplitKernel::kBandRows) {
    const size_t rows = block.rows - row;
    rows <= 4    ? work(Band<4>(), row)
    : rows <= 8  ? work(Band<8>(), row)
    : rows <= 16 ? work(Band<16>(), row)
    : rows <= 32 ? work(Band<32>(), row)
                 : work(Band<64>(), row);
  }
}

}  // namespace

void transpose_bands(const Block& block, uint8_t* transposed) {
  for_each_band(block, [&](auto band, size_t row) {
    band.transpose(block, row, transposed + row * (block.depth + 1));
  });
}

void add_outliers(const Block& block, const uint8_t* transposed, const Outliers& outliers) {
  for_each_band(block, [&](auto band, size_t row) {
    band.add(block, row, transposed + row * (block.depth + 1), outliers);
  });
}

}  // namespace gemmserve::avx2
