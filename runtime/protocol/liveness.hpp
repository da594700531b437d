#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace cofab::detail::protocol {

/// Both sides tick four times in the shorter of their timeouts, and send a frame on any tick that follows none.
constexpr std::chrono::nanoseconds heartbeat_interval(std::chrono::milliseconds ours,
                                                      std::chrono::milliseconds theirs) noexcept {
  return std::chrono::nanoseconds(std::min(ours, theirs)) / 4;
}

/// How often a path that is in use is checked, where there is another to move to.
constexpr std::chrono::nanoseconds probe_interval(std::chrono::nanoseconds heartbeat) noexcept {
  return std::min<std::chrono::nanoseconds>(heartbeat / 4, std::chrono::milliseconds(100));
}

/// How many of those checks a path may be silent for while a lost packet is sent again: for two such delays, but no
/// more than half the timeout, which leaves the other half for finding another path.
constexpr unsigned checks_for_resend(std::chrono::nanoseconds resend_delay,
                                     std::chrono::nanoseconds heartbeat) noexcept {
  return static_cast<unsigned>(2 * std::min(resend_delay, heartbeat) / probe_interval(heartbeat)) + 1;
}

/// How long a rail's chunks may queue, so that they drain well within the grace and a cancellation closes nothing.
constexpr std::chrono::nanoseconds longest_queue(std::chrono::milliseconds grace) noexcept {
  return std::clamp(grace / 4, std::chrono::milliseconds(8), std::chrono::milliseconds(25));
}

/// Tells when something has not happened for a whole timeout. It counts ticks and not time, so that a stall of our own
/// loop is never blamed on the peer.
class watchdog {
 public:
  watchdog() = default;
  watchdog(std::chrono::nanoseconds timeout, std::chrono::nanoseconds tick) noexcept
      : limit_(static_cast<std::uint64_t>((timeout + tick - std::chrono::nanoseconds(1)) / tick)) {}

  void feed() noexcept { quiet_ticks_ = 0; }

  /// The first tick after feeding ends only part of an interval, so it does not count.
  [[nodiscard]] bool tick_and_expired() noexcept { return ++quiet_ticks_ > limit_; }

 private:
  std::uint64_t limit_ = 0;
  std::uint64_t quiet_ticks_ = 0;
};

}  // namespace cofab::detail::protocol
