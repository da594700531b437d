#include "fabric/survey.hpp"

#include <cofab/error.hpp>

#include "fabric/discovery.hpp"
#include "fabric/network.hpp"
#include "fabric/rail_endpoint.hpp"
#include "fabric/unusable_providers.hpp"

namespace cofab::detail::fabric {
namespace {

bool is_usable(const std::string& provider) {
  settings named;
  named.provider = provider;
  try {
    return !discover(named).empty();
  } catch (const error& failure) {
    if (failure.code() != errc::provider_unavailable) throw;
    return false;
  }
}

std::string why_no_rails(const candidate& chosen, const settings& config) {
  try {
    if (chosen.connectionless() && !is_scalable(config.endpoints)) rail_device::open(chosen, config);
    return {};
  } catch (const error& refusal) {
    return refusal.what();
  }
}

provider_survey survey_of(const std::string& name) {
  provider_survey found;
  found.name = name;
  // The name stands for cofab's own shared memory, whatever libfabric has under it.
  if (name == "shm") {
    if (!is_usable(name)) found.ruled_out = "its sessions begin on the tcp provider, which is not available";
    return found;
  }
  for (const info_ptr& offer : all_offers_of(name)) {
    found.nics.emplace(offer->domain_attr->name);
    const bool is_new_type =
        found.endpoint_types.emplace(libfabric().tostr(&offer->ep_attr->type, FI_TYPE_EP_TYPE)).second;
    if (is_new_type && !found.scalable) found.scalable = scalable_limits(*offer);
  }
  if (!is_usable(name)) found.ruled_out = why_unusable(name);
  return found;
}

}  // namespace

std::vector<provider_survey> survey_providers() {
  std::vector<provider_survey> found;
  for (const std::string& name : provider_names()) found.push_back(survey_of(name));
  return found;
}

std::vector<nic_survey> survey_nics(const settings& config) {
  const std::vector<std::shared_ptr<domain>> opened = open_network(config, 1)->domains();
  const socket_address loopback = numeric_address({"127.0.0.1"}).value_or(socket_address());
  std::vector<nic_survey> found;
  for (const candidate& chosen : discover(config)) {
    found.push_back({.opened = opened.at(found.size()),
                     .is_device = chosen.row.domain_per_device,
                     .may_cache = chosen.row.caches_registrations,
                     .serves_loopback = chosen.serves(loopback),
                     .addresses = chosen.addresses,
                     .interfaces = chosen.interfaces,
                     .why_no_rails = why_no_rails(chosen, config)});
  }
  return found;
}

}  // namespace cofab::detail::fabric
