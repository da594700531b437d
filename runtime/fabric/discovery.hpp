// Which providers and NICs there are, and which of them a runtime's settings select.
#pragma once

#include "fabric/facts.hpp"
#include "fabric/handles.hpp"
#include "fabric/provider_table.hpp"
#include "support/settings.hpp"

namespace cofab::detail::fabric {

/// A domain that could be opened.
struct candidate {
  info_ptr info;
  quirks row;
  std::vector<socket_address> addresses;  // A device's own; empty for a software domain, which serves any.
  std::vector<std::string> interfaces;    // Those that it is limited to; empty for all.

  [[nodiscard]] bool connectionless() const noexcept { return info->ep_attr->type == FI_EP_RDM; }
  /// Whether traffic from this local address belongs on this domain. A device without IP addresses serves any.
  [[nodiscard]] bool serves(const socket_address& local) const;
};

/// Says so, once, if an address that tcp is about to serve is on an RDMA device.
void warn_of_fallback(const socket_address& local);

/// How many domains of one candidate a group has. Its threads take them in turn.
std::size_t domains_for_threads(const quirks& row, std::size_t threads, std::size_t devices) noexcept;

/// Throws errc::address_not_available.
[[noreturn]] void refuse_local_address(const socket_address& local);

/// Throws errc::not_supported.
[[noreturn]] void refuse_scalable(std::string_view provider);

/// What cofab asks of a provider, for each kind of endpoint.
info_ptr connected_hints(const std::string& provider);
info_ptr connectionless_hints(const std::string& provider);

/// A session names its context in one byte.
constexpr std::size_t most_contexts = 256;

/// Nothing unless a scalable endpoint really opens.
std::optional<context_limits> scalable_limits(const fi_info& offer);

/// Null if nothing matches.
info_ptr query(const fi_info& hints, std::uint64_t flags = 0);

/// Devices come before software domains. Throws errc::provider_unavailable.
std::vector<candidate> discover(const settings& given);

}  // namespace cofab::detail::fabric
