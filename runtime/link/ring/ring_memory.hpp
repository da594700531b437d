#pragma once

#include "memory/mapping.hpp"
#include "memory/registry.hpp"
#include "protocol/lifecycle.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

/// A ring for each direction, in a file that has no name and cannot shrink. A page is backed before it is written, so a
/// host that is short of memory gives an error and not a signal.
class ring_memory {
 public:
  /// Both throw cofab::error.
  static unique_fd create_file();
  ring_memory(const unique_fd& file, protocol::role side, registry& limits);

  [[nodiscard]] std::byte* outgoing() const noexcept { return outgoing_; }
  [[nodiscard]] std::byte* incoming() const noexcept { return incoming_; }

  /// How much of the outgoing ring is backed, which counts as pinned.
  [[nodiscard]] std::size_t backed() const noexcept { return least_.amount() + more_.amount(); }
  /// Returns whether that much is now backed.
  bool back(std::size_t bytes) noexcept;
  /// Gives back all that `back` took.
  void shrink() noexcept;

 private:
  registry& limits_;
  budget::ticket least_;
  budget::ticket more_;
  mapping mapped_;
  std::byte* outgoing_;
  std::byte* incoming_;
};

}  // namespace cofab::detail
