#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <utility>

#include "measure/histogram.hpp"

namespace cofab::measure {

using clock = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

/// Times one round of a test, from its own construction, and tells the test's loops when to stop.
class meter {
 public:
  /// Called a few times a second with the time spent and the operations admitted.
  using observer = std::function<void(seconds, std::uint64_t)>;

  explicit meter(seconds length, observer on_progress = {}) : length_(length), on_progress_(std::move(on_progress)) {}

  /// Admits one more operation, or returns false from the end of the round on. The first is always admitted.
  /// It reads the clock only about once a millisecond, since that costs a good part of what a message does.
  [[nodiscard]] bool admit() {
    if (admitted_ == next_look_ && !look_at_clock()) [[unlikely]] {
      return false;
    }
    ++admitted_;
    return true;
  }

  /// Records an operation that began at `began`. Returns the time now, which may serve as the next one's beginning.
  clock::time_point lap(clock::time_point began) noexcept {
    const clock::time_point now = clock::now();
    latencies_.add(now - began);
    return now;
  }

  [[nodiscard]] std::uint64_t admitted() const noexcept { return admitted_; }
  [[nodiscard]] seconds elapsed() const noexcept { return clock::now() - start_; }
  [[nodiscard]] const histogram& latencies() const noexcept { return latencies_; }

 private:
  static constexpr seconds look_interval{1e-3};
  static constexpr seconds progress_interval{0.25};
  static constexpr std::uint64_t longest_stride = 1024;

  [[gnu::noinline]] bool look_at_clock() {
    const seconds now = elapsed();
    if (now >= length_) return false;
    // Growing by steps of one keeps a first burst, which only fills the queues, from setting a long stride.
    stride_ = now - last_look_ < look_interval ? std::min(stride_ + 1, longest_stride) : (stride_ + 1) / 2;
    next_look_ += stride_;
    last_look_ = now;
    if (on_progress_ && now - last_progress_ >= progress_interval) {
      last_progress_ = now;
      on_progress_(now, admitted_);
    }
    return true;
  }

  std::uint64_t admitted_ = 0;
  std::uint64_t next_look_ = 1;
  std::uint64_t stride_ = 1;
  seconds length_;
  seconds last_look_{};
  seconds last_progress_{};
  observer on_progress_;
  histogram latencies_;
  clock::time_point start_ = clock::now();
};

}  // namespace cofab::measure
