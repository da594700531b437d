#pragma once

#include <liburing.h>

#include <unordered_map>

#include "loop/loop.hpp"

namespace cofab::detail {

/// A small io_uring that waits for the pollers' descriptors. All that a turn arms goes to the kernel in one call, and
/// what has become ready is read from memory.
class poll_ring : public std::enable_shared_from_this<poll_ring> {
 public:
  /// Throws errc::io_uring_unavailable, or errc::out_of_resources.
  poll_ring() { open(); }
  poll_ring(const poll_ring&) = delete;
  poll_ring& operator=(const poll_ring&) = delete;
  ~poll_ring();

  /// Returns 0 if a ring can be made, and otherwise the errno.
  static int try_kernel() noexcept;

  /// Readable when `collect` has something to do.
  [[nodiscard]] int descriptor() const noexcept { return ring_.ring_fd; }
  /// Whether any watch is armed.
  [[nodiscard]] bool waiting() const noexcept { return armed_ != 0; }

  std::unique_ptr<descriptor_watch> watch(int fd, readiness awaited, poller& target);

  /// Gives the kernel the watches that have been armed. Throws errc::io_uring_unavailable.
  void submit() {
    if (!unsubmitted_.empty() || ::io_uring_sq_ready(&ring_) != 0) submit_all();
  }
  /// Tells the pollers whose descriptors are ready.
  void collect() noexcept {
    if (::io_uring_cq_ready(&ring_) != 0 || ::io_uring_cq_has_overflow(&ring_)) collect_all();
  }

  /// In a forked child, which has none of the ring's memory. Watches can still be destroyed.
  void leave() noexcept { open_ = false; }
  /// After `leave`, if nothing was ever submitted: closes the old descriptor and makes a new ring.
  void reopen();

 private:
  class member;

  void open();
  void submit_all();
  void collect_all() noexcept;
  /// Returns 0, or why the kernel took nothing.
  int enter() noexcept;
  void withdraw(member& leaving) noexcept;

  ::io_uring ring_{};
  // A completion names its watch by a number that is never used again, since it may come after the watch has gone.
  std::unordered_map<std::uint64_t, member*> members_;
  std::uint64_t last_number_ = 0;
  list<member> unsubmitted_;
  std::size_t armed_ = 0;
  bool open_ = false;
};

}  // namespace cofab::detail
