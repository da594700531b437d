#pragma once

#include <liburing.h>

#include <unordered_map>

#include "loop/loop.hpp"

namespace cofab::detail {

/// A small io_uring that waits for the pollers' fds. All that a turn arms goes to the kernel in one call, and
/// what has become ready is read from memory.
class poll_uring : public std::enable_shared_from_this<poll_uring> {
 public:
  /// Throws errc::io_uring_unavailable, or errc::out_of_resources.
  poll_uring() { open(); }
  poll_uring(const poll_uring&) = delete;
  poll_uring& operator=(const poll_uring&) = delete;
  ~poll_uring();

  /// Returns 0 if an io_uring can be made, and otherwise the errno.
  static int try_kernel() noexcept;

  /// Readable when `collect` has something to do.
  [[nodiscard]] int fd() const noexcept { return uring_.ring_fd; }
  /// Whether any watch is armed.
  [[nodiscard]] bool waiting() const noexcept { return armed_ != 0; }

  std::unique_ptr<fd_watch> watch(int fd, readiness awaited, poller& target);

  /// Gives the kernel the watches that have been armed. Throws errc::io_uring_unavailable.
  void submit() {
    if (!unsubmitted_.empty() || ::io_uring_sq_ready(&uring_) != 0) submit_all();
  }
  /// Tells the pollers whose fds are ready.
  void collect() noexcept {
    if (::io_uring_cq_ready(&uring_) != 0 || ::io_uring_cq_has_overflow(&uring_)) collect_all();
  }

  /// In a forked child, which has none of the uring's memory. Watches can still be destroyed.
  void leave() noexcept { open_ = false; }
  /// After `leave`, if nothing was ever submitted: closes the old fd and makes a new uring.
  void reopen();

 private:
  class member;

  void open();
  void submit_all();
  void collect_all() noexcept;
  /// Returns 0, or why the kernel took nothing.
  int enter() noexcept;
  void withdraw(member& leaving) noexcept;

  ::io_uring uring_{};
  // A completion names its watch by a number that is never used again, since it may come after the watch has gone.
  std::unordered_map<std::uint64_t, member*> members_;
  std::uint64_t last_number_ = 0;
  list<member> unsubmitted_;
  std::size_t armed_ = 0;
  bool open_ = false;
};

}  // namespace cofab::detail
