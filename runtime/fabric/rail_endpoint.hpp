#pragma once

#include "fabric/connectionless_parts.hpp"
#include "memory/budget.hpp"

namespace cofab::detail::fabric {

/// A domain of a connectionless provider whose device checks keys. Only rails are on it, so no shared endpoint, which
/// anyone may reach, ever accepts a key of a user's memory.
struct rail_device {
  /// Null if rails are turned off, or the provider never has them. Throws cofab::error with the reason why this device
  /// can have none.
  static std::shared_ptr<rail_device> open(const candidate& chosen, const settings& config);

  /// Whether it can have an endpoint at this local address.
  [[nodiscard]] bool serves(const socket_address& local) const;

  std::shared_ptr<nic> on;
  std::uint32_t index = 0;  // Among the network's domains.
  /// An endpoint can lock tens of MiB for the provider's own buffers.
  budget endpoints{32};
};

/// An endpoint for one rail. Destroying it stops all RMA, in both directions.
struct rail_endpoint {
  /// May block. Throws cofab::error.
  rail_endpoint(const nic& on, const socket_address& local);

  /// What the provider pins for one, where that is known.
  static std::size_t pinned_bytes(const quirks& row) noexcept;
  static std::size_t most_posts(const quirks& row) noexcept;

  stray_errors errors;
  owned<fid_av> addresses;
  waitable_queue completions;
  owned<fid_ep> endpoint;
};

}  // namespace cofab::detail::fabric
