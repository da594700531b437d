#pragma once

#include <cstddef>
#include <cstdint>

namespace test {

/// Calls to the C allocator so far, by anything on this thread. Always 0 under a sanitizer, which owns the allocator.
std::uint64_t heap_allocations();

/// Has `malloc` fail on this thread for exactly that size; 0 ends it. Does nothing under a sanitizer.
void fail_allocations_of(std::size_t size);

}  // namespace test
