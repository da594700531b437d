#include "fabric/survey.hpp"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>

#include <cofab/error.hpp>

#include "fabric/discovery.hpp"
#include "fabric/network.hpp"

namespace cofab::detail::fabric {
namespace {

/// One of the things that `connectionless_hints` asks for, which is the least that cofab can use.
struct demand {
  std::string_view text;
  void (*relax)(fi_info& hints);
};

// The endpoint type is first because a provider's other attributes depend on it.
constexpr std::array demands{
    demand{"reliable endpoints (FI_EP_RDM)", [](fi_info& hints) { hints.ep_attr->type = FI_EP_UNSPEC; }},
    demand{"messages (FI_MSG)", [](fi_info& hints) { hints.caps &= ~FI_MSG; }},
    demand{"protection against overruns (FI_RM_ENABLED)",
           [](fi_info& hints) { hints.domain_attr->resource_mgmt = FI_RM_UNSPEC; }},
    demand{"thread safety (FI_THREAD_SAFE)", [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_UNSPEC; }},
    demand{"manual progress (FI_PROGRESS_MANUAL)",
           [](fi_info& hints) {
             hints.domain_attr->control_progress = FI_PROGRESS_UNSPEC;
             hints.domain_attr->data_progress = FI_PROGRESS_UNSPEC;
           }},
    demand{"a mode that cofab supports", [](fi_info& hints) { hints.mode = ~std::uint64_t{0}; }},
    demand{"a registration mode that cofab supports",
           [](fi_info& hints) {
             hints.domain_attr->mr_mode |= FI_MR_RAW | FI_MR_MMU_NOTIFY | FI_MR_RMA_EVENT | FI_MR_HMEM;
           }},
};

using demand_set = std::set<const demand*>;

info_ptr hints_without(const std::string& provider, const demand_set& relaxed) {
  info_ptr hints = connectionless_hints(provider);
  for (const demand* next : relaxed) next->relax(*hints);
  return hints;
}

demand_set all_demands() {
  demand_set all;
  for (const demand& next : demands) all.insert(&next);
  return all;
}

// Asking for "tcp" also brings "tcp;ofi_rxm", which is surveyed by itself.
std::vector<info_ptr> offers_of(const std::string& provider, const demand_set& relaxed) {
  std::vector<info_ptr> offers;
  const info_ptr all = query(*hints_without(provider, relaxed));
  for (const fi_info* info = all.get(); info; info = info->next) {
    if (provider == info->fabric_attr->prov_name) offers.push_back(duplicate(*info));
  }
  return offers;
}

// A provider may fail several demands, so all are relaxed and then put back one at a time.
std::vector<std::string_view> unmet_demands(const std::string& provider) {
  std::vector<std::string_view> unmet;
  demand_set relaxed = all_demands();
  for (const demand& next : demands) {
    relaxed.erase(&next);
    if (!offers_of(provider, relaxed).empty()) continue;
    relaxed.insert(&next);
    unmet.push_back(next.text);
  }
  return unmet;
}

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

std::string why_ruled_out(const provider_survey& provider) {
  if (is_usable(provider.name)) return {};
  if (const std::string_view objection = objection_to(provider.name); !objection.empty()) return std::string(objection);
  if (provider.nics.empty()) {
    const char* const filter = std::getenv("FI_PROVIDER");
    return filter ? fmt::format("it finds no active NIC, or FI_PROVIDER={:?} hides it", std::string_view(filter))
                  : "it finds no active NIC";
  }
  const std::vector<std::string_view> unmet = unmet_demands(provider.name);
  return unmet.empty() ? "none of its NICs has an IP address" : fmt::format("it lacks {}", fmt::join(unmet, ", "));
}

provider_survey survey_of(const std::string& name) {
  provider_survey found;
  found.name = name;
  // The name stands for cofab's own shared memory, whatever libfabric has under it.
  if (name == "shm") {
    if (!is_usable(name)) found.ruled_out = "its sessions begin on the tcp provider, which is not available";
    return found;
  }
  for (const info_ptr& offer : offers_of(name, all_demands())) {
    found.nics.emplace(offer->domain_attr->name);
    const bool is_new_type =
        found.endpoint_types.emplace(libfabric().tostr(&offer->ep_attr->type, FI_TYPE_EP_TYPE)).second;
    if (is_new_type && !found.scalable) found.scalable = scalable_limits(*offer);
  }
  found.ruled_out = why_ruled_out(found);
  return found;
}

std::set<std::string> provider_names() {
  // libfabric 1.17 does not even list verbs on a host without a device.
  std::set<std::string> names{"shm", "tcp", "verbs"};
  const info_ptr hints = hints_without({}, all_demands());
  for (const std::uint64_t flags : {std::uint64_t{FI_PROV_ATTR_ONLY}, std::uint64_t{0}}) {
    const info_ptr all = query(*hints, flags);
    for (const fi_info* info = all.get(); info; info = info->next) {
      // Layers, hooks and offloads carry no traffic by themselves.
      const std::string_view name = info->fabric_attr->prov_name;
      if (!name.starts_with("ofi_") && !name.starts_with("off_")) names.emplace(name);
    }
  }
  return names;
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
                     .interfaces = chosen.interfaces});
  }
  return found;
}

}  // namespace cofab::detail::fabric
