// The seam under a staged link: packets to one peer, each delivered once and in any order.
#pragma once

#include <span>
#include <system_error>

#include "link/link.hpp"

namespace cofab::detail {

class packet_events : public connection_events {
 public:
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
  [[nodiscard]] virtual socket_address local() const noexcept { return {}; }

  /// Connects or accepts.
  virtual void start(packet_events& events, std::span<const std::byte> data) = 0;
  /// Nothing more is reported.
  virtual void close() noexcept = 0;

  /// At least `small_packet` once connected.
  [[nodiscard]] virtual std::size_t packet_size() const noexcept = 0;
  /// `packet_size` bytes, to be sent before another is begun. If empty, `on_room` follows.
  virtual std::span<std::byte> begin_packet() = 0;
  virtual void send_packet(std::size_t size) = 0;

  virtual void stay_awake() noexcept = 0;
};

}  // namespace cofab::detail
