#pragma once

#include <cstddef>

namespace cofab::measure {

/// Where the entries of a batch lie: shuffled differently at the two ends, and with a gap after each, so that no two
/// can be merged. Multiplying by a prime above `entries` is a permutation.
struct scatter {
  std::size_t entries;
  std::size_t entry_size;

  [[nodiscard]] std::size_t extent() const noexcept { return ((2 * entries) - 1) * entry_size; }
  [[nodiscard]] std::size_t client_offset(std::size_t entry) const noexcept { return offset(entry, 2'654'435'761); }
  [[nodiscard]] std::size_t server_offset(std::size_t entry) const noexcept { return offset(entry, 2'246'822'519); }

 private:
  [[nodiscard]] std::size_t offset(std::size_t entry, std::size_t prime) const noexcept {
    return entry * prime % entries * 2 * entry_size;
  }
};

}  // namespace cofab::measure
