// Whether a server that is alive has stopped answering calls, and when to try it again. No I/O.
#pragma once

#include <algorithm>
#include <chrono>

namespace cofab::rpc::detail {

class answer_watch {
 public:
  using time_point = std::chrono::steady_clock::time_point;

  static constexpr unsigned most_misses = 3;
  /// A call that was given less time says nothing of its server.
  static constexpr std::chrono::milliseconds shortest_wait{5};
  static constexpr std::chrono::seconds first_pause{1};
  static constexpr std::chrono::seconds longest_pause{30};

  [[nodiscard]] bool is_stuck() const noexcept { return misses_ == most_misses; }

  /// A call without a deadline could be held for ever, so it is the probe only if none with one has come for long.
  [[nodiscard]] bool wants_probe(time_point now, bool has_deadline) const noexcept {
    return now >= (has_deadline ? next_probe_ : next_probe_ + longest_pause);
  }
  void on_probe(time_point now) noexcept {
    pause_ = std::min(2 * pause_, longest_pause);
    next_probe_ = now + pause_;
  }

  void on_answer(time_point now) noexcept {
    answered_ = now;
    misses_ = 0;
  }

  /// A call that the server has had `since` then was given up. Returns whether that makes the server stuck.
  bool on_miss(time_point since, time_point now) noexcept {
    if (is_stuck() || answered_ > since || now - since < shortest_wait) return false;
    pause_ = first_pause;
    next_probe_ = now + pause_;
    return ++misses_ == most_misses;
  }

 private:
  unsigned misses_ = 0;
  time_point answered_;
  time_point next_probe_;
  std::chrono::seconds pause_{};
};

}  // namespace cofab::rpc::detail
