#pragma once

#include "fabric/connected_link.hpp"

namespace cofab::detail::fabric {

/// A domain and its place in the network's list.
struct numbered_nic {
  std::shared_ptr<nic> on;
  std::uint32_t index;
};

/// One runtime's links over connected endpoints. Queues come and go with the links that use them.
class connected_transport final : public transport {
 public:
  connected_transport(loop& owner, const std::vector<numbered_nic>& nics, settings config);

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override;
  std::uint32_t nic_of(const connection_request& request) override { return station_for(request).index; }
  std::unique_ptr<link> accept(std::unique_ptr<connection_request>& request) override;
  std::function<void()> preparation(const socket_address& peer) override;
  std::unique_ptr<link> dial(const socket_address& peer, bool isolated) override;

 private:
  struct station : numbered_nic {
    std::weak_ptr<event_queue> events;
    std::vector<std::weak_ptr<completion_queue>> completions;
  };

  struct planned_listener {
    std::shared_ptr<nic> on;
    socket_address address;
  };

  station& station_for(const socket_address& local);
  station& station_for(const connection_request& request);
  link_place place_on(station& chosen, bool dialling);
  std::vector<planned_listener> plan_listeners(const socket_address& address);

  loop& owner_;
  settings config_;
  std::vector<station> stations_;
};

}  // namespace cofab::detail::fabric
