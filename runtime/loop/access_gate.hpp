#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace cofab::detail {

/// Lets any thread stop a loop from touching some memory, without needing that loop to be running.
///
/// The loop holds a `pass` whenever it may move bytes for a peer, and never while the program's own code runs. So a
/// pass is always given up soon, even if a handler is waiting for the thread that interjects.
class access_gate {
 public:
  /// For the loop's thread. Passes may nest.
  class pass {
   public:
    explicit pass(access_gate& gate) noexcept : gate_(gate) {
      if (gate_.depth_++ == 0) gate_.enter();
    }
    pass(const pass&) = delete;
    pass& operator=(const pass&) = delete;
    ~pass() {
      if (--gate_.depth_ == 0) gate_.crossings_.store(++gate_.own_count_, std::memory_order_release);
    }

   private:
    access_gate& gate_;
  };

  /// Call before exposing memory for which `interject` may be called. Until then a pass needs no barrier.
  void expect_interjections() noexcept { expected_ = true; }

  /// From its return, the loop touches no memory for a peer until it has run `order`, which must not throw.
  void interject(std::function<void()> order) {
    {
      const std::scoped_lock lock(mutex_);
      orders_.push_back(std::move(order));
      has_orders_ = true;
    }
    const std::uint64_t seen = crossings_;
    while (seen % 2 != 0 && crossings_ == seen) std::this_thread::yield();
  }

  [[nodiscard]] bool held() const noexcept { return depth_ != 0; }

 private:
  // Either the loop sees the order, or the thread that gave it sees the pass.
  void enter() noexcept {
    if (!expected_.load(std::memory_order_relaxed)) return crossings_.store(++own_count_, std::memory_order_relaxed);
    crossings_ = ++own_count_;
    if (has_orders_) obey();
  }

  [[gnu::noinline]] void obey() noexcept {
    std::unique_lock lock(mutex_);
    const auto orders = std::exchange(orders_, {});
    has_orders_ = false;
    lock.unlock();
    for (const auto& order : orders) order();
  }

  unsigned depth_ = 0;
  std::uint64_t own_count_ = 0;               // The loop's copy of `crossings_`.
  std::atomic<std::uint64_t> crossings_ = 0;  // Odd while a pass is held.
  std::atomic<bool> expected_ = false;
  std::atomic<bool> has_orders_ = false;
  std::mutex mutex_;
  std::vector<std::function<void()>> orders_;
};

}  // namespace cofab::detail
