#include <cofab/detail/block_cache.hpp>

#include <array>
#include <bit>
#include <cstdint>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace cofab::detail {
namespace {

constexpr std::size_t smallest_block = 64;
constexpr std::size_t class_count = 13;  // Powers of two up to 256 KiB.
// Holds a full window of messages of any one size.
constexpr std::size_t bytes_per_class = std::size_t{2} << 20U;

struct free_block {
  free_block* next;
};

struct size_class {
  free_block* first = nullptr;
  std::size_t room = 0;  // Zero until the thread has a cleaner, and again after that has run.
};

constinit thread_local std::array<size_class, class_count> classes{};
constinit thread_local bool has_had_cleaner = false;

std::size_t class_of(std::size_t size) noexcept {
  return size <= smallest_block ? 0 : static_cast<std::size_t>(std::bit_width((size - 1) / smallest_block));
}

struct cleaner {
  cleaner() noexcept {
    for (std::size_t index = 0; index < class_count; ++index)
      classes[index].room = bytes_per_class / (smallest_block << index);
  }
  cleaner(const cleaner&) = delete;
  cleaner& operator=(const cleaner&) = delete;
  ~cleaner() {
    for (size_class& cache : classes) {
      while (free_block* const block = cache.first) {
        cache.first = block->next;
        ::operator delete(block);
      }
      cache.room = 0;
    }
  }
};

[[gnu::noinline]] void* allocate_fresh(std::size_t size) {
  if (!has_had_cleaner) {
    has_had_cleaner = true;
    thread_local const cleaner at_thread_exit;
  }
  return ::operator new(size);
}

}  // namespace

void* allocate_block(std::size_t size) {
  const std::size_t index = class_of(size);
  if (index >= class_count) return allocate_fresh(size);
  size_class& cache = classes[index];
  free_block* const block = cache.first;
  if (!block) return allocate_fresh(smallest_block << index);
  ASAN_UNPOISON_MEMORY_REGION(block, smallest_block << index);
  cache.first = block->next;
  ++cache.room;
  return block;
}

void release_block(void* block, std::size_t size) noexcept {
  const std::size_t index = class_of(size);
  if (index >= class_count || classes[index].room == 0) return ::operator delete(block);
  size_class& cache = classes[index];
  cache.first = ::new (block) free_block{cache.first};
  --cache.room;
  // The link stays readable, or the leak checker would lose the rest of the list.
  ASAN_POISON_MEMORY_REGION(cache.first + 1, (smallest_block << index) - sizeof(free_block));
}

}  // namespace cofab::detail
