#pragma once

#include "support/unique_fd.hpp"

struct io_uring;
struct io_uring_sqe;

namespace cofab::detail {

/// Keeps a forked child off the io_uring that it shares with its parent. It is called between fork and exec, so it
/// makes only system calls. On epoll it does nothing, since an epoll set is not touched once its waits are left.
class inherited_ring {
 public:
  explicit inherited_ring(::io_uring* ring) noexcept : ring_(ring) {}

  /// What the child submits stays with it, until `take_back` hands it to the kernel.
  void set_aside() noexcept;
  void take_back() noexcept;
  /// For good: what is left is a ring that nothing reads, and whose calls fail.
  void leave() noexcept;
  /// Asio has made a new ring in its place.
  void forget() noexcept;

 private:
  [[maybe_unused]] ::io_uring* ring_;
  unique_fd real_file_;
  [[maybe_unused]] ::io_uring_sqe* real_entries_ = nullptr;
  unsigned* real_tail_ = nullptr;
  [[maybe_unused]] unsigned tail_ = 0;
  [[maybe_unused]] unsigned first_own_ = 0;
  bool left_ = false;
};

}  // namespace cofab::detail
