#pragma once

#include <cstdint>

namespace test {

/// Calls to the C allocator so far, by anything on this thread. Always 0 under a sanitizer, which owns the allocator.
std::uint64_t heap_allocations();

}  // namespace test
