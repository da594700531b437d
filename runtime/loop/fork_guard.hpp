// A forked child shares the epoll set of each io_context with its parent, so running one there would take the parent's
// wake-ups. Asio guards against that only if it is told of the fork, which is safe only while no other thread uses it.
#pragma once

#include <cofab/detail/asio.hpp>

#include <atomic>
#include <thread>

#include <cofab/error.hpp>

#include "loop/loop.hpp"
#include "support/process_origin.hpp"

namespace cofab::detail {

/// Gives a child's io_context an empty epoll set, and a handler that makes `run` throw. The exception is a daemon: a
/// child takes over a loop that has never run, once the parent has ended.
class fork_guard final : public list_node {
 public:
  /// What else the loop has in the kernel.
  class kernel_side {
   public:
    /// Between fork and exec, so it may make only system calls.
    virtual void leave_to_parent() noexcept = 0;
    /// The child has taken over. Throws cofab::error.
    virtual void renew() = 0;

   protected:
    ~kernel_side() = default;
  };

  fork_guard(asio::io_context& io, loop& guarded, kernel_side& rest);
  ~fork_guard() { on_shutdown(); }

  /// From now on no child can take the loop over.
  void claim() noexcept {
    if (!std::exchange(claimed_here_, true)) claimed_->store(true);
  }
  void on_turn() noexcept {
    claim();
    runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  /// Whether a child may yet take it over.
  [[nodiscard]] bool on_offer() const noexcept { return has_forked_ && !claimed_here_; }
  /// In a child. Throws errc::process_changed.
  void take_over();
  /// Asio has been told of a fork, and has made a new epoll set.
  void on_reactor_renewed();
  void on_shutdown() noexcept;

 private:
  struct unmap {
    void operator()(std::atomic<bool>* word) const noexcept;
  };

  static void watch_forks() noexcept;
  void before_fork() noexcept;
  void in_child() noexcept;
  void post_notice();
  void on_notice();
  [[nodiscard]] bool maker_leaves_it() const noexcept;

  asio::io_context& io_;
  loop& loop_;
  kernel_side& rest_;
  int reactor_;  // Asio's epoll set, or -1 in a child that has left it.
  process_origin made_in_;
  pid_t maker_ = ::getpid();
  std::unique_ptr<std::atomic<bool>, unmap> claimed_;  // Shared with every child.
  std::atomic<std::thread::id> runner_;                // Of the last turn.
  std::atomic<bool> runner_is_held_ = false;
  std::atomic<bool> has_forked_ = false;
  unsigned notices_ = 0;  // Posted and not yet run.
  bool claimed_here_ = false;
  bool refuses_run_ = false;  // Every time, until Asio is told of the fork.
};

}  // namespace cofab::detail
