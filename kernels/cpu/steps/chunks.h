// Elementwise steps see their tensors as flat, and go through them in chunks that stay in the
// first-level cache. Every operand of a chunk, per-channel parameters included, is a plain array
// that can be used in whole vectors, so the loops know nothing of shapes or edges.
#pragma once

#include "core/step.h"
#include "simd.h"

namespace gemmserve::GEMMSERVE_LAYER {

constexpr size_t kChunk = 512;  // elements

// Values of 32 bits that repeat: element i of a tensor takes values[i / run % count].
struct Cycle {
  const void* values = nullptr;
  size_t count = 1, run = 1;
};

// A step's array of one value a channel, for an input of [outer, channels, inner]. May be absent.
Cycle channel_cycle(const Fields& fields, Fields::Path path);

// Expands a cycle for one thread, and keeps whatever the next chunk can use again.
class CycleReader {
 public:
  explicit CycleReader(const Cycle& cycle);

  // The values of the chunk that starts at `first`, or null if the cycle is absent.
  const int32_t* at(size_t first);

 private:
  void expand(size_t first, size_t length);

  const Cycle cycle_;
  size_t channel_ = SIZE_MAX;  // that fills the buffer, if just one does
  alignas(kCacheLine) int32_t buffer_[2 * kChunk + kLanes];
};

struct Chunk {
  size_t first, count;
};

// Stands in for a tensor's last chunk, if that is short.
class TailBuffer {
 public:
  const uint8_t* read(const uint8_t* tensor, size_t element, Chunk chunk) {
    const uint8_t* from = tensor + chunk.first * element;
    if (chunk.count == kChunk) return from;
    std::memset(bytes_, 0, kChunk * element);
    std::memcpy(bytes_, from, chunk.count * element);
    return bytes_;
  }

  // `fill` writes a whole chunk at the address that it is given.
  template <class Fill>
  void write(uint8_t* tensor, size_t element, Chunk chunk, const Fill& fill) {
    uint8_t* to = tensor + chunk.first * element;
    fill(chunk.count == kChunk ? to : bytes_);
    if (chunk.count < kChunk) std::memcpy(to, bytes_, chunk.count * element);
  }

 private:
  alignas(kCacheLine) uint8_t bytes_[kChunk * 4];
};

template <class Work>
void for_chunks(size_t begin, size_t end, const Work& work) {
  for (; begin < end; begin += kChunk) work(Chunk{begin, min(kChunk, end - begin)});
}

}  // namespace gemmserve::GEMMSERVE_LAYER
