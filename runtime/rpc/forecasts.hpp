// What a server guesses: how large a reply will be, and how long a call has been on its way. No I/O.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

#include <cofab/detail/timer.hpp>

#include "rpc/quota.hpp"

namespace cofab::rpc::detail {

using cofab::detail::duration;
using cofab::detail::time_point;

inline duration duration_from(std::uint64_t nanoseconds) noexcept {
  return cofab::detail::clamped(std::chrono::duration<std::uint64_t, std::nano>(nanoseconds));
}

/// A handler that has started cannot be kept from returning, so memory for its reply is set aside before. While calls
/// run and none answers, the forecast halves at intervals: calls that last are usually many, and their replies small.
class reply_forecast {
 public:
  struct rules {
    std::size_t first_guess;  // Until a method has answered once.
    std::size_t most;
    duration interval;
  };

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool has_faded() const noexcept { return faded_; }

  void update(const rules& given, bool any_running, time_point now) noexcept {
    if (!any_running) since_ = now;
    const std::size_t whole = std::min(measured_.value_or(any_running ? given.first_guess : 0), given.most);
    const duration interval = std::max(given.interval, 2 * run_time_);
    size_ = now - since_ < interval ? whole : whole >> std::min<std::int64_t>((now - since_) / interval, 63);
    faded_ = size_ != whole && measured_ > quota::largest_small;
  }

  /// It follows a larger reply at once, and smaller ones slowly.
  void measure(const rules& given, std::size_t size, duration run_time, time_point now) noexcept {
    const std::size_t fading = measured_.value_or(0) - (measured_.value_or(0) / 16);
    if (size >= fading) run_time_ = run_time;
    measured_ = std::max(size, fading);
    size_ = std::min(*measured_, given.most);
    since_ = now;
  }

  /// Whether it has moved so far that the calls which are running should be charged anew.
  bool take_revision() noexcept {
    constexpr std::size_t negligible = 4096;
    if (size_ <= applied_ + (applied_ / 4) + negligible &&
        applied_ < (2 * size_) + (size_ < negligible ? negligible : 0))
      return false;
    applied_ = size_;
    return true;
  }

 private:
  std::size_t size_ = 0;
  std::size_t applied_ = 0;
  std::optional<std::size_t> measured_;
  duration run_time_{};  // Of the call that set `measured_`.
  time_point since_;
  bool faded_ = false;
};

/// Two hosts' clocks share no epoch. The quickest recent message is taken to have had no delay, which errs on the side
/// of giving a call more time.
class peer_clock {
 public:
  duration delay_of(std::uint64_t sent_at, time_point now) noexcept {
    constexpr std::uint64_t no_overflow = (std::uint64_t{1} << 61U) - 1;
    const duration offset = now.time_since_epoch() - std::chrono::nanoseconds(sent_at & no_overflow);
    if (!known_) {
      known_ = true;
      earlier_ = recent_ = offset;
      since_ = now;
    } else if (now - since_ >= std::chrono::seconds(1)) {
      earlier_ = recent_ + (now - since_) / 2000;  // Clocks drift by less than that.
      recent_ = offset;
      since_ = now;
    }
    recent_ = std::min(recent_, offset);
    return offset - std::min(earlier_, recent_);
  }

 private:
  duration earlier_{};
  duration recent_{};
  time_point since_;
  bool known_ = false;
};

}  // namespace cofab::rpc::detail
