#pragma once

#include "fabric/connected_endpoint.hpp"
#include "link/connected/queue_pair_transport.hpp"

namespace cofab::detail::fabric {

/// A domain and its place in the network's list.
struct numbered_nic {
  std::shared_ptr<nic> on;
  std::uint32_t index;
};

/// One runtime's links over connected endpoints. Queues come and go with the links that use them.
class connected_transport final : public queue_pair_transport {
 public:
  connected_transport(loop& owner, std::shared_ptr<registry> memory, const std::vector<numbered_nic>& nics,
                      settings config);

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override;
  std::unique_ptr<listening_point> listen_shared(const socket_address& address, request_handler on_request) override;
  std::uint32_t nic_of(const connection_request& request) override { return nic_for(request).index; }
  std::unique_ptr<queue_pair> accept_pair(std::unique_ptr<connection_request>& request) override;
  bool reaches_by_device(const socket_address& peer) override;
  std::function<void()> preparation(const dial_request& wanted) override;
  std::unique_ptr<queue_pair> dial_pair(const dial_request& wanted) override;
  std::vector<nic_address> addresses() override;
  std::shared_ptr<interface_watch> watch_interfaces() override;

 private:
  struct nic_queues : numbered_nic {
    std::weak_ptr<event_queue> events;
    std::vector<std::weak_ptr<completion_queue>> completions;
  };

  struct planned_listener {
    std::shared_ptr<nic> on;
    socket_address address;
  };

  nic_queues& nic_for(const socket_address& local);
  nic_queues& nic_for(const connection_request& request);
  endpoint_place place_on(nic_queues& chosen, bool dialling);
  std::vector<planned_listener> plan_listeners(const socket_address& address);

  settings config_;
  std::vector<nic_queues> nics_;
  std::weak_ptr<interface_watch> watch_;
};

}  // namespace cofab::detail::fabric
