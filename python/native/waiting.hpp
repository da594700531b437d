// What lets a thread of Python's block until an operation has ended, and run the loop itself meanwhile.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>

namespace cofab::python {

using std::chrono::steady_clock;

/// Is set once, for any number of threads. A signal ends a wait for it, which is not so of the standard library's.
class one_time_event {
 public:
  void set() noexcept;
  /// May return early.
  void wait_until(steady_clock::time_point limit) noexcept;

 private:
  enum state : std::uint8_t { unset, awaited, happened };
  std::atomic<std::uint32_t> word_ = unset;
};

/// The right to run an io_context. Passing work to the native thread and back costs more than a small message does. So
/// that thread puts the baton down as it ends a blocking call, and the next call may pick it up and do its own work.
class baton {
 public:
  /// For the native thread. Puts it down, calls `then`, and returns once it has lain unused for a moment.
  void lend(const std::function<void()>& then);

  [[nodiscard]] bool try_take() noexcept;
  /// With `is_urgent` the native thread goes on at once.
  void put_down(bool is_urgent) noexcept;
  /// Has the native thread go on now, unless some thread holds the baton.
  void recall() noexcept;

 private:
  enum class place : std::uint8_t { native, lying, borrowed };

  std::mutex mutex_;
  std::condition_variable returned_;
  std::atomic<place> place_ = place::native;
  steady_clock::time_point lies_until_;
};

}  // namespace cofab::python
