#pragma once

namespace cofab::detail {

/// Tells what a forked child has inherited from what it has made. The kernel's side of an inherited object is the
/// parent's too, so the child must neither use it nor shut it down.
class process_mark {
 public:
  process_mark() noexcept;

  [[nodiscard]] bool inherited() const noexcept;
  /// The process that made this has ended, so all that it made is ours.
  void take_over() const noexcept;

 private:
  unsigned generation_;
};

}  // namespace cofab::detail
