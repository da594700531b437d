#include "fabric/discovery.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>
#include <utility>

#include "fabric/rdma_ports.hpp"
#include "fabric/unusable_providers.hpp"
#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

// libfabric writes structures of the size that the requested version has, so that must not be newer than our headers.
// Nor should it be older than need be: efa hides its device's RDMA from a program that asks for an old version.
std::uint32_t api_version() {
  return std::min<std::uint32_t>(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), libfabric().version);
}

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

info_ptr hints_for(const std::string& provider, fi_ep_type type) {
  info_ptr hints(libfabric().dupinfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = type;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  // Regions are registered and revoked from any thread, and the runtimes of a group share a domain.
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  if (!provider.empty()) hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  return hints;
}

/// With the capabilities that are used where they are there.
info_ptr offers_of(const std::string& provider, bool connectionless) {
  const info_ptr hints = connectionless ? connectionless_hints(provider) : connected_hints(provider);
  const quirks row =
      quirks_of(provider, libfabric().version, connectionless ? link_form::connectionless : link_form::connected);
  const std::uint64_t needed = hints->caps;
  hints->caps |= (row.native_atomics ? FI_ATOMIC : 0) | (row.scalable ? FI_NAMED_RX_CTX : 0);
  if (info_ptr all = query(*hints)) return all;
  hints->caps = needed;
  return query(*hints);
}

link_form form_of(const fi_info& info) noexcept {
  if (info.ep_attr->type == FI_EP_RDM) return link_form::connectionless;
  return info.ep_attr->protocol == FI_PROTO_IWARP ? link_form::iwarp : link_form::connected;
}

std::vector<candidate> candidates_of(const std::string& provider, bool connectionless) {
  std::vector<candidate> found;
  const info_ptr all = offers_of(provider, connectionless);
  for (const fi_info* info = all.get(); info; info = info->next) {
    const socket_address address = socket_address_of(*info);
    if (info->ep_attr->protocol == FI_PROTO_RDMA_CM_IB_XRC || (!address.valid() && !connectionless)) continue;
    // One name can bring several providers, such as tcp and tcp;ofi_rxm. The first is libfabric's choice.
    const std::string_view name = info->fabric_attr->prov_name;
    if (!objection_to(name).empty() || (!found.empty() && name != found.front().info->fabric_attr->prov_name)) continue;
    const quirks row = quirks_of(name, libfabric().version, form_of(*info));
    if (row.unusable_fabric == info->fabric_attr->name || (row.connectionless_only && !connectionless)) continue;
    auto same = std::ranges::find_if(found, [&](const candidate& known) {
      return !row.domain_per_device || std::strcmp(known.info->domain_attr->name, info->domain_attr->name) == 0;
    });
    if (same == found.end()) same = found.insert(same, {duplicate(*info), row, {}, {}});
    if (row.domain_per_device && address.valid()) same->addresses.push_back(address);
  }
  return found;
}

// Sessions would otherwise take tcp without a word.
void warn_of_unused_devices(const std::vector<candidate>& usable) {
  static std::atomic_flag warned;
  if (!usable.empty() || active_rdma_devices().empty() || warned.test_and_set()) return;
  log(log_level::warning,
      "sessions go over tcp, though the RDMA devices [{}] are active. verbs cannot be used, as {}: run cofab doctor, "
      "or "
      "set COFAB_PROVIDER=tcp",
      fmt::join(active_rdma_devices(), ", "), why_unusable("verbs"));
}

std::vector<candidate> candidates_for(const settings& config) {
  const bool connectionless = config.endpoints.value_or(endpoint_kind::connected) != endpoint_kind::connected;
  if (config.provider.empty() || config.provider.starts_with("verbs")) look_for_new_devices();
  if (!config.provider.empty()) {
    std::vector<candidate> found = candidates_of(config.provider, connectionless);
    if (found.empty() && !config.endpoints) found = candidates_of(config.provider, true);
    if (found.empty() || !found.front().row.domain_per_device || !devices_are_inherited()) return found;
    raise(
        errc::process_changed,
        "the provider {:?} cannot be used, since this process was forked after its parent had opened the devices: fork "
        "before the first runtime is made, or start a new program",
        config.provider);
  }
  std::vector<candidate> found;
  if (!devices_are_inherited()) warn_of_unused_devices(found = candidates_of("verbs", connectionless));
  std::ranges::move(candidates_of("tcp", connectionless), std::back_inserter(found));
  return found;
}

// fi_freeinfo frees it with free().
void set_auth_key(fi_domain_attr& domain, std::span<const std::byte> key) {
  std::free(std::exchange(domain.auth_key, static_cast<std::uint8_t*>(std::malloc(key.size()))));
  if (!domain.auth_key) throw std::bad_alloc();
  std::memcpy(domain.auth_key, key.data(), key.size());
  domain.auth_key_size = key.size();
}

[[noreturn]] void explain_missing(const std::string& provider, std::optional<endpoint_kind> kind) {
  if (kind && !candidates_of(provider, kind == endpoint_kind::connected).empty()) {
    raise(errc::not_supported,
          "the provider {:?} has no {} endpoints: leave options::endpoints and COFAB_ENDPOINTS unset", provider,
          detail::name_of(*kind));
  }
  std::set<std::string> usable = provider_names();
  std::erase_if(usable, [](const std::string& name) {
    const std::string carrier = name == "shm" ? "tcp" : name;  // Sessions in shared memory begin on tcp.
    return candidates_of(carrier, false).empty() && candidates_of(carrier, true).empty();
  });
  raise(
      errc::provider_unavailable,
      "the provider {:?} cannot be used, as {}. Mend that, set options::provider or COFAB_PROVIDER to one of [{}], or "
      "run cofab doctor",
      provider, why_unusable(provider), fmt::join(usable, ", "));
}

void keep_named(std::vector<candidate>& candidates, const std::vector<std::string>& wanted) {
  std::set<std::string> known;
  for (candidate& next : candidates) {
    if (next.row.domain_per_device) {
      const std::string device = next.info->domain_attr->name;
      known.insert(device);
      if (!contains(wanted, device)) next.interfaces = wanted;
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
  std::erase_if(candidates, [](const candidate& next) {
    return next.row.domain_per_device ? !next.interfaces.empty() && next.addresses.empty() : next.interfaces.empty();
  });
}

}  // namespace

bool candidate::serves(const socket_address& local) const {
  const auto is_named = [&] { return interfaces.empty() || contains(interfaces, interface_of(local)); };
  if (!row.domain_per_device) return is_named();
  if (addresses.empty() ||
      std::ranges::any_of(addresses, [&](const socket_address& own) { return own.same_host(local); })) {
    return true;
  }
  // The address may have been given to the device after it was discovered.
  return !local.is_loopback() && !local.is_wildcard() && rdma_device_of(local) == info->domain_attr->name && is_named();
}

void warn_of_fallback(const socket_address& local) {
  if (local.is_loopback() || local.is_wildcard()) return;
  const std::set<std::string> active = active_rdma_devices();
  const std::string device = active.empty() ? "" : rdma_device_of(local);
  static std::atomic_flag warned;
  if (!active.contains(device) || warned.test_and_set()) return;
  log(log_level::warning, "{} is on the RDMA device {}, yet goes over tcp: {}", local.host(), device,
      devices_are_inherited() ? "this process was forked after its parent had opened the device"
                              : "the device was not usable when this runtime was made, so make another");
}

std::size_t domains_for_threads(const quirks& row, std::size_t threads, std::size_t devices) noexcept {
  if (row.threads_share_domain) return 1;
  // A descriptor holds two keys for each of a device's domains.
  constexpr std::size_t most_device_domains = 64;
  return row.domain_per_device ? std::clamp<std::size_t>(most_device_domains / devices, 1, threads) : threads;
}

void refuse_local_address(const socket_address& local) {
  raise(errc::address_not_available,
        "the local address {} is on no NIC that this runtime uses: check the provider and nics options (verbs never "
        "serves loopback), or run cofab doctor",
        local.text());
}

void refuse_scalable(std::string_view provider) {
  raise(errc::not_supported,
        "the provider {:?} has no scalable endpoints: use the default, in which each thread has endpoints of its own "
        "(no options::endpoints, COFAB_ENDPOINTS or --scalable), or a provider that cofab doctor shows them for",
        provider);
}

std::string libfabric_version() {
  return fmt::format("{}.{}", FI_MAJOR(libfabric().version), FI_MINOR(libfabric().version));
}

info_ptr connected_hints(const std::string& provider) {
  info_ptr hints = hints_for(provider, FI_EP_MSG);
  hints->caps |= FI_RMA;
  hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_WAW;
  return hints;
}

// Messages only, in any order. A sender does not know how many receives are posted, so the provider must hold back or
// buffer what finds none.
info_ptr connectionless_hints(const std::string& provider) {
  info_ptr hints = hints_for(provider, FI_EP_RDM);
  hints->domain_attr->mr_mode |= FI_MR_ENDPOINT;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  return hints;
}

// It opens one to be sure, since verbs reports limits for scalable endpoints and then refuses to open any.
std::optional<context_limits> scalable_limits(const fi_info& offer) {
  const context_limits limits{std::min(offer.domain_attr->max_ep_tx_ctx, most_contexts),
                              std::min(offer.domain_attr->max_ep_rx_ctx, most_contexts)};
  if (limits.transmit <= 1 && limits.receive <= 1) return std::nullopt;
  const info_ptr info = duplicate(offer);
  info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = 1;
  try {
    const auto fabric = open_fabric(*info);
    const auto on =
        open<fid_domain>("fi_domain", [&](auto out) { return fi_domain(fabric.get(), info.get(), out, nullptr); });
    open<fid_ep>("fi_scalable_ep", [&](auto out) { return fi_scalable_ep(on.get(), info.get(), out, nullptr); });
    return limits;
  } catch (const error&) {
    return std::nullopt;
  }
}

info_ptr query(const fi_info& hints, std::uint64_t flags) {
  fi_info* found = nullptr;
  const char* const provider = hints.fabric_attr->prov_name;
  const int status =
      libfabric_for(provider ? provider : "").getinfo(api_version(), nullptr, nullptr, flags, &hints, &found);
  if (status != -FI_ENODATA) check(status, "fi_getinfo");
  return info_ptr(found);
}

// Ends that will share memory meet over tcp first.
std::vector<candidate> discover(const settings& given) {
  settings config = given;
  if (given.ring_only()) {
    if (is_scalable(given.endpoints)) refuse_scalable(given.provider);
    config.provider = "tcp";
    config.endpoints = endpoint_kind::connected;
  }
  if (const std::string_view reason = objection_to(config.provider); !reason.empty()) {
    raise(errc::provider_unavailable, "the provider {:?} is refused because {}: use tcp", config.provider, reason);
  }
  std::vector<candidate> found = candidates_for(config);
  if (found.empty()) explain_missing(config.provider.empty() ? "tcp" : config.provider, config.endpoints);
  if (!config.nics.empty()) keep_named(found, config.nics);
  for (const candidate& next : found) {
    if (!config.auth_key.empty()) set_auth_key(*next.info->domain_attr, config.auth_key);
  }
  return found;
}

}  // namespace cofab::detail::fabric
