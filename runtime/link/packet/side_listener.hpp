#pragma once

#include <list>

#include "link/packet/side_socket.hpp"
#include "link/spare_fd.hpp"
#include "link/transport.hpp"
#include "support/settings.hpp"

namespace cofab::detail {

/// A client that has introduced itself.
class side_request final : public connection_request {
 public:
  side_request(unique_fd connected, protocol::introduction said)
      : socket(std::move(connected)), introduction(std::move(said)), peer_(socket_address::peer_of(socket.get())) {}
  ~side_request() override { side_request::reject({}); }

  [[nodiscard]] std::span<const std::byte> data() const noexcept override { return introduction.data; }
  [[nodiscard]] socket_address peer() const noexcept override { return peer_; }
  void reject(std::span<const std::byte> data) noexcept override;

  unique_fd socket;  // Taking it accepts the client.
  protocol::introduction introduction;

 private:
  socket_address peer_;
};

/// Accepts TCP connections, and passes on those that introduce themselves within `connect_timeout`.
class side_listener final : public listening_point, poller {
 public:
  /// Throws cofab::error.
  side_listener(loop& owner, const socket_address& address, bool shares_port, const settings& config,
                request_handler on_request);
  ~side_listener() override;

  [[nodiscard]] socket_address address() const noexcept override { return socket_address::local_of(socket_.get()); }

 private:
  class caller;

  bool poll() override;
  bool may_sleep() override { return true; }
  void resume();
  void turn_away(caller& which, std::span<const std::byte> reason);
  void drop(caller& which);

  unique_fd socket_;
  spare_fd spare_;
  request_handler on_request_;
  duration patience_;
  std::size_t most_callers_;
  std::list<std::unique_ptr<caller>> callers_;  // Oldest first.
  member_timer<side_listener, &side_listener::resume> pause_;
};

}  // namespace cofab::detail
