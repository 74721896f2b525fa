// Aligned memory: owned blocks, per-thread scratch, and recycled blocks for large outputs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemmserve {

using std::size_t;

constexpr size_t kCacheLine = 64;

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

// Rows of bytes.
struct Strided {
  Strided from_row(size_t row) const { return {data + row * stride, stride}; }

  uint8_t* data;
  size_t stride = 0;
};

// A stride for rows of `size` bytes. An odd number of cache lines spreads them over all cache sets.
constexpr size_t spread(size_t size) { return (divide_up(size, kCacheLine) | 1) * kCacheLine; }

// The size of a core's second-level cache, or a guess.
size_t second_level_cache();
// How much of it the weights that are fetched next may take.
inline size_t room_to_fetch() { return second_level_cache() / 8; }

// Takes this thread's turn, and says whether to read weights of this size from their end. Those
// that overflow the cache are read to and fro, so that a thread which meets the same ones again
// begins with what it still holds.
bool turns_back(size_t size);

// About how long one core takes to read weights once. Many come from a shared cache or from memory.
constexpr size_t streaming_cycles(size_t size) { return size / (size > (1 << 20) ? 6 : 24); }

// Uninitialized bytes on a cache line's boundary, and on huge pages where they are many.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t size);
  Memory(Memory&& other) noexcept;
  Memory& operator=(Memory&& other) noexcept;
  ~Memory();

  size_t size() const { return size_; }
  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

// Uninitialized bytes for the length of a scope. The thread keeps them for its next scope at the
// same depth, so that a steady load neither allocates nor faults; oversized ones are freed.
class Scratch {
 public:
  explicit Scratch(size_t size);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
};

// Faulting in a large output can cost more than computing it, so a few dead ones are kept.
Memory take_recycled(size_t size);
void recycle(Memory memory);
void free_recycled();

}  // namespace gemmserve
