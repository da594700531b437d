#include "fabric/survey.hpp"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>

#include <cofab/error.hpp>

#include "fabric/nic.hpp"
#include "fabric/process.hpp"

namespace cofab::detail::fabric {
namespace {

/// One of the things that `connected_hints` asks for.
struct demand {
  std::string_view text;
  void (*relax)(fi_info& hints);
};

// The endpoint type is first because a provider's other attributes depend on it.
constexpr std::array demands{
    demand{"connected endpoints (FI_EP_MSG)", [](fi_info& hints) { hints.ep_attr->type = FI_EP_UNSPEC; }},
    demand{"messages (FI_MSG)", [](fi_info& hints) { hints.caps &= ~FI_MSG; }},
    demand{"remote memory access (FI_RMA)", [](fi_info& hints) { hints.caps &= ~FI_RMA; }},
    demand{"ordered sends and writes (FI_ORDER_SAS/SAW/WAW)", [](fi_info& hints) { hints.tx_attr->msg_order = 0; }},
    demand{"thread safety (FI_THREAD_SAFE)", [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_UNSPEC; }},
    demand{"manual progress (FI_PROGRESS_MANUAL)",
           [](fi_info& hints) {
             hints.domain_attr->control_progress = FI_PROGRESS_UNSPEC;
             hints.domain_attr->data_progress = FI_PROGRESS_UNSPEC;
           }},
    demand{"a mode that cofab supports", [](fi_info& hints) { hints.mode = ~std::uint64_t{0}; }},
    demand{"a registration mode that cofab supports",
           [](fi_info& hints) {
             hints.domain_attr->mr_mode |= FI_MR_RAW | FI_MR_MMU_NOTIFY | FI_MR_RMA_EVENT | FI_MR_ENDPOINT | FI_MR_HMEM;
           }},
};

using demand_set = std::set<const demand*>;

info_ptr hints_without(const std::string& provider, const demand_set& relaxed) {
  info_ptr hints = connected_hints(provider);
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

std::optional<candidate> first_candidate(const std::string& provider) {
  settings named;
  named.provider = provider;
  try {
    return std::move(discover(named).front());
  } catch (const error& failure) {
    if (failure.code() != errc::provider_unavailable) throw;
    return std::nullopt;
  }
}

// No hint asks for this, so a runtime learns of its lack only at its first session.
std::string why_unable_to_sleep(const candidate& chosen) {
  try {
    const nic on(chosen);
    fi_cq_attr wanted{};
    wanted.format = FI_CQ_FORMAT_MSG;
    wanted.wait_obj = FI_WAIT_FD;
    const auto queue =
        open<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(on.handle(), &wanted, out, nullptr); });
    int descriptor = -1;
    if (fi_control(&queue->fid, FI_GETWAIT, &descriptor) == -FI_ENOSYS) {
      return "it lacks a descriptor to wait for completions on (FI_WAIT_FD)";
    }
  } catch (const error&) {
    // A shortage is no fault of the provider's, and the other checks report it.
  }
  return {};
}

std::string why_ruled_out(const provider_survey& provider) {
  if (const auto accepted = first_candidate(provider.name)) return why_unable_to_sleep(*accepted);
  if (const std::string_view objection = objection_to(provider.name); !objection.empty()) return std::string(objection);
  if (provider.nics.empty()) {
    const char* const filter = std::getenv("FI_PROVIDER");
    return filter ? fmt::format("it finds no active NIC, or FI_PROVIDER={:?} hides it", std::string_view(filter))
                  : "it finds no active NIC";
  }
  const std::vector<std::string_view> unmet = unmet_demands(provider.name);
  return unmet.empty() ? "none of its NICs has an IP address" : fmt::format("it lacks {}", fmt::join(unmet, ", "));
}

// verbs reports a limit and then refuses the call, so only an endpoint that opens counts.
std::optional<context_limits> scalable_limits(fi_info& info) {
  const context_limits limits{info.domain_attr->max_ep_tx_ctx, info.domain_attr->max_ep_rx_ctx};
  if (limits.transmit <= 1 && limits.receive <= 1) return std::nullopt;
  info.ep_attr->tx_ctx_cnt = info.ep_attr->rx_ctx_cnt = 1;
  try {
    const auto fabric =
        open<fid_fabric>("fi_fabric", [&](auto out) { return fi_fabric(info.fabric_attr, out, nullptr); });
    const auto on =
        open<fid_domain>("fi_domain", [&](auto out) { return fi_domain(fabric.get(), &info, out, nullptr); });
    open<fid_ep>("fi_scalable_ep", [&](auto out) { return fi_scalable_ep(on.get(), &info, out, nullptr); });
    return limits;
  } catch (const error&) {
    return std::nullopt;
  }
}

provider_survey survey_of(const std::string& name) {
  provider_survey found;
  found.name = name;
  for (const info_ptr& offer : offers_of(name, all_demands())) {
    found.nics.emplace(offer->domain_attr->name);
    const bool is_new_type = found.endpoint_types.emplace(fi_tostr(&offer->ep_attr->type, FI_TYPE_EP_TYPE)).second;
    if (is_new_type && !found.scalable) found.scalable = scalable_limits(*offer);
  }
  found.ruled_out = why_ruled_out(found);
  return found;
}

std::set<std::string> provider_names() {
  // libfabric 1.17 does not even list verbs on a host without a device.
  std::set<std::string> names{"tcp", "verbs"};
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

std::string libfabric_version() { return fmt::format("{}.{}", FI_MAJOR(fi_version()), FI_MINOR(fi_version())); }

std::vector<provider_survey> survey_providers() {
  prepare_process();
  std::vector<provider_survey> found;
  for (const std::string& name : provider_names()) found.push_back(survey_of(name));
  return found;
}

std::vector<nic_survey> survey_nics(const settings& config) {
  prepare_process();
  const socket_address loopback = numeric_address({"127.0.0.1"}).value_or(socket_address());
  std::vector<nic_survey> found;
  for (const candidate& chosen : discover(config)) {
    const std::shared_ptr<nic> opened = nic::open(chosen);
    found.push_back({.opened = opened,
                     .is_device = chosen.row.domain_per_device,
                     .may_cache = chosen.row.caches_registrations,
                     .serves_loopback = opened->serves(loopback),
                     .addresses = chosen.addresses,
                     .interfaces = chosen.interfaces});
  }
  return found;
}

}  // namespace cofab::detail::fabric
