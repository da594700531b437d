// What a client asks a server to do, and the limits that both hold it to.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "measure/scatter.hpp"

namespace cofab::cli::perf {

constexpr std::size_t max_size = std::size_t{1} << 30U;
constexpr std::size_t max_depth = 4096;
constexpr std::size_t max_batch = 1'000'000;
/// For one plan, and for all that a server is serving at once.
constexpr std::size_t max_memory = std::size_t{4} << 30U;

/// One test at one size.
struct plan {
  std::string test;
  std::size_t size = 0;
  std::size_t depth = 1;
  std::size_t batch = 0;  ///< 0 uses the single calls.
  bool use_try = false;
  bool verify = false;
  bool use_awaiter = false;
  std::optional<int> gpu{};  ///< Whose memory each end uses.

  [[nodiscard]] measure::scatter layout() const noexcept { return {batch == 0 ? 1 : batch, size}; }
  /// Operations in flight share one buffer, as in other fabric benchmarks, unless their contents matter.
  [[nodiscard]] std::size_t buffers() const noexcept { return verify ? depth : 1; }
  /// Reading the clock costs a good part of a small operation that shares its frame, so only some of those are timed.
  [[nodiscard]] std::uint64_t timed_every() const noexcept { return depth > 1 && batch == 0 && size <= 1024 ? 16 : 1; }
  /// The most that either end holds for it.
  [[nodiscard]] std::size_t memory() const noexcept { return layout().extent() * (batch == 0 ? depth : buffers()); }
};

/// Throws std::invalid_argument, naming the limit that `wanted` is past.
void check(const plan& wanted);

/// Reads "64", "1,4K,1M" or "1:64M", which doubles from one to the other. Throws std::invalid_argument.
std::vector<std::size_t> parse_sizes(std::string_view text);

/// Exact, and in the form that `parse_sizes` reads.
std::string size_text(std::size_t size);

}  // namespace cofab::cli::perf
