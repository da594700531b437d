#include "fabric/connectionless_network.hpp"

#include "fabric/direct_link.hpp"
#include "fabric/packet_port.hpp"
#include "link/interfaces.hpp"
#include "link/packet/staged_link.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

// libfabric lets too many contexts through on some providers, and fails much later.
void check_scalable(const candidate& chosen, const endpoint_shape& shape) {
  const std::string_view provider = chosen.info->fabric_attr->prov_name;
  const std::optional<context_limits> limits = scalable_limits(*chosen.info);
  if (!limits) refuse_scalable(provider);
  const bool transmit = shape.senders > limits->transmit;
  if (!transmit && shape.receivers <= limits->receive) return;
  raise(errc::limit_reached,
        "{0} {1} contexts were asked for, and a scalable endpoint of the provider {2:?} has at most {3}: run at most "
        "{3} threads, or use the default endpoints",
        shape.senders, transmit ? "transmit" : "receive", provider, transmit ? limits->transmit : limits->receive);
}

/// Where on a NIC a session's packets leave from. The address is valid only for a provider that runs over IP.
struct origin {
  std::uint32_t nic;
  socket_address local;

  [[nodiscard]] std::pair<std::uint32_t, std::string> key() const { return {nic, local.text()}; }
};

std::shared_ptr<rail_device> try_rail_device(const candidate& chosen, const settings& config) {
  try {
    return rail_device::open(chosen, config);
  } catch (const error& refusal) {
    log(log_level::info, "{} has no rails, so all data is copied: {}", chosen.info->domain_attr->name, refusal.what());
    return nullptr;
  }
}

/// Domains and endpoints are opened when a session first needs them, since over IP they depend on the local address.
class connectionless_network final : public network, public std::enable_shared_from_this<connectionless_network> {
 public:
  connectionless_network(const settings& chosen, std::vector<candidate> found, std::size_t members)
      : config(chosen), candidates(std::move(found)), members_(members) {
    if (is_scalable(config.endpoints)) {
      shape_ = {true, members, config.endpoints == endpoint_kind::scalable ? members : 1};
    }
    for (const candidate& next : candidates) {
      if (shape_.scalable) check_scalable(next, shape_);
      const char* const provider = next.info->fabric_attr->prov_name;
      staged.push_back(std::make_shared<staged_domain>(
          provider, next.row.domain_per_device ? next.info->domain_attr->name : provider));
    }
    for (const candidate& next : candidates) {
      if (auto device = shape_.scalable ? nullptr : try_rail_device(next, config)) {
        device->index = static_cast<std::uint32_t>(candidates.size() + for_rails.size());
        for_rails.emplace(static_cast<std::uint32_t>(&next - candidates.data()), std::move(device));
      }
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<domain>> domains() const override {
    std::vector<std::shared_ptr<domain>> all(staged.begin(), staged.end());
    for (const auto& [candidate, device] : for_rails) all.push_back(device->on);
    return all;
  }
  std::unique_ptr<transport> attach(loop& owner, std::shared_ptr<registry> memory, std::size_t member) override;

  std::shared_ptr<packet_port> open_port(loop& owner, std::shared_ptr<registry> memory, const origin& from,
                                         std::size_t member) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<shared_endpoint> endpoint = shape_.scalable ? scalable_[from.key()] : nullptr;
    if (!endpoint) {
      const info_ptr info = like_chosen(info_at(from), candidates[from.nic]);
      endpoint = std::make_shared<shared_endpoint>(open_nic(*info, from, member), *info, shape_, std::move(memory));
      if (candidates[from.nic].row.closing_blocks) endpoint = closed_apart(std::move(endpoint));
    }
    if (!shape_.scalable) return std::make_shared<packet_port>(owner, config.spin, endpoint, 0);
    scalable_[from.key()] = endpoint;
    auto port = std::make_shared<packet_port>(owner, config.spin, endpoint, member);
    endpoint->set_home(member, owner.shared_from_this(), port);
    return port;
  }

  const settings config;
  const std::vector<candidate> candidates;
  std::vector<std::shared_ptr<staged_domain>> staged;               // One for each candidate.
  std::map<std::uint32_t, std::shared_ptr<rail_device>> for_rails;  // By candidate.

 private:
  /// The last handle leaves the closing to a thread, which the network waits for when it goes.
  std::shared_ptr<shared_endpoint> closed_apart(std::shared_ptr<shared_endpoint> endpoint) {
    shared_endpoint* const raw = endpoint.get();
    return {raw, [kept = std::move(endpoint), network = weak_from_this()](shared_endpoint* /*same*/) mutable {
              std::shared_ptr<shared_endpoint> last = std::move(kept);
              const auto alive = network.lock();
              if (!alive) return shared_endpoint::close(std::move(last));
              const std::scoped_lock lock(alive->closer_mutex_);
              run_after(alive->closer_,
                        [last = std::move(last)]() mutable { shared_endpoint::close(std::move(last)); });
            }};
  }

  [[nodiscard]] info_ptr info_at(const origin& from) const {
    const fi_info& general = *candidates[from.nic].info;
    if (!from.local.valid()) return duplicate(general);
    const info_ptr hints = with_addresses(*connectionless_hints(general.fabric_attr->prov_name), from.local, {});
    hints->caps = general.caps;
    const info_ptr all = query(*hints);
    for (const fi_info* info = all.get(); info; info = info->next) {
      if (std::string_view(info->fabric_attr->prov_name) == general.fabric_attr->prov_name)
        return with_addresses(*info, from.local, {});
    }
    refuse_local_address(from.local);
  }

  std::shared_ptr<nic> open_nic(const fi_info& info, const origin& from, std::size_t member) {
    const quirks& row = candidates[from.nic].row;
    const std::size_t user = shape_.scalable ? 0 : member % domains_for_threads(row, members_, 1);
    std::shared_ptr<nic>& known = nics_[{from.nic, info.domain_attr->name, from.local.family(), user}];
    if (!known) known = std::make_shared<nic>(candidate{duplicate(info), row, {}, {}});
    return known;
  }

  std::size_t members_;
  endpoint_shape shape_;
  std::mutex mutex_;
  std::map<std::tuple<std::uint32_t, std::string, int, std::size_t>, std::shared_ptr<nic>> nics_;
  std::map<std::pair<std::uint32_t, std::string>, std::shared_ptr<shared_endpoint>> scalable_;
  std::mutex closer_mutex_;
  std::jthread closer_;
};

struct retired_port final : disposable {
  explicit retired_port(std::shared_ptr<packet_port> last) noexcept : port(std::move(last)) {}
  std::shared_ptr<packet_port> port;
};

class connectionless_transport final : public transport {
 public:
  connectionless_transport(loop& owner, std::shared_ptr<connectionless_network> nics, std::shared_ptr<registry> memory,
                           std::size_t member)
      : owner_(owner), network_(std::move(nics)), memory_(std::move(memory)), member_(member), turn_(member) {}

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override {
    return open_listener(address, false, std::move(on_request));
  }
  std::unique_ptr<listening_point> listen_shared(const socket_address& address, request_handler on_request) override {
    return open_listener(address, true, std::move(on_request));
  }

  std::unique_ptr<listening_point> open_listener(const socket_address& address, bool shares_port,
                                                 request_handler on_request) {
    auto made = std::make_unique<side_listener>(owner_, address, shares_port, network_->config,
                                                [this, pass_on = std::move(on_request)](auto request) {
                                                  request->on_device = is_on_device(local_of(*request));
                                                  pass_on(std::move(request));
                                                });
    using enum listening_point::share;
    const bool only_devices = network_->candidates.back().row.domain_per_device;  // They come first.
    if (address.is_wildcard() ? network_->candidates.front().row.domain_per_device : is_on_device(address))
      made->on_devices = address.is_wildcard() && !only_devices ? some : all;
    // Opened now, so that a failure is this call's and not some client's.
    if (!address.is_wildcard()) port_at(origin_for(address));
    return made;
  }

  link_ptr<frame_link> accept(std::unique_ptr<connection_request>& request) override {
    const std::shared_ptr<socket_path> path = open_path(local_of(*request), request->peer());
    path->answer(static_cast<side_request&>(*request));
    request.reset();
    return link_over(path);
  }

  bool reaches_by_device(const socket_address& peer) override { return is_on_device(route_source(peer.unmapped())); }

  link_ptr<frame_link> dial(const dial_request& wanted) override {
    const socket_address plain = wanted.peer.unmapped();
    return link_over(wanted.isolated ? make_isolated_path(owner_, plain) : open_path(source_for(wanted), plain));
  }

  // A rail's records go over its socket, which takes any size.
  link_ptr<rail_link> accept_rail(std::unique_ptr<connection_request>& request, rail_frames /*size*/) override {
    auto made = open_rail(local_of(*request), request->peer().unmapped());
    made->answer(std::move(request));
    return made;
  }
  link_ptr<rail_link> dial_rail(const dial_request& wanted, rail_frames /*size*/) override {
    return open_rail(source_for(wanted), wanted.peer.unmapped());
  }

  // Devices without IP addresses have no paths to choose between.
  std::vector<nic_address> addresses() override {
    std::vector<nic_address> found;
    for (const interface_address& local : interface_addresses()) {
      for (const auto& [candidate, device] : network_->for_rails) {
        if (over_ip() && !local.address.is_link_local() && device->serves(local.address))
          found.push_back({local, device->index});
      }
    }
    return found;
  }

  std::shared_ptr<interface_watch> watch_interfaces() override { return interface_watch::shared(watch_, owner_); }

 private:
  [[nodiscard]] bool over_ip() const noexcept { return socket_address_of(*network_->candidates.front().info).valid(); }

  [[nodiscard]] bool is_on_device(const socket_address& local) const {
    return std::ranges::any_of(network_->candidates, [&local](const candidate& next) {
      return next.row.domain_per_device && next.serves(local);
    });
  }

  [[nodiscard]] std::shared_ptr<rail_device> device_for(std::uint32_t candidate, const socket_address& local) const {
    const auto found = network_->for_rails.find(candidate);
    return found != network_->for_rails.end() && found->second->serves(local) ? found->second : nullptr;
  }

  link_ptr<direct_link> open_rail(const socket_address& local, const socket_address& peer) {
    const std::shared_ptr<rail_device> device = device_for(origin_for(local).nic, local);
    ++turn_;
    if (!device) refuse_local_address(local);
    return make_link<direct_link>(owner_, network_->config.spin, device, memory_,
                                  side_route{device->index, local.with_port(0), peer}, rail_opener_);
  }

  static socket_address source_for(const dial_request& wanted) {
    return wanted.source.valid() ? wanted.source : route_source(wanted.peer.unmapped());
  }

  static socket_address local_of(const connection_request& request) {
    return socket_address::local_of(static_cast<const side_request&>(request).socket.get()).unmapped();
  }

  // NICs that have no IP address take sessions in turn.
  [[nodiscard]] origin origin_for(const socket_address& local) const {
    const std::vector<candidate>& all = network_->candidates;
    for (std::size_t step = 0; step < all.size(); ++step) {
      const auto index = static_cast<std::uint32_t>((over_ip() ? step : turn_ + step) % all.size());
      if (all[index].serves(local)) return {index, over_ip() ? local.with_port(0) : socket_address()};
    }
    refuse_local_address(local);
  }

  const std::shared_ptr<packet_port>& port_at(const origin& from) {
    std::shared_ptr<packet_port>& port = ports_[from.key()];
    const bool replaceable = !is_scalable(network_->config.endpoints);
    if (port && port->clogged() && replaceable) owner_.dispose(std::make_unique<retired_port>(std::move(port)));
    try {
      if (!port) port = network_->open_port(owner_, memory_, from, member_);
    } catch (const error& failure) {
      // An operation gets only the code, and these two mean nothing without their text.
      if (failure.code() == errc::fabric_failure || failure.code() == errc::not_supported)
        log(log_level::warning, "{}", failure.what());
      throw;
    }
    return port;
  }

  std::shared_ptr<socket_path> open_path(const socket_address& local, const socket_address& peer) {
    const origin from = origin_for(local);
    ++turn_;
    return std::make_shared<shared_path>(port_at(from), side_route{from.nic, local.with_port(0), peer.unmapped()});
  }

  link_ptr<frame_link> link_over(std::shared_ptr<packet_path> path) {
    const std::uint32_t index = path->nic();
    const std::shared_ptr<rail_device> device = device_for(index, path->local());
    return make_link<staged_link>(owner_, std::move(path), network_->staged[index],
                                  device ? std::optional(device->index) : std::nullopt);
  }

  loop& owner_;
  std::shared_ptr<connectionless_network> network_;
  std::shared_ptr<registry> memory_;
  std::size_t member_;
  std::size_t turn_;
  std::map<std::pair<std::uint32_t, std::string>, std::shared_ptr<packet_port>> ports_;
  std::weak_ptr<interface_watch> watch_;
  std::jthread rail_opener_;  // Joined here, so that libfabric is not in use when the process exits.
};

std::unique_ptr<transport> connectionless_network::attach(loop& owner, std::shared_ptr<registry> memory,
                                                          std::size_t member) {
  return std::make_unique<connectionless_transport>(owner, shared_from_this(), std::move(memory), member);
}

}  // namespace

std::shared_ptr<network> open_connectionless(const settings& config, std::vector<candidate> found,
                                             std::size_t members) {
  return std::make_shared<connectionless_network>(config, std::move(found), members);
}

}  // namespace cofab::detail::fabric
