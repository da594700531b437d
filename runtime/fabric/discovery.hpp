// Which providers and NICs there are, and which of them a runtime's settings select.
#pragma once

#include "fabric/handles.hpp"
#include "fabric/provider_table.hpp"
#include "support/settings.hpp"

namespace cofab::detail::fabric {

/// A domain that could be opened.
struct candidate {
  info_ptr info;
  quirks row;
  std::vector<socket_address> addresses;  // A device's own; empty for a software domain, which serves any.
  std::vector<std::string> interfaces;    // Those that a software domain is limited to; empty for all.
};

/// What cofab asks of a provider with connected endpoints.
info_ptr connected_hints(const std::string& provider);

/// Null if nothing matches.
info_ptr query(const fi_info& hints, std::uint64_t flags = 0);

/// Devices come before software domains. Throws errc::provider_unavailable.
std::vector<candidate> discover(const settings& config);

}  // namespace cofab::detail::fabric
