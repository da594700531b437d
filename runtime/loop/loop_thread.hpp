#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include <cofab/detail/loop_service.hpp>

namespace cofab::detail {

/// Expires when its thread ends. For the thread that calls `exit`, that is before the exit handlers run.
std::weak_ptr<void> life_of_this_thread();

/// Which thread may use a loop's objects. That is the one that runs its io_context, and while none does, any one.
class loop_thread {
 public:
  [[nodiscard]] const std::atomic<std::uint64_t>& user() const noexcept { return user_; }
  [[nodiscard]] bool is_this() const noexcept { return user_.load(std::memory_order_relaxed) == thread_number; }

  /// For a thread that knows that no other is using the loop. It spares that thread `take_if_free`.
  void take() noexcept;
  /// Throws errc::wrong_thread if another thread is seen to be running `io`.
  void take_if_free(asio::io_context& io);

  /// This thread is running the io_context.
  void note_runner();
  void set_in_turn(bool value) noexcept { in_turn_.store(value, std::memory_order_relaxed); }

 private:
  [[nodiscard]] bool is_run_elsewhere(asio::io_context& io);

  std::atomic<std::uint64_t> user_ = UINT64_MAX;
  std::atomic<bool> in_turn_ = false;
  std::atomic<bool> is_passed_around_ = false;  // By threads that live on.
  std::mutex mutex_;
  std::weak_ptr<void> runner_;  // The life of the last.
};

}  // namespace cofab::detail
