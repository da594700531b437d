#pragma once

#include <cstddef>
#include <cstdint>

namespace cofab::detail {

/// Decides when a lane's reader is ready for a large message, by the tag of its offer. Those behind it wait too.
class message_gate {
 public:
  /// A message may be `whole` before it is wanted, if it went into the memory of an early grant.
  [[nodiscard]] virtual bool holds_back(std::uint64_t tag, std::size_t size, bool whole) const noexcept = 0;
  /// Whether the reader has memory for an early grant.
  [[nodiscard]] virtual bool has_room_to_spare() const noexcept = 0;

 protected:
  ~message_gate() = default;
};

}  // namespace cofab::detail
