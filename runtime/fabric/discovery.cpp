#include "fabric/discovery.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

// The library writes structures of the size that this version has, so it must not exceed the headers'.
constexpr std::uint32_t api_version = FI_VERSION(1, 17);

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::vector<candidate> candidates_of(const std::string& provider) {
  std::vector<candidate> found;
  const info_ptr hints = connected_hints(provider);
  info_ptr all;
  if (quirks_of(provider, fi_version(), false).native_atomics) {
    hints->caps |= FI_ATOMIC;
    all = query(*hints);
    hints->caps &= ~FI_ATOMIC;
  }
  if (!all) all = query(*hints);

  for (const fi_info* info = all.get(); info; info = info->next) {
    const bool is_ip = info->addr_format == FI_SOCKADDR_IN || info->addr_format == FI_SOCKADDR_IN6;
    if (!is_ip || !info->src_addr || info->ep_attr->protocol == FI_PROTO_RDMA_CM_IB_XRC) continue;
    const quirks row = quirks_of(info->fabric_attr->prov_name, fi_version(), info->ep_attr->protocol == FI_PROTO_IWARP);
    auto same = std::ranges::find_if(found, [&](const candidate& known) {
      return !row.domain_per_device || std::strcmp(known.info->domain_attr->name, info->domain_attr->name) == 0;
    });
    if (same == found.end()) same = found.insert(same, {duplicate(*info), row, {}, {}});
    if (row.domain_per_device) same->addresses.emplace_back(info->src_addr);
  }
  return found;
}

[[noreturn]] void explain_missing(const std::string& provider) {
  std::set<std::string> usable;
  const info_ptr all = query(*connected_hints({}));
  for (const fi_info* info = all.get(); info; info = info->next) {
    if (objection_to(info->fabric_attr->prov_name).empty()) usable.emplace(info->fabric_attr->prov_name);
  }
  raise(errc::provider_unavailable,
        "the provider {:?} is unknown here, or has no active NIC with an IP address; those available are [{}]. Set "
        "options::provider or COFAB_PROVIDER to one of them, check FI_PROVIDER, or run cofab doctor",
        provider, fmt::join(usable, ", "));
}

void keep_named(std::vector<candidate>& candidates, const std::vector<std::string>& wanted) {
  std::set<std::string> known;
  for (candidate& next : candidates) {
    if (next.row.domain_per_device) {
      const std::string device = next.info->domain_attr->name;
      known.insert(device);
      std::erase_if(next.addresses, [&](const socket_address& address) {
        const std::string& name = *known.insert(interface_of(address)).first;
        return !contains(wanted, device) && !contains(wanted, name);
      });
      continue;
    }
    for (const interface_address& entry : interface_addresses()) {
      known.insert(entry.name);
      if (contains(wanted, entry.name)) next.interfaces.push_back(entry.name);
    }
  }
  known.erase("");
  for (const std::string& name : wanted) {
    if (name.empty() || !known.contains(name)) {
      raise(errc::provider_unavailable,
            "the NIC {:?} is unknown, down, or has no IP address; those available are [{}]. Set options::nics or "
            "COFAB_NICS to some of them, or run cofab doctor",
            name, fmt::join(known, ", "));
    }
  }
  std::erase_if(candidates, [](const candidate& next) { return next.addresses.empty() && next.interfaces.empty(); });
}

}  // namespace

info_ptr connected_hints(const std::string& provider) {
  info_ptr hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_RMA;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = FI_EP_MSG;
  hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_WAW;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  // Regions are registered and revoked from any thread.
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  if (!provider.empty()) hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  return hints;
}

info_ptr query(const fi_info& hints, std::uint64_t flags) {
  fi_info* found = nullptr;
  const int status = fi_getinfo(api_version, nullptr, nullptr, flags, &hints, &found);
  if (status != -FI_ENODATA) check(status, "fi_getinfo");
  return info_ptr(found);
}

std::vector<candidate> discover(const settings& config) {
  if (const std::string_view reason = objection_to(config.provider); !reason.empty()) {
    raise(errc::provider_unavailable, "the provider {:?} is refused because {}: use tcp", config.provider, reason);
  }
  std::vector<candidate> found = candidates_of(config.provider.empty() ? "verbs" : config.provider);
  if (config.provider.empty()) std::ranges::move(candidates_of("tcp"), std::back_inserter(found));
  if (found.empty()) explain_missing(config.provider.empty() ? "tcp" : config.provider);
  if (!config.nics.empty()) keep_named(found, config.nics);
  return found;
}

}  // namespace cofab::detail::fabric
