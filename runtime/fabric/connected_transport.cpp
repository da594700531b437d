#include "fabric/connected_transport.hpp"

#include <rdma/rdma_cma.h>

#include <algorithm>
#include <cstring>

#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

/// A wildcard may take several endpoints.
struct endpoint_set final : listening_point {
  [[nodiscard]] socket_address address() const noexcept override { return bound; }

  socket_address bound;
  std::vector<std::unique_ptr<passive_endpoint>> endpoints;
};

[[noreturn]] void refuse_unused_nic() {
  raise(errc::address_not_available, "the request came in on a NIC that is not in use");
}

socket_address source_of(const dial_request& wanted) {
  return wanted.source.valid() ? wanted.source : route_source(wanted.peer);
}

// Fills the kernel's neighbour cache, so that the same call inside fi_endpoint returns at once.
void resolve_neighbour(socket_address source, socket_address peer) {
  constexpr int timeout_ms = 2000;
  rdma_cm_id* raw = nullptr;
  check(::rdma_create_id(nullptr, &raw, nullptr, RDMA_PS_TCP) == 0 ? 0 : -errno, "rdma_create_id");
  const std::unique_ptr<rdma_cm_id, int (*)(rdma_cm_id*)> id(raw, &::rdma_destroy_id);
  if (::rdma_resolve_addr(raw, const_cast<sockaddr*>(source.data()), const_cast<sockaddr*>(peer.data()), timeout_ms) !=
      0) {
    raise(errc::unreachable, "{} does not answer on the RDMA network ({})", peer.text(),
          std::generic_category().message(errno));
  }
}

}  // namespace

connected_transport::connected_transport(loop& owner, std::shared_ptr<registry> memory,
                                         const std::vector<numbered_nic>& nics, settings config)
    : queue_pair_transport(owner, std::move(memory)), config_(std::move(config)) {
  for (const numbered_nic& next : nics) nics_.push_back({next, {}, {}});
}

connected_transport::nic_queues& connected_transport::nic_for(const socket_address& local) {
  const auto found = std::ranges::find_if(nics_, [&](const nic_queues& next) { return next.on->serves(local); });
  if (found == nics_.end()) refuse_local_address(local);
  if (config_.provider.empty() && config_.nics.empty() && !found->on->row().domain_per_device) warn_of_fallback(local);
  return *found;
}

endpoint_place connected_transport::place_on(nic_queues& chosen, bool dialling) {
  const quirks& row = chosen.on->row();
  endpoint_place place{chosen.on, chosen.index, nullptr, nullptr, dialling && row.event_queue_per_dial};
  if (!place.events_are_private) place.events = chosen.events.lock();
  if (!place.events || place.events->failed()) {
    place.events = std::make_shared<event_queue>(owner_, chosen.on);
    if (!row.events_follow_data) place.events->wait_by_itself();
    if (!place.events_are_private) chosen.events = place.events;
  }

  std::erase_if(chosen.completions, [](const auto& queue) { return queue.expired(); });
  for (const auto& known : chosen.completions) {
    place.completions = known.lock();
    if (place.completions->has_room()) return place;
  }
  place.completions = std::make_shared<completion_queue>(owner_, config_.spin, chosen.on, chosen.completions.empty(),
                                                         row.events_follow_data ? place.events : nullptr);
  chosen.completions.emplace_back(place.completions);
  return place;
}

// A wildcard is one endpoint on a software domain, and one for each address of each device: verbs' own wildcard depends
// on its version, and knows nothing of the nics option.
std::vector<connected_transport::planned_listener> connected_transport::plan_listeners(const socket_address& address) {
  if (!address.is_wildcard()) return {{nic_for(address).on, address}};
  // A device that holds the port on its own interface leaves a software domain only the other addresses.
  const bool one_by_one =
      std::ranges::any_of(nics_, [](const nic_queues& next) { return next.on->row().takes_tcp_port; });
  std::vector<planned_listener> plan;
  for (const interface_address& local : interface_addresses()) {
    const auto found =
        std::ranges::find_if(nics_, [&](const nic_queues& next) { return next.on->serves(local.address); });
    const bool in_family = address.family() == AF_INET6 || local.address.family() == AF_INET;
    if (!in_family || found == nics_.end() || local.address.is_link_local()) continue;
    if (one_by_one || found->on->row().domain_per_device) plan.push_back({found->on, local.address});
  }
  if (!one_by_one && !nics_.back().on->row().domain_per_device) plan.push_back({nics_.back().on, address});
  if (plan.empty()) raise(errc::address_not_available, "no NIC in use has an address of that family: run cofab doctor");
  return plan;
}

std::unique_ptr<listening_point> connected_transport::listen(const socket_address& address,
                                                             request_handler on_request) {
  const std::vector<planned_listener> plan = plan_listeners(address);
  using enum listening_point::share;
  const auto on_device = [](const planned_listener& next) { return next.on->row().domain_per_device; };
  const scoped_traffic_class in_scope(config_.traffic_class);
  // The port that one endpoint picks may be taken for another.
  for (int attempts_left = address.port() == 0 ? 16 : 1;;) {
    try {
      auto made = std::make_unique<endpoint_set>();
      made->bound = address;
      made->on_devices = std::ranges::all_of(plan, on_device)   ? all
                         : std::ranges::any_of(plan, on_device) ? some
                                                                : none;
      for (const planned_listener& next : plan) {
        const info_ptr info = with_addresses(next.on->info(), next.address.with_port(made->bound.port()), {});
        made->endpoints.push_back(
            std::make_unique<passive_endpoint>(owner_, next.on, *info, config_, on_request, *made));
        made->bound = address.with_port(made->endpoints.front()->address().port());
      }
      return made;
    } catch (const error& failure) {
      if (failure.code() != errc::address_in_use || --attempts_left == 0) throw;
    }
  }
}

std::unique_ptr<listening_point> connected_transport::listen_shared(const socket_address& address,
                                                                    request_handler on_request) {
  const auto refuse = [](std::string_view cause) {
    raise(errc::not_supported,
          "reuse_port is set, and {}: leave it unset, and start the new process once the old one has begun to drain",
          cause);
  };
  for (const planned_listener& next : plan_listeners(address)) {
    const std::string& provider = next.on->traits().provider;
    if (next.on->row().domain_per_device || !runs_in_a_copy(provider))
      refuse(fmt::format("the provider {} cannot share a port", provider));
  }
  if (const std::string cause = why_no_copy(); !cause.empty())
    refuse("sharing a port needs a copy of libfabric, and none can be made, as " + cause);
  const scoped_port_sharing in_scope;
  return listen(address, std::move(on_request));
}

connected_transport::nic_queues& connected_transport::nic_for(const connection_request& request) {
  const auto& asked = static_cast<const fabric_request&>(request);
  // Two devices can share a fabric's name, so a request is matched by its domain's.
  const bool on_device = asked.listened_on().row().domain_per_device;
  const auto found = std::ranges::find_if(nics_, [&](const nic_queues& next) {
    if (next.on->row().domain_per_device != on_device) return false;
    return !on_device || std::strcmp(next.on->info().domain_attr->name, asked.info().domain_attr->name) == 0;
  });
  if (found == nics_.end()) refuse_unused_nic();
  return *found;
}

std::unique_ptr<queue_pair> connected_transport::accept_pair(std::unique_ptr<connection_request>& request) {
  nic_queues& chosen = nic_for(*request);
  auto made =
      std::make_unique<connected_endpoint>(place_on(chosen, false), static_cast<fabric_request&>(*request).info());
  // A request to a wildcard tcp listener does not say where it came in; only its endpoint does.
  if (!config_.nics.empty() && !chosen.on->serves(made->local())) refuse_unused_nic();
  made->answer(std::move(request));
  return made;
}

bool connected_transport::reaches_by_device(const socket_address& peer) {
  return nics_.front().on->row().domain_per_device && nic_for(route_source(peer)).on->row().domain_per_device;
}

std::function<void()> connected_transport::preparation(const dial_request& wanted) {
  if (!nics_.front().on->row().endpoint_resolves) return {};
  const socket_address source = source_of(wanted);
  if (!nic_for(source).on->row().endpoint_resolves) return {};
  return [source, peer = wanted.peer] { resolve_neighbour(source, peer); };
}

std::unique_ptr<queue_pair> connected_transport::dial_pair(const dial_request& wanted) {
  const socket_address source = source_of(wanted);
  nic_queues& routed = nic_for(source);
  const scoped_traffic_class in_scope(config_.traffic_class);
  const info_ptr info =
      with_addresses(routed.on->info(), routed.on->row().domain_per_device ? source : wanted.source, wanted.peer);
  if (!wanted.isolated) return std::make_unique<connected_endpoint>(place_on(routed, true), *info);
  nic_queues apart{{std::make_shared<nic>(routed.on->about()), routed.index}, {}, {}};
  return std::make_unique<connected_endpoint>(place_on(apart, true), *info);
}

std::vector<nic_address> connected_transport::addresses() {
  std::vector<nic_address> found;
  for (const interface_address& local : interface_addresses()) {
    if (local.loopback || local.address.is_link_local()) continue;
    const auto on = std::ranges::find_if(nics_, [&](const nic_queues& next) { return next.on->serves(local.address); });
    if (on != nics_.end()) found.push_back({local, on->index});
  }
  return found;
}

std::shared_ptr<interface_watch> connected_transport::watch_interfaces() {
  return interface_watch::shared(watch_, owner_);
}

}  // namespace cofab::detail::fabric
