#include "memory/protection.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace cofab::detail {
namespace {

// One system call, where the list of mappings takes time in proportion to its length. It faults the pages in, as a
// NIC's registration does, so it is only for a little memory.
bool is_small_and_writable(std::span<const std::byte> memory) {
  constexpr std::size_t small = 1 << 20;
  const std::size_t into_page =
      reinterpret_cast<std::uintptr_t>(memory.data()) % static_cast<std::size_t>(::getpagesize());
  return memory.size() <= small && ::madvise(const_cast<std::byte*>(memory.data()) - into_page,
                                             into_page + memory.size(), MADV_POPULATE_WRITE) == 0;
}

}  // namespace

// The lines are in order of address, and each begins like "7f0000-7f1000 rw-p".
protection protection_of(std::span<const std::byte> memory) {
  if (memory.empty() || is_small_and_writable(memory)) return protection::read_write;
  const auto close = [](std::FILE* file) { (void)std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> maps(std::fopen("/proc/thread-self/maps", "re"));
  if (!maps) return protection::read_write;
  auto next = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::uintptr_t last = next + memory.size();
  protection least = protection::read_write;
  for (char line[64];
       next < last && std::fscanf(maps.get(), " %63[^\n]%*[^\n]", line) == 1;) {  // NOLINT(*-avoid-c-arrays)
    char* rest = nullptr;
    const std::uintptr_t start = std::strtoull(line, &rest, 16);
    const std::uintptr_t end = std::strtoull(rest + 1, &rest, 16);
    if (end <= next) continue;
    if (start > next) break;
    least = std::min(least, rest[2] == 'w'   ? protection::read_write
                            : rest[1] == 'r' ? protection::read_only
                                             : protection::none);
    next = end;
  }
  return next < last ? protection::none : least;
}

}  // namespace cofab::detail
