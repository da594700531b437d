// What `cofab doctor` needs to know of libfabric. It is part of the tool, not of the library.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "fabric/facts.hpp"
#include "link/address.hpp"
#include "memory/domain.hpp"
#include "support/settings.hpp"

namespace cofab::detail::fabric {

struct provider_survey {
  std::string name;
  std::set<std::string> endpoint_types;
  std::set<std::string> nics;              // libfabric's domains. None if it finds no hardware or is filtered out.
  std::string ruled_out;                   // Why a runtime could not be made on it; empty if one could.
  std::optional<context_limits> scalable;  // Only if a scalable endpoint really opened.
};

/// A domain that a runtime would open.
struct nic_survey {
  std::shared_ptr<domain> opened;
  bool is_device = false;
  bool may_cache = false;
  bool serves_loopback = false;
  std::vector<socket_address> addresses;  // A device's own.
  std::vector<std::string> interfaces;    // Those that a software domain is limited to; empty for all.
  std::string why_no_rails;               // Only of a connectionless device that might have had them.
};

/// Every provider that libfabric has, and those that cofab looks for. Throws cofab::error.
std::vector<provider_survey> survey_providers();

/// Throws what a runtime with these settings would.
std::vector<nic_survey> survey_nics(const settings& config);

}  // namespace cofab::detail::fabric
