#include "fabric/unusable_providers.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "fabric/discovery.hpp"

namespace cofab::detail::fabric {
namespace {

/// One of the things that `connectionless_hints` asks for, which is the least that cofab can use.
struct demand {
  std::string_view text;
  void (*relax)(fi_info& hints);
};

// The endpoint type is first because a provider's other attributes depend on it.
constexpr std::array demands{
    demand{"reliable endpoints (FI_EP_MSG or FI_EP_RDM)", [](fi_info& hints) { hints.ep_attr->type = FI_EP_UNSPEC; }},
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
std::vector<info_ptr> offers_without(const std::string& provider, const demand_set& relaxed) {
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
    if (!offers_without(provider, relaxed).empty()) continue;
    relaxed.insert(&next);
    unmet.push_back(next.text);
  }
  return unmet;
}

std::string in_capitals(std::string_view text) {
  std::string result(text);
  for (char& next : result) next = static_cast<char>(std::toupper(static_cast<unsigned char>(next)));
  return result;
}

// FI_PROVIDER lists the providers to keep, or after a ^ those to leave out.
bool filter_hides(std::string_view filter, const std::string& core) {
  const bool leaves_out = filter.starts_with('^');
  std::string names = fmt::format(",{},", in_capitals(filter.substr(leaves_out ? 1 : 0)));
  if (!leaves_out) std::ranges::replace(names, ';', ',');
  return leaves_out == (names.find(fmt::format(",{},", core)) != std::string::npos);
}

}  // namespace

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

std::vector<info_ptr> all_offers_of(const std::string& provider) { return offers_without(provider, all_demands()); }

std::map<std::string, std::string> hiding_variables(std::string_view provider) {
  const std::string core = in_capitals(provider.substr(0, provider.find(';')));
  std::map<std::string, std::string> found;
  for (const std::string& name :
       {std::string("FI_PROVIDER"), fmt::format("FI_{}_IFACE", core), fmt::format("FI_{}_DEVICE_NAME", core)}) {
    const char* const value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): only read
    if (value && *value != '\0' && (name != "FI_PROVIDER" || filter_hides(value, core))) found.emplace(name, value);
  }
  return found;
}

std::string why_unusable(const std::string& provider) {
  if (const std::string_view objection = objection_to(provider); !objection.empty()) return std::string(objection);
  if (provider.starts_with("ofi_")) return "it is only a layer, and runs over no provider that cofab can use";
  std::vector<std::string> hiding;
  for (const auto& [name, value] : hiding_variables(provider)) hiding.push_back(fmt::format("{}={:?}", name, value));
  if (!hiding.empty()) return fmt::format("it has no NIC to offer under {}", fmt::join(hiding, " and "));
  const std::vector<info_ptr> offers = all_offers_of(provider);
  if (offers.empty()) {
    const std::string core = provider.substr(0, provider.find(';'));
    if (!all_offers_of(core).empty()) return fmt::format("libfabric has no such layer over {}", core);
    if (provider_names().contains(core)) return "it finds no active NIC";
    return fmt::format("libfabric {} has no provider of that name", libfabric_version());
  }
  // It never has connectionless endpoints of its own, so the demands would tell nothing.
  if (provider == "verbs") return "it offers only unreliable endpoints, as it does for a device without an IP address";
  if (const auto unmet = unmet_demands(provider); !unmet.empty())
    return fmt::format("it lacks {}", fmt::join(unmet, ", "));
  return fmt::format("cofab cannot use its fabric {:?}", std::string_view(offers.front()->fabric_attr->name));
}

}  // namespace cofab::detail::fabric
