#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace cofab::detail {

class loop;

using time_point = std::chrono::steady_clock::time_point;
using duration = std::chrono::steady_clock::duration;

/// The loop's clock.
time_point now(const loop& owner) noexcept;

/// Any duration as ours, held to a range in which adding it to a time cannot overflow.
template <class Rep, class Period>
constexpr duration clamped(std::chrono::duration<Rep, Period> length) noexcept {
  constexpr std::chrono::hours century(24 * 365 * 100);
  const std::chrono::duration<double> seconds = length;
  if (!(seconds > seconds.zero())) return duration::zero();
  return seconds < century ? std::chrono::ceil<duration>(length) : duration(century);
}

/// An entry in a loop's timer heap. A pending timer keeps `io_context::run` from returning.
class timer {
 public:
  explicit timer(loop& owner) noexcept : owner_(owner) {}
  timer(const timer&) = delete;
  timer& operator=(const timer&) = delete;
  virtual ~timer() { stop(); }

  /// Replaces any earlier deadline.
  void expire_at(time_point deadline);
  void expire_after(duration delay) { expire_at(now(owner_) + delay); }
  void stop() noexcept;
  [[nodiscard]] bool pending() const noexcept { return index_ != idle; }
  [[nodiscard]] time_point expiry() const noexcept { return deadline_; }
  [[nodiscard]] loop& owner() const noexcept { return owner_; }

 private:
  friend class loop;
  friend class timer_heap;
  static constexpr std::size_t idle = SIZE_MAX;

  /// May destroy the timer.
  virtual void on_expiry() = 0;
  /// Called instead when the io_context is destroyed first.
  virtual void on_abandoned() {}

  loop& owner_;
  time_point deadline_;
  std::uint64_t sequence_ = 0;  // Equal deadlines expire in the order they were set.
  std::size_t index_ = idle;
};

}  // namespace cofab::detail
