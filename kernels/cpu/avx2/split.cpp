// An exact use of vpmaddubsw, which multiplies twice as many values as vpmaddwd but saturates.
//
// Two of its results are added in 16 bits, so four weights meet in a lane. Their sum with any uint8
// values fits if the positive ones total at most 128, and the negative ones at least -128. Taking
// 64 off the largest, as often as needed, makes that so: about one Gaussian weight in 20. Packing
// lists these outliers, and a run tames a copy of each panel just before it multiplies.
//
// What was taken off needs no multiplication. For a column it is 64·Σ(a[k+] - a[k-]) over its pairs
// of outliers, which runs on 16 rows at once of a transposed `a`.
//
// Neither cost shrinks with the rows. The panels stay whole so that a few rows can pass both by.
#include "avx2/split.h"

#include <algorithm>

#include "core/memory.h"
#include "simd/tiles.h"

namespace gemmserve::avx2 {
namespace {

constexpr int kUnit = 64, kLimit = 128;
constexpr size_t kVectorRows = 16;    // in a vector of 16-bit totals
constexpr size_t kPairsAtOnce = 128;  // whose total fits 16 bits

struct TamedBytes {
  struct Halves {
    __m256i first, second;
  };

  using Sum = I32;
  static constexpr size_t kGroup = 8, kABytes = 8, kBBytes = 2 * kVectorBytes;
  static constexpr size_t kRows = 4, kPanels = 2;

  static GEMMSERVE_INLINE const uint8_t* load_a(const uint8_t* a) { return a; }
  static GEMMSERVE_INLINE Halves load_b(const uint8_t* b) {
    return {load<__m256i>(b), load<__m256i>(b + kVectorBytes)};
  }
  static GEMMSERVE_INLINE I32 multiply_add(I32 sum, const uint8_t* a, Halves b) {
    const __m256i first = _mm256_maddubs_epi16(_mm256_set1_epi32(load<int32_t>(a)), b.first);
    const __m256i second = _mm256_maddubs_epi16(_mm256_set1_epi32(load<int32_t>(a + 4)), b.second);
    return dot(sum, I16(first) + I16(second), splat<I16>(1));
  }
};

// The same panels against rows widened to int16. A column has two sums until the end.
struct WidenedQuads {
  using Sum = I32;
  static constexpr size_t kGroup = 4, kABytes = 8, kBBytes = kVectorBytes;
  static constexpr size_t kRows = 6, kPanels = 1;
};

template <>
struct DepthLoop<WidenedQuads> {
  template <size_t Rows, size_t Panels>
  static GEMMSERVE_INLINE void run(I32 (&sums)[Rows][Panels], const uint8_t* a, size_t a_stride,
                                   const uint8_t* b, size_t panel_stride, size_t steps,
                                   Prefetcher& ahead) {
    I32 halves[Rows][2 * Panels] = {};
    ahead.repeat<Panels, 2 * kVectorBytes>(
        steps / 2, b, panel_stride, [&]() __attribute__((always_inline)) {
          GEMMSERVE_UNROLL
          for (size_t step = 0; step < 2; ++step, a += WidenedQuads::kABytes, b += kVectorBytes) {
            I16 columns[2 * Panels];
            GEMMSERVE_UNROLL
            for (size_t h = 0; h < 2 * Panels; ++h) {
              columns[h] = widen_to_words(reinterpret_cast<const int8_t*>(b) +
                                          h / 2 * panel_stride + h % 2 * kVectorBytes / 2);
            }
            GEMMSERVE_UNROLL
            for (size_t r = 0; r < Rows; ++r) {
              const I16 quad = I16(_mm256_set1_epi64x(load<int64_t>(a + r * a_stride)));
              GEMMSERVE_UNROLL
              for (size_t h = 0; h < 2 * Panels; ++h)
                halves[r][h] = dot(halves[r][h], quad, columns[h]);
            }
          }
        });
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Rows * Panels; ++i) {
      const I32* pair = halves[i / Panels] + i % Panels * 2;
      const __m256i joined = _mm256_hadd_epi32(__m256i(pair[0]), __m256i(pair[1]));
      sums[i / Panels][i % Panels] += I32(_mm256_permute4x64_epi64(joined, 0xd8));
    }
  }
};

// A mask with bit 2·lane set for each 16-bit lane of a step whose sum might not fit.
uint32_t wild_lanes(const uint8_t* step) {
  const auto [first, second] = TamedBytes::load_b(step);
  const auto total = [](__m256i x, __m256i y) {
    const __m256i ones = _mm256_set1_epi8(1);
    return I16(_mm256_maddubs_epi16(ones, x)) + I16(_mm256_maddubs_epi16(ones, y));
  };
  const __m256i zero{};
  const I16 positive = total(_mm256_max_epi8(first, zero), _mm256_max_epi8(second, zero));
  const I16 negative = total(first, second) - positive;
  return _mm256_movemask_epi8(__m256i((positive > kLimit) | (negative < -kLimit))) & 0x55555555;
}

void find_outliers(const uint8_t* panel, size_t depth, Outliers::Builder& outliers) {
  std::vector<uint16_t> lists[kLanes][2];  // of each column, positive and negative
  for (size_t k = 0; k < depth; k += TamedBytes::kGroup) {
    uint8_t step[TamedBytes::kBBytes];
    std::memcpy(step, panel + k * kLanes, sizeof step);
    for (uint32_t wild; (wild = wild_lanes(step));) {
      for (; wild; wild &= wild - 1) {
        const size_t byte = __builtin_ctz(wild);
        int8_t* const lane = reinterpret_cast<int8_t*>(step + byte);
        int8_t* const weights[4] = {lane, lane + 1, lane + kVectorBytes, lane + kVectorBytes + 1};
        int positive = 0;
        for (const int8_t* weight : weights) positive += max<int>(*weight, 0);
        const int sign = positive > kLimit ? 1 : -1;
        const auto smaller = [&](int8_t* x, int8_t* y) { return sign * *x < sign * *y; };
        const size_t i = std::max_element(weights, weights + 4, smaller) - weights;
        *weights[i] -= sign * kUnit;
        lists[byte / 4][sign < 0].push_back((k + byte % 4 + i % 2 + i / 2 * 4) * kLanes + byte / 4);
      }
    }
  }
  for (size_t c = 0; c < kLanes; ++c) {
    auto& [positive, negative] = lists[c];
    const size_t pairs = max(positive.size(), negative.size());
    // The shorter list is filled up with the step past the end, where `a` counts as zero.
    positive.resize(pairs, depth * kLanes + c);
    negative.resize(pairs, depth * kLanes + c);
    for (size_t i = 0; i < pairs; ++i) outliers.pairs.push_back({positive[i], negative[i]});
    outliers.starts.push_back(outliers.pairs.size());
  }
}

// Takes the outliers off a copy of a panel, which has room for a step past its end.
void tame(uint8_t* panel, const Outliers::Pair* pairs, size_t count) {
  const auto offset = [](auto name) { return (name & ~31) | (name & 7) << 2 | (name >> 3 & 3); };
  constexpr size_t kPairs = kVectorBytes / sizeof *pairs;
  for (; count >= kPairs; count -= kPairs, pairs += kPairs) {
    uint16_t offsets[2 * kPairs];
    store(offsets, offset(load<I16>(pairs)));
    asm("" : "+m"(offsets));  // loads are cheaper than taking the vector apart
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < 2 * kPairs; ++i) panel[offsets[i]] += i % 2 ? kUnit : -kUnit;
  }
  for (; count > 0; --count, ++pairs) {
    panel[offset(pairs->positive)] -= kUnit;
    panel[offset(pairs->negative)] += kUnit;
  }
}

// Transposes the square in each half of `Side` vectors whose elements are 16 / Side bytes.
template <size_t Side>
GEMMSERVE_INLINE void transpose_halves(__m256i (&rows)[Side]) {
  GEMMSERVE_UNROLL
  for (size_t round = 1; round < Side; round *= 2) {
    __m256i mixed[Side];
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Side / 2; ++i) {
      const __m256i x = rows[i], y = rows[i + Side / 2];
      mixed[2 * i] = Side == 16 ? _mm256_unpacklo_epi8(x, y) : _mm256_unpacklo_epi16(x, y);
      mixed[2 * i + 1] = Side == 16 ? _mm256_unpackhi_epi8(x, y) : _mm256_unpackhi_epi16(x, y);
    }
    GEMMSERVE_UNROLL
    for (size_t i = 0; i < Side; ++i) rows[i] = mixed[i];
  }
}

using HalfI16 = int16_t __attribute__((vector_size(kVectorBytes / 2)));

// Up to `Rows` rows, transposed. A few are held as words, which add straight from memory; many as
// bytes, of which more stay in the cache.
template <size_t Rows>
struct Band {
  static constexpr bool kWords = Rows <= kVectorRows;
  static constexpr size_t kStride = kWords ? 2 * Rows : SplitKernel::kBandRows;  // of a step
  static constexpr size_t kVectors = divide_up(Rows, kVectorRows);
  using Totals = std::conditional_t<Rows == 8, HalfI16, I16>;

  static GEMMSERVE_INLINE void write(uint8_t* to, __m128i bytes) {
    if constexpr (kWords) {
      const __m256i words = _mm256_cvtepu8_epi16(bytes);
      store(to, load<Totals>(&words));
    } else {
      store(to, bytes);
    }
  }

  static GEMMSERVE_INLINE Totals read(const uint8_t* band, size_t name, size_t v) {
    const uint8_t* from = band + name * (kStride / kLanes) + v * kVectorRows;
    if constexpr (kWords) {
      return load<Totals>(from);
    } else {
      return widen_to_words(from);
    }
  }
};

// Calls `work(Band<…>(), first row)` for each band of a block.
template <class Work>
void for_each_band(const Block& block, const Work& work) {
  for (size_t row = 0; row < block.rows; row += SplitKernel::kBandRows) {
    const size_t rows = block.rows - row;
    rows <= 8    ? work(Band<8>(), row)
    : rows <= 16 ? work(Band<16>(), row)
    : rows <= 32 ? work(Band<32>(), row)
    : rows <= 48 ? work(Band<48>(), row)
                 : work(Band<64>(), row);
  }
}

template <class Band>
void transpose_band(const Block block, size_t row, uint8_t* band) {
  for (size_t v = 0; v < Band::kVectors; ++v, row += kVectorRows, band += kVectorRows) {
    for (size_t next = 0; next < block.depth; next += kVectorBytes) {
      const size_t k = min(next, block.depth - kVectorBytes);  // the last vector overlaps
      __m256i rows[kVectorRows];
      GEMMSERVE_UNROLL
      for (size_t r = 0; r < kVectorRows; ++r) {
        rows[r] = load<__m256i>(block.a + min(row + r, block.rows - 1) * block.a_stride + k);
      }
      transpose_halves(rows);
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < kVectorRows; ++i) {
        Band::write(band + (k + i) * Band::kStride, _mm256_castsi256_si128(rows[i]));
        Band::write(band + (k + i + 16) * Band::kStride, _mm256_extracti128_si256(rows[i], 1));
      }
    }
    Band::write(band + block.depth * Band::kStride, __m128i{});
  }
}

void transpose(const Block& block, uint8_t* transposed) {
  for_each_band(block, [&](auto band, size_t row) {
    transpose_band<decltype(band)>(block, row, transposed + row * (block.depth + 1));
  });
}

// Adds 16 rows of totals, one vector for each column of a panel, to the first `rows` rows of sums.
GEMMSERVE_INLINE void add_totals(const __m256i (&columns)[kLanes], uint8_t* sums, size_t stride,
                                 size_t rows) {
  __m256i totals[kLanes];
  GEMMSERVE_UNROLL
  for (size_t c = 0; c < kLanes; ++c) totals[c] = columns[c];
  transpose_halves(totals);
  GEMMSERVE_UNROLL
  for (size_t r = 0; r < kVectorRows; ++r, sums += stride) {
    if (r == rows) return;
    const __m128i row = r < kLanes ? _mm256_castsi256_si128(totals[r % kLanes])
                                   : _mm256_extracti128_si256(totals[r % kLanes], 1);
    store(sums, load<I32>(sums) + I32(_mm256_cvtepi16_epi32(row)) * kUnit);
  }
}

template <class Band>
void add_band(const Block block, size_t row, const uint8_t* band, const Outliers outliers) {
  constexpr size_t kVectors = Band::kVectors;
  __m256i totals[kVectors][kLanes] = {};
  for (size_t panel = 0; panel < block.panels; ++panel) {
    const uint32_t* const starts = outliers.starts + panel * kLanes;
    bool more = starts[0] < starts[kLanes];
    for (size_t done = 0; more; done += kPairsAtOnce) {
      more = false;
      for (size_t c = 0; c < kLanes; ++c) {
        const size_t begin = starts[c] + done,
                     end = min<size_t>(starts[c + 1], begin + kPairsAtOnce);
        more |= end < starts[c + 1];
        typename Band::Totals column[kVectors] = {};
        const uint8_t* const origin = band - c * (Band::kStride / kLanes);
#pragma GCC unroll 1
        for (const auto* pair = outliers.pairs + begin; pair < outliers.pairs + end; ++pair) {
          GEMMSERVE_UNROLL
          for (size_t v = 0; v < kVectors; ++v) {
            column[v] +=
                Band::read(origin, pair->positive, v) - Band::read(origin, pair->negative, v);
          }
        }
        GEMMSERVE_UNROLL
        for (size_t v = 0; v < kVectors; ++v) store(&totals[v][c], column[v]);
      }
      for (size_t v = 0, top = row; v < kVectors; ++v, top += kVectorRows) {
        add_totals(totals[v], block.sums + top * block.sums_stride + panel * sizeof(I32),
                   block.sums_stride, block.rows - top);
      }
    }
  }
}

void multiply_split(const Block& block, const uint8_t* transposed, const Outliers& outliers) {
  constexpr size_t kPanels = TamedBytes::kPanels;
  const size_t panel_size = block.depth * kLanes;
  Block tamed = block;
  tamed.panel_stride = spread(panel_size + kVectorBytes);
  const Scratch copies(kPanels * tamed.panel_stride);
  tamed.b = copies.data();
  for (size_t panel = 0; panel < block.panels; panel += kPanels) {
    tamed.panels = min(kPanels, block.panels - panel);
    tamed.sums = block.sums + panel * sizeof(I32);
    for (size_t p = 0; p < tamed.panels; ++p) {
      uint8_t* const copy = copies.data() + p * tamed.panel_stride;
      const uint8_t* const original = block.b + (panel + p) * block.panel_stride;
      for (size_t i = 0; i < panel_size; i += kVectorBytes) store(copy + i, load<U8>(original + i));
      const uint32_t* const starts = outliers.starts + (panel + p) * kLanes;
      tame(copy, outliers.pairs + starts[0], starts[kLanes] - starts[0]);
    }
    const uint8_t* const next = block.b + (panel + kPanels) * block.panel_stride;
    Prefetcher ahead{{next, next + kPanels * block.panel_stride}, false};
    if (tamed.panels == kPanels) {
      multiply_column<TamedBytes, TamedBytes::kRows, kPanels>(tamed, 0, ahead);
    } else {
      multiply_column<TamedBytes, TamedBytes::kRows, 1>(tamed, 0, ahead);
    }
  }

  for_each_band(block, [&](auto band, size_t row) {
    add_band<decltype(band)>(block, row, transposed + row * (block.depth + 1), outliers);
  });
}

}  // namespace

extern constexpr SplitKernel split_kernel = {
    {"u8s8_6x8", multiply<WidenedQuads>, Operands::kInt16, 4, 8, 1, WidenedQuads::kRows, 24},
    {"u8s8_split_4x16", nullptr, Operands::kUint8, 4, 8, 1, kVectorRows, 32},
    16,
    find_outliers,
    transpose,
    multiply_split,
};

}  // namespace gemmserve::avx2
