#pragma once

#include "link/packet/packet_path.hpp"
#include "link/packet/side_listener.hpp"

namespace cofab::detail {

/// The two ends of a side socket, and the domain that its link is on.
struct side_route {
  std::uint32_t nic = 0;
  socket_address local;  // With port 0.
  socket_address peer;
};

/// The half of a path that is the same on every connectionless provider: a TCP socket carries the handshake, tells of
/// the peer's end, and wakes whichever side sleeps without an fd.
class socket_path : public packet_path, side_socket::events {
 public:
  [[nodiscard]] std::uint32_t nic() const noexcept final { return nic_; }
  [[nodiscard]] socket_address peer() const noexcept final { return peer_; }
  [[nodiscard]] socket_address local() const noexcept final { return local_; }
  void start(packet_events& events, std::span<const std::byte> data) final;
  void close() noexcept final;

  /// Makes this the accepting side. Throws cofab::error, and then leaves the request as it was.
  void answer(side_request& request);

 protected:
  socket_path(loop& owner, const side_route& route);

  /// All but `data`.
  [[nodiscard]] virtual protocol::introduction introduce() const = 0;
  /// Throws cofab::error.
  virtual void meet(const protocol::introduction& other) = 0;
  /// Has the fabric polled soon, or polls it now.
  virtual void wake_fabric() noexcept = 0;
  virtual void poll_fabric() = 0;
  virtual void leave_fabric() noexcept = 0;

  /// Reports the first failure, after the fabric has been polled once more.
  void fail(std::error_code code, std::string reason);
  void deliver(std::span<const std::byte> packet);
  void report_room();
  void note_sent() noexcept;
  /// Call before sleeping where the fabric has no fd.
  void ask_to_be_woken() noexcept;
  [[nodiscard]] bool closed() const noexcept { return closed_; }

 private:
  void on_records(protocol::reader records) override;
  void on_ended(int code) override;
  void on_introduced(const protocol::introduction& other);
  void report();

  loop& owner_;
  std::uint32_t nic_;
  socket_address local_;
  socket_address peer_;
  packet_events* events_ = nullptr;
  unique_fd accepted_;  // Until started.
  std::optional<side_socket> socket_;
  protocol::doorbell bell_;
  bool answering_ = false;
  bool connected_ = false;
  bool closed_ = false;
  std::error_code failure_;
  std::string reason_;
  member_timer<socket_path, &socket_path::report> report_;
};

/// A path that opens nothing on the fabric, and so is good only for being rejected.
std::shared_ptr<socket_path> make_isolated_path(loop& owner, const socket_address& peer);

}  // namespace cofab::detail
