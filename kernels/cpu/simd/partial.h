// load_first and store_first for layers without masked byte loads and stores.
#pragma once

namespace gemmserve::GEMMSERVE_LAYER {

// The first `size` bytes, up to a whole vector, and zeros. No other byte is touched.
template <class V>
GEMMSERVE_INLINE V load_first(const void* from, size_t size) {
  if (__builtin_expect(size >= sizeof(V), true)) return load<V>(from);
  V value{};
  copy_short<sizeof(V) / 2>(&value, from, size);
  return value;
}

template <class V>
GEMMSERVE_INLINE void store_first(void* to, V value, size_t size) {
  if (__builtin_expect(size >= sizeof(V), true)) return store(to, value);
  const V spilled = value;
  copy_short<sizeof(V) / 2>(to, &spilled, size);
}

}  // namespace gemmserve::GEMMSERVE_LAYER
