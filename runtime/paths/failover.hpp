#pragma once

#include "paths/rail_set.hpp"
#include "paths/resumable_link.hpp"

namespace cofab::detail {

/// Keeps a link under the frames of a session that has several paths. The dialler dials another when the one in use
/// breaks, loses its carrier or stops answering, and keeps the old until the new is up. The acceptor only waits.
class failover final : timer {
 public:
  failover(path_host& host, rail_set& rails, resumable_link& frames, protocol::role side) noexcept;

  void on_broken(std::error_code code, std::string_view reason);
  /// Throws cofab::error once it is clear that the peer has gone.
  void pump();
  /// Call once a heartbeat.
  void tick();
  /// Call when records move, so that their path is watched.
  void keep_watch() {
    if (!pending() && current_) expire_after(host_.probe_interval());
  }

  resumable_link& link;

 private:
  void on_expiry() override;
  void finish_attempt();

  path_host& host_;
  rail_set& rails_;
  path* current_ = nullptr;  // Null for the acceptor.
  std::unique_ptr<dial_attempt> attempt_;
  std::string why_broken_;
  unsigned quiet_checks_ = 0;
  unsigned unanswered_checks_ = 0;  // The peer may be heard, and yet not hear us.
  std::uint64_t confirmed_at_check_ = 0;
  unsigned idle_checks_ = 0;
  bool may_repeat_ = false;  // A path that has been tried is tried again only once a check.
};

}  // namespace cofab::detail
