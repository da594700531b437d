// The seam under a staged link: packets to one peer, each delivered once and in any order.
#pragma once

#include <span>
#include <system_error>

#include "link/address.hpp"

namespace cofab::detail {

/// As `link_events`: only from the loop's turn, and a report may close the path.
class packet_events {
 public:
  virtual void on_connected(std::span<const std::byte> data) = 0;
  virtual void on_rejected(std::span<const std::byte> data) = 0;
  virtual void on_broken(std::error_code code, std::string reason) = 0;
  /// The bytes last until this returns.
  virtual void on_packet(std::span<const std::byte> packet) = 0;
  /// `begin_packet` may succeed again.
  virtual void on_room() = 0;

 protected:
  ~packet_events() = default;
};

/// Packets are built in the path's own memory, which is all that the fabric ever touches.
class packet_path {
 public:
  /// Every path takes packets of this size, and none takes more than `largest_packet`.
  static constexpr std::size_t small_packet = 496;
  static constexpr std::size_t largest_packet = std::size_t{64} << 10U;

  virtual ~packet_path() = default;

  [[nodiscard]] virtual std::uint32_t nic() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;

  /// Connects or accepts.
  virtual void start(packet_events& events, std::span<const std::byte> data) = 0;
  /// Nothing more is reported. The path may be reporting now, so it is destroyed only at the end of the turn.
  virtual void close() noexcept = 0;

  /// At least `small_packet` bytes, and as near to `wanted` as the path allows. If empty, `on_room` follows.
  virtual std::span<std::byte> begin_packet(std::size_t wanted) = 0;
  virtual void send_packet(std::size_t size) = 0;
  /// Whether the peer's core reads a packet from the very memory that it was built in.
  [[nodiscard]] virtual bool shares_memory() const noexcept { return false; }

  virtual void stay_awake() noexcept = 0;
};

}  // namespace cofab::detail
