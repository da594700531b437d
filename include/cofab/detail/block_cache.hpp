// A per-thread cache of freed blocks, so that a warm data path never reaches malloc.
#pragma once

#include <cstddef>

namespace cofab::detail {

/// Aligned as malloc aligns. A block may be released on any thread, with the size that was asked for.
void* allocate_block(std::size_t size);
void release_block(void* block, std::size_t size) noexcept;

template <class T>
struct cached_allocator {
  using value_type = T;

  cached_allocator() = default;
  template <class U>
  cached_allocator(const cached_allocator<U>& /*other*/) noexcept {}
  bool operator==(const cached_allocator&) const = default;

  T* allocate(std::size_t count) { return static_cast<T*>(allocate_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept { release_block(block, count * sizeof(T)); }
};

/// A base that makes `new` and `delete` use the cache.
struct cached {
  static void* operator new(std::size_t size) { return allocate_block(size); }  // NOLINT(misc-new-delete-overloads)
  static void operator delete(void* block, std::size_t size) noexcept { release_block(block, size); }
};

}  // namespace cofab::detail
