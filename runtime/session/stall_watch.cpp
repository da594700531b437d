#include "session/stall_watch.hpp"

namespace cofab::detail {
namespace {

constexpr std::chrono::milliseconds first_interval{1};
constexpr std::size_t allowed_per_millisecond = std::size_t{128} << 10U;

}  // namespace

void stall_watch::watch() {
  if (context_.is_for_calls(lane_) || (pending() && interval_ == first_interval)) return;
  if (pending() && !out_.has_moved()) return;
  expire_after(interval_ = first_interval);
}

void stall_watch::end() noexcept {
  stop();
  set_stalled(false);
}

void stall_watch::set_stalled(bool stalled) noexcept {
  if (std::exchange(stalled_, stalled) != stalled) stalled ? ++stalled_lanes_ : --stalled_lanes_;
}

void stall_watch::on_expiry() {
  const bool moved = out_.has_moved();
  out_.forget_moves();
  set_stalled(!moved && out_.awaits_reader());
  if (out_.idle()) return;
  if (stalled_) context_.send(protocol::stalled{}, lane_);
  interval_ = moved ? duration(first_interval) : std::min(2 * interval_, context_.terms().heartbeat);
  context_.attempt([this] { expire_after(interval_); });
}

// Where the sends that wait are another session's, the programs may form a ring, or this may be a relay that is slowed
// by its other side. One step frees a ring in which each sends one message, and costs a relay little.
bool stall_watch::relieve(bool mutual) {
  const time_point now = owner().now();
  if (std::exchange(taken_at_stall_, in_.taken()) != in_.taken()) unread_since_ = last_relief_ = now;
  if (!mutual) last_relief_ = now;
  const bool has_room_to_guess = context_.received_bytes.used() < context_.received_bytes.limit() / 2;
  if (context_.is_for_calls(lane_) || (!mutual && (stalled_lanes_ == 0 || !has_room_to_guess))) return true;
  const auto idle = static_cast<std::size_t>((now - unread_since_) / std::chrono::milliseconds(1));
  if (in_.take_ahead(mutual ? idle * allowed_per_millisecond : 0)) last_relief_ = now;
  return now - last_relief_ < context_.config.peer_timeout;
}

}  // namespace cofab::detail
