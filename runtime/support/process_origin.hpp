#pragma once

namespace cofab::detail {

/// Tells what a forked child has inherited from what it has made. The kernel's side of an inherited object is the
/// parent's too, so the child must neither use it nor shut it down.
class process_origin {
 public:
  process_origin() noexcept;

  [[nodiscard]] bool inherited() const noexcept;
  /// The process that made this has ended, so all that it made is ours.
  void take_over() const noexcept;

 private:
  unsigned generation_;
};

/// Lets go of a file that another process still uses, and keeps its number taken: by an empty epoll set, which can be
/// waited for and is never ready. It makes only system calls.
void blank_fd(int fd) noexcept;

}  // namespace cofab::detail
