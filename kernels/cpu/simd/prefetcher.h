// Fetches weights before they are needed, in the turns of a matrix kernel's innermost loop.
//
// A single tile of rows reads each weight once, and streams its own panels. Several tiles have time
// to spare for the weights of a later call. They spread those over all their turns, because asking
// faster than memory answers stalls the core.
#pragma once

#include "core/isa.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

class Prefetcher {
 public:
  Prefetcher(Ahead ahead, size_t turns, bool streaming) : next_(ahead.next), streaming_(streaming) {
    if (ahead.size() == 0 || turns == 0) return;
    const size_t pace = divide_up(ahead.size(), turns);
    if (pace <= kMostPace) {
      pace_ = max(pace, kLeastPace);
      turns_ = divide_up(ahead.size(), pace_);
    } else {
      stream_size_ = ahead.size() / kStreams;
      pace_ = min(divide_up(pace, kStreams), kCacheLine);
      turns_ = turns;
    }
  }

  // Calls `work()`, which reads `Bytes` from each panel and moves `b` on, `count` times.
  template <size_t Panels, size_t Bytes, class Work>
  GEMMSERVE_INLINE void repeat(size_t count, const uint8_t* const& b, size_t panel_stride,
                               const Work& work) {
    constexpr size_t kLines = divide_up(Bytes, kCacheLine);
    if (streaming_) {
      for (; count > 0; --count) {
        GEMMSERVE_UNROLL
        for (size_t i = 0; i < Panels * kLines; ++i) {
          __builtin_prefetch(b + i / kLines * panel_stride + i % kLines * kCacheLine + kLead);
        }
        work();
      }
    }
    if (turns_ > 0) {
      const size_t fetching = min(count, turns_);
      turns_ -= fetching;
      count -= fetching;
      stream_size_ ? fetch<kStreams>(fetching, work) : fetch<1>(fetching, work);
    }
    for (; count > 0; --count) work();
  }

 private:
  static constexpr size_t kLead = 16 * kVectorBytes;
  // Of a single stream. The hardware fills in the lines that it skips.
  static constexpr size_t kLeastPace = kCacheLine / 2, kMostPace = kCacheLine * 3 / 2;
  static constexpr size_t kStreams = 4;  // beyond that; they keep more lines under way

  template <size_t Streams, class Work>
  GEMMSERVE_INLINE void fetch(size_t count, const Work& work) {
    const size_t stream_size = stream_size_, pace = pace_;
    const uint8_t* next = next_;
    for (next_ += count * pace; count > 0; --count, next += pace) {
      GEMMSERVE_UNROLL
      for (size_t i = 0; i < Streams; ++i) __builtin_prefetch(next + i * stream_size, 0, 2);
      work();
    }
  }

  const uint8_t* next_;     // in the first stream
  size_t stream_size_ = 0;  // if there are several
  size_t pace_ = 0;         // in bytes a turn
  size_t turns_ = 0;        // of fetching that are left
  bool streaming_;
};

}  // namespace gemmserve::GEMMSERVE_LAYER
