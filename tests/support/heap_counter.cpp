#include "support/heap_counter.hpp"

#include <cstddef>

namespace {
constinit thread_local std::uint64_t count = 0;
constinit thread_local std::size_t failing_size = 0;
}  // namespace

std::uint64_t test::heap_allocations() { return count; }
void test::fail_allocations_of(std::size_t size) { failing_size = size; }

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t nmemb, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept {
  ++count;
  return size == failing_size && size != 0 ? nullptr : __libc_malloc(size);
}

void* calloc(std::size_t nmemb, std::size_t size) noexcept {
  ++count;
  return __libc_calloc(nmemb, size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  ++count;
  return __libc_memalign(alignment, size);
}
}
#endif
