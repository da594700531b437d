// What a server guesses: how large a reply will be, and how long a call has been on its way. No I/O.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include <cofab/detail/timer.hpp>

namespace cofab::rpc::detail {

using cofab::detail::duration;
using cofab::detail::time_point;

/// A handler that has started cannot be kept from returning, so memory for its reply is set aside before.
class reply_forecast {
 public:
  /// Until a method has answered once: a size to assume, which halves at each interval, since calls that wait for a
  /// long time are usually many and small.
  struct guess {
    std::size_t size;
    duration interval;
  };

  [[nodiscard]] bool is_measured() const noexcept { return measured_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// For a call that is about to start.
  void update(const guess& first, bool others_running, time_point now) noexcept {
    if (measured_) return;
    if (!others_running) guessed_at_ = now;
    const auto halvings = std::min<std::int64_t>((now - guessed_at_) / first.interval, 63);
    size_ = others_running ? first.size >> std::max<std::int64_t>(halvings, 0) : 0;
  }

  /// It follows a larger reply at once, and smaller ones slowly.
  void measure(std::size_t size) noexcept {
    size_ = std::exchange(measured_, true) ? std::max(size, size_ - (size_ / 16)) : size;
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
  time_point guessed_at_;
  bool measured_ = false;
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
