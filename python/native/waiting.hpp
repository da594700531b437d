// What lets a thread of Python's wait until an operation has ended, and run the loop itself meanwhile.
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
/// that thread puts the baton down as it ends a wait, and the waiter's next operation may pick it up and do its own
/// work.
class baton {
 public:
  /// For the native thread. Puts it down, calls `then`, and returns once it is recalled or has lain unused for a
  /// moment. Returns for how long it lay, in the second case.
  steady_clock::duration lend(const std::function<void()>& then);

  [[nodiscard]] bool is_lent() const noexcept { return place_ != place::native; }
  [[nodiscard]] bool is_lying() const noexcept { return place_ == place::lying; }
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

/// Whether it pays to lend the baton to an event loop. Each wait that its polling ends saves two crossings between
/// threads. Time is lost to polling in vain, to a long turn that holds up its tasks, and to a baton that lies unused.
class lending_account {
 public:
  /// It is false for as long as keeps the losses to a small share of all time.
  [[nodiscard]] bool pays(steady_clock::time_point now) const noexcept;
  void note_saving() noexcept;
  void note_loss(steady_clock::duration length) noexcept;

 private:
  steady_clock::time_point settled_at_;  // When time alone will have made up for the losses.
};

}  // namespace cofab::python
