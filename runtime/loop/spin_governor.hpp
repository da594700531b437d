// Spinning saves a wake-up each time that it finds work, and costs nothing while nobody else needs the CPU. The loop
// cannot know what limits its CPU, so it watches what its spins bring, and pauses them when they do not pay:
//
// - Several in a row find nothing. That is so when the peer needs this very CPU to answer.
// - The thread is often kept off its CPU, as under a quota or among other busy threads, and its spins take longer than
//   the wake-ups that they save.
//
// A pause is many times as long as the loss that caused it, so trying again wastes only a small share of the time.
#pragma once

#include <optional>

#include <cofab/detail/timer.hpp>

namespace cofab::detail {

/// The default, and the longest spin that is ever paused. Whoever asks for more wants the CPU spent.
constexpr std::chrono::microseconds longest_governed_spin{250};

/// How often the kernel has taken the CPU from this thread.
long preemptions_of_thread() noexcept;

class spin_governor {
 public:
  explicit spin_governor(long (*preemptions)() noexcept = &preemptions_of_thread) noexcept
      : count_preemptions_(preemptions) {}

  /// For how long to spin after work that was found at `now`.
  [[nodiscard]] duration allowed(duration wanted, time_point now) const noexcept {
    return now < paused_until_ && wanted <= longest_governed_spin ? duration::zero() : wanted;
  }

  /// A poll has found nothing, and the loop goes on polling.
  void on_empty_poll(time_point now) noexcept {
    if (asleep_) return;  // Just after a wake-up, the work is still on its way from the fd to its queue.
    if (!waiting_since_) waiting_since_ = now;
    last_empty_poll_ = now;
  }

  /// The loop has polled, and run whatever it found.
  void on_round(time_point now, bool found_work) noexcept;

  void on_sleep(time_point now) noexcept;
  void on_wake(time_point now) noexcept {
    if (asleep_) last_round_ = now;
  }

 private:
  bool charge_if_preempted(time_point now) noexcept;
  duration end_wait() noexcept;
  void pause_for_loss(duration loss, time_point now) noexcept;

  long (*count_preemptions_)() noexcept;
  long preemptions_ = 0;
  duration debt_{};   // The time lost off the CPU that spins have not made up for.
  duration waste_{};  // The time spent spinning since the last preemption, less the wake-ups saved.
  time_point last_round_;
  time_point last_empty_poll_;
  time_point last_charge_;
  time_point paused_until_;
  std::optional<time_point> waiting_since_;
  unsigned fruitless_spins_ = 0;  // In a row.
  bool asleep_ = true;            // Until the end of the first round after a sleep.
};

}  // namespace cofab::detail
