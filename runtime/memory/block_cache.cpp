#include <cofab/detail/block_cache.hpp>

#include <utility>

#include "support/sanitizer.hpp"

namespace cofab::detail {

constinit thread_local block_cache thread_blocks{};

namespace {

#ifdef COFAB_ADDRESS_SANITIZER
constexpr std::size_t bytes_per_class = 0;  // Reusing a block would hide a use after free.
#else
constexpr std::size_t bytes_per_class = std::size_t{2} << 20U;  // A full window of messages of any one size.
#endif

constinit thread_local bool has_had_cleaner = false;

struct cleaner {
  cleaner() noexcept {
    std::size_t room = bytes_per_class / block_cache::smallest_block;
    for (block_cache::size_class& cache : thread_blocks.classes) cache.room = std::exchange(room, room / 2);
  }
  cleaner(const cleaner&) = delete;
  cleaner& operator=(const cleaner&) = delete;
  ~cleaner() {
    for (block_cache::size_class& cache : thread_blocks.classes) {
      while (cache.first) ::operator delete(std::exchange(cache.first, cache.first->next));
      cache.room = 0;
    }
  }
};

}  // namespace

void* block_cache::allocate_fresh(std::size_t size) {
  if (!std::exchange(has_had_cleaner, true)) thread_local const cleaner at_thread_exit;
  return ::operator new(size);
}

}  // namespace cofab::detail
