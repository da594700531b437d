#pragma once

#include <cstddef>
#include <cstdint>

namespace cofab::detail {

/// Fetches the line at that distance for writing. It need not be mapped.
inline void claim_cache_line(const std::byte* from, std::size_t ahead) noexcept {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + ahead;
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));  // The builtin asks only to read, unless a flag names the processor.
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

}  // namespace cofab::detail
