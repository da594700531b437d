// Regions that may be a GPU's, with the contents of perf/pattern.hpp.
#pragma once

#include <optional>

#include <cofab/runtime.hpp>

#include "cli/perf/pattern.hpp"
#include "memory/gpu_order.hpp"
#include "support/internals.hpp"

namespace cofab::cli {

inline region allocate_in(const runtime& fabric, std::optional<int> gpu, std::size_t size,
                          access rights = access::local) {
  return gpu ? fabric.allocate_on(*gpu, size, rights) : fabric.allocate(size, rights);
}

inline void fill_region(const region& memory, std::uint64_t seed) {
  if (!memory.gpu()) return perf::fill_pattern(memory.bytes(), seed);
  std::vector<std::byte> copy(memory.size());
  perf::fill_pattern(copy, seed);
  detail::copy_in(copy, detail::internals::view(memory));
}

[[nodiscard]] inline bool region_holds(const region& memory, std::uint64_t seed) {
  if (!memory.gpu()) return perf::has_pattern(memory.bytes(), seed);
  std::vector<std::byte> copy(memory.size());
  detail::copy_out(detail::internals::view(memory), copy);
  return perf::has_pattern(copy, seed);
}

}  // namespace cofab::cli
