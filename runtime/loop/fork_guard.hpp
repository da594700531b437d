// A forked child shares its parent's io_uring or epoll set, so running or destroying an inherited io_context would take
// the parent's completions and cancel its waits. Asio guards against that only if it is told of the fork.
#pragma once

#include <cofab/detail/asio.hpp>

#include <atomic>

#include <cofab/error.hpp>

#include "loop/inherited_ring.hpp"
#include "loop/loop.hpp"
#include "support/process_mark.hpp"

namespace cofab::detail {

/// In a child, it is the first handler of the io_context, and makes `run` throw. The exception is a daemon: a child
/// takes over a loop that has never run, once the parent has ended.
class fork_guard final : public list_node, asio::detail::scheduler_operation {
 public:
  fork_guard(asio::io_context& io, loop& guarded);
  ~fork_guard();

  /// From now on no child can take the loop over.
  void claim() noexcept {
    if (!std::exchange(claimed_here_, true)) claimed_->store(true);
  }
  /// In a child. Throws errc::process_changed.
  void take_over();
  /// Asio has been told of the fork, and has a backend of its own again.
  void on_backend_renewed() noexcept {
    shares_backend_ = false;
    ring_.forget();
  }
  void on_shutdown() noexcept;

 private:
  struct unmap {
    void operator()(std::atomic<bool>* word) const noexcept;
  };

  static void watch_forks() noexcept;
  static void on_first(void* scheduler, scheduler_operation* self, const asio_code& /*unused*/, std::size_t /*unused*/);
  void on_fork() noexcept;
  void go_first() noexcept;
  void leave_backend() noexcept;
  [[nodiscard]] bool maker_leaves_it() const noexcept;

  inherited_ring ring_;
  asio::detail::scheduler& scheduler_;
  loop& loop_;
  process_mark made_in_;
  pid_t maker_ = ::getpid();
  std::unique_ptr<std::atomic<bool>, unmap> claimed_;  // Shared with every child.
  bool claimed_here_ = false;
  bool queued_ = false;
  bool shares_backend_ = false;
};

}  // namespace cofab::detail
