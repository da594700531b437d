#pragma once

#include <list>

#include "paths/dial_attempt.hpp"

namespace cofab::detail {

/// The paths of one session. The dialler knows all that there are, and dials them; the acceptor learns of each when a
/// link comes over it.
class path_table final : interface_watch::observer {
 public:
  explicit path_table(path_host& host) noexcept : host_(host) {}

  /// For the dialler, with its first link and the acceptor's hello.
  void learn(transport& links, const frame_link& first, const socket_address& dialled,
             const protocol::hello_tail& theirs, const std::optional<protocol::secret_key>& key);
  /// For the acceptor.
  path& of(const link& attached);
  /// From now on, each path knows whether its local interface has a carrier.
  void watch_carriers(transport& links);
  void move_to_port(std::uint16_t port) noexcept;
  void close() noexcept;

  [[nodiscard]] std::size_t usable() const noexcept;
  [[nodiscard]] path& first() noexcept { return paths_.front(); }
  /// The next path to open a rail on, if one would bring a NIC into use at either end. `later` is brought forward to
  /// when there may be another.
  [[nodiscard]] path* next_for_rail(time_point& later) noexcept;
  /// Every path gets its turn before one is tried again, since one may connect and yet carry no frame. Those that look
  /// well come first, and `current` last.
  [[nodiscard]] path* next_for_frames(path& current) noexcept;
  void forget_tries_for_frames() noexcept;
  /// Every path has been tried, and each that ever worked was refused: so it is the peer that has gone.
  [[nodiscard]] bool peer_refuses_frames() const noexcept;
  [[nodiscard]] std::unique_ptr<dial_attempt> dial(path& over, protocol::attachment::use purpose, duration limit);

  /// Holds the next rail back, by at most `longest_pause`, and for longer the more often the path has failed lately.
  void note_failure(path& failed, std::string_view reason, duration longest_pause) const;
  /// Call once a heartbeat.
  void tick() noexcept;

  [[nodiscard]] const std::list<path>& all() const noexcept { return paths_; }

 private:
  void on_interfaces(std::span<const interface_address> now) noexcept override;

  path_host& host_;
  std::list<path> paths_;
  transport* links_ = nullptr;
  std::optional<protocol::attach_handshake> handshake_;
  std::uint64_t last_epoch_ = 0;
  std::shared_ptr<interface_watch> watch_;
};

}  // namespace cofab::detail
