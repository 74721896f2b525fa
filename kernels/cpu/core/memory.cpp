#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

namespace gemmserve {
namespace {

// AddressSanitizer sees an overrun only of a fresh heap block of just the size asked for.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kPlainHeap = true;
#else
constexpr bool kPlainHeap = false;
#endif

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLeastMapped = kPlainHeap ? SIZE_MAX : 128 << 10;
constexpr size_t kScratchKept = 32 << 20;                    // by one thread
constexpr size_t kRecycledKept = kPlainHeap ? 0 : 64 << 20;  // by the process

size_t whole_pages(size_t size) { return round_up(size, sysconf(_SC_PAGESIZE)); }

// Mapped directly, so that freeing gives the pages back to the system.
void* map_on_huge_pages(size_t size) {
  const size_t length = whole_pages(size);
  void* mapped =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  uint8_t* start = static_cast<uint8_t*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  munmap(start + length, kHugePage - head);
#ifdef MADV_HUGEPAGE
  madvise(start, length, MADV_HUGEPAGE);
#endif
  return start;
}

// Smaller blocks share huge pages too. Scattered pages would crowd some sets of the second-level
// cache, which then holds only about half as much. Each block is still unmapped on its own.
void* carve_from_huge_pages(size_t size) {
  constexpr size_t kStretch = 16 * kHugePage;
  static std::mutex mutex;
  static uint8_t* next = nullptr;
  static size_t left = 0;
  const size_t length = whole_pages(size);
  const std::lock_guard lock(mutex);
  if (length > left) {
    void* const stretch = map_on_huge_pages(kStretch);
    if (left > 0) munmap(next, left);
    next = static_cast<uint8_t*>(stretch);
    left = kStretch;
  }
  left -= length;
  return std::exchange(next, next + length);
}

struct ScratchStack {
  std::vector<Memory> levels;
  size_t depth = 0;
  size_t size = 0;
};

thread_local ScratchStack scratch_stack;

struct Recycled {
  std::mutex mutex;
  std::vector<Memory> blocks;  // oldest first
  size_t size = 0;
};

// Never destroyed: an output may outlive static destructors.
Recycled& recycled = *new Recycled;

}  // namespace

size_t second_level_cache() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const size_t size = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 1L << 19, 1L << 21);
  return size;
#else
  return 1 << 19;
#endif
}

bool turns_back(size_t size) {
  thread_local bool backwards = false;
  return size > second_level_cache() * 3 / 4 && (backwards = !backwards);
}

Memory::Memory(size_t size)
    : data_(size < kLeastMapped    ? operator new(size, std::align_val_t{kCacheLine})
            : size < 2 * kHugePage ? carve_from_huge_pages(size)
                                   : map_on_huge_pages(size)),
      size_(size) {}

Memory::Memory(Memory&& other) noexcept { *this = std::move(other); }

Memory& Memory::operator=(Memory&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Memory::~Memory() {
  if (size_ >= kLeastMapped) {
#ifdef MADV_FREE
    // This splits a shared huge page. Linux would otherwise keep all of it until memory runs short.
    madvise(data_, whole_pages(size_), MADV_FREE);
#endif
    munmap(data_, whole_pages(size_));
  } else if (data_) {
    operator delete(data_, std::align_val_t{kCacheLine});
  }
}

Scratch::Scratch(size_t size) {
  if (size == 0) return;
  ScratchStack& stack = scratch_stack;
  if (stack.depth == stack.levels.size()) stack.levels.emplace_back();
  Memory& level = stack.levels[stack.depth];
  if (kPlainHeap || level.size() < size) {
    const size_t growth = size - level.size();
    level = Memory(size);
    stack.size += growth;
  }
  data_ = level.data();
  ++stack.depth;
}

Scratch::~Scratch() {
  if (!data_) return;
  ScratchStack& stack = scratch_stack;
  if (--stack.depth == 0 && stack.size > kScratchKept) stack = {};
}

Memory take_recycled(size_t size) {
  {
    const std::lock_guard lock(recycled.mutex);
    for (size_t i = recycled.blocks.size(); i-- > 0;) {
      const size_t held = recycled.blocks[i].size();
      if (held < size || held > size + size / 4) continue;
      Memory found = std::move(recycled.blocks[i]);
      recycled.blocks.erase(recycled.blocks.begin() + i);
      recycled.size -= held;
      return found;
    }
  }
  return Memory(size);
}

void free_recycled() {
  const std::lock_guard lock(recycled.mutex);
  recycled.blocks.clear();
  recycled.size = 0;
}

void recycle(Memory memory) {
  if (memory.size() > kRecycledKept) return;
  const std::lock_guard lock(recycled.mutex);
  recycled.size += memory.size();
  recycled.blocks.push_back(std::move(memory));
  while (recycled.size > kRecycledKept) {
    recycled.size -= recycled.blocks.front().size();
    recycled.blocks.erase(recycled.blocks.begin());
  }
}

}  // namespace gemmserve
