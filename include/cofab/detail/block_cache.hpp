// A per-thread cache of freed blocks, so that a warm data path never reaches malloc.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <new>

namespace cofab::detail {

struct block_cache {
  static constexpr std::size_t smallest_block = 64;
  static constexpr std::size_t class_count = 13;  // Powers of two up to 256 KiB.

  struct free_block {
    free_block* next;
  };
  struct size_class {
    free_block* first = nullptr;
    std::size_t room = 0;  // Zero until the thread can clean up after itself, and again once it has.
  };

  static constexpr std::size_t class_of(std::size_t size) noexcept {
    return size <= smallest_block ? 0 : static_cast<std::size_t>(std::bit_width((size - 1) / smallest_block));
  }
  static void* allocate_fresh(std::size_t size);

  std::array<size_class, class_count> classes;
};

extern constinit thread_local block_cache thread_blocks;

/// Aligned as malloc aligns. A block may be released on any thread, with the size that was asked for.
[[gnu::always_inline]] inline void* allocate_block(std::size_t size) {
  const std::size_t index = block_cache::class_of(size);
  if (index >= block_cache::class_count) return block_cache::allocate_fresh(size);
  block_cache::size_class& cache = thread_blocks.classes[index];
  block_cache::free_block* const block = cache.first;
  if (!block) return block_cache::allocate_fresh(block_cache::smallest_block << index);
  cache.first = block->next;
  ++cache.room;
  return block;
}

[[gnu::always_inline]] inline void release_block(void* block, std::size_t size) noexcept {
  const std::size_t index = block_cache::class_of(size);
  if (index >= block_cache::class_count || thread_blocks.classes[index].room == 0) return ::operator delete(block);
  block_cache::size_class& cache = thread_blocks.classes[index];
  cache.first = ::new (block) block_cache::free_block{cache.first};
  --cache.room;
}

template <class T>
struct cached_allocator {
  using value_type = T;

  cached_allocator() = default;
  template <class U>
  cached_allocator(const cached_allocator<U>& /*other*/) noexcept {}
  bool operator==(const cached_allocator&) const = default;

  // NOLINTBEGIN(bugprone-sizeof-expression): a deque allocates pointers
  T* allocate(std::size_t count) {
    if constexpr (alignof(T) > alignof(std::max_align_t)) return std::allocator<T>().allocate(count);
    return static_cast<T*>(allocate_block(count * sizeof(T)));
  }
  void deallocate(T* block, std::size_t count) noexcept {
    if constexpr (alignof(T) > alignof(std::max_align_t)) return std::allocator<T>().deallocate(block, count);
    release_block(static_cast<void*>(block), count * sizeof(T));
  }
  // NOLINTEND(bugprone-sizeof-expression)
};

/// A base that makes `new` and `delete` use the cache.
struct cached {
  static void* operator new(std::size_t size) { return allocate_block(size); }
  static void operator delete(void* block, std::size_t size) noexcept { release_block(block, size); }
};

}  // namespace cofab::detail
