#pragma once

#include "link/frame_flow.hpp"
#include "link/frame_link.hpp"
#include "link/packet/packet_path.hpp"
#include "link/packet/staged_domain.hpp"
#include "protocol/packets.hpp"

namespace cofab::detail {

/// A frame link over packets. A frame is built in a packet and parsed from one. So the fabric never holds memory of the
/// user's, and closing the link stops everything at once even though the endpoint under it lives on for other sessions.
class staged_link final : public frame_link, packet_events {
 public:
  staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> on,
              std::optional<std::uint32_t> rail_nic = {}) noexcept;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return path_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return path_->peer(); }
  [[nodiscard]] std::optional<std::uint32_t> rail_nic() const noexcept override { return rail_nic_; }
  [[nodiscard]] socket_address local() const noexcept override { return path_->local(); }
  void start(std::span<const std::byte> data) override { path_->start(*this, data); }
  [[nodiscard]] std::uint32_t receives() const noexcept override { return frames_in_flight; }
  void learn_peer(std::uint32_t receives, std::size_t size) noexcept override { flow_.learn_peer(receives, size); }
  [[nodiscard]] frame_flow* flow() noexcept override { return &flow_; }

  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void tick() override { flow_.tick(); }

 private:
  /// No memory stands behind these credits: they bound what the peer can make us put back in order.
  static constexpr std::uint32_t frames_in_flight = 32;

  void close() noexcept override;

  // Sending.
  std::span<std::byte> open_packet();
  void send_open_packet(std::size_t size);
  void send_backlog();

  // Receiving.
  void on_connected(std::span<const std::byte> data) override { events_->on_connected(data); }
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string_view reason) override { events_->on_broken(code, reason); }
  void on_packet(std::span<const std::byte> packet) override;
  void on_room() override { owner_.defer(progress_); }
  void take_in(std::span<const std::byte> body);

  void progress();
  void fail(std::error_code code, std::string reason);

  std::shared_ptr<packet_path> path_;
  std::shared_ptr<const staged_domain> domain_;
  std::optional<std::uint32_t> rail_nic_;

  std::span<std::byte> open_packet_;  // While a frame is being built in it.
  std::uint32_t next_packet_ = 0;
  bool room_wanted_ = false;
  protocol::resequencer order_;

  std::error_code failure_;
  std::string reason_;
  member_work<staged_link, &staged_link::progress> progress_;
  frame_flow flow_{owner_, progress_, frames_in_flight};
};

}  // namespace cofab::detail
