#pragma once

#include <poll.h>

#include <span>
#include <vector>

#include "fabric/handles.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail::fabric {

/// One fd to sleep on, for a queue that was opened with FI_WAIT_POLLFD and so has a list of them.
class poll_list {
 public:
  /// Throws cofab::error.
  poll_list();

  [[nodiscard]] int fd() const noexcept { return set_.get(); }

  /// The queue's fds now; none if it will not tell.
  std::span<const pollfd> fetch(fid& queue);
  /// Call before each sleep. Returns whether `fd()` now becomes readable whenever one of the queue's fds is ready.
  bool follow(fid& queue);
  /// Call before the provider closes any of them, since its number may come back as another socket's.
  void clear() noexcept;

 private:
  unique_fd set_;
  std::vector<pollfd> members_;
  std::vector<pollfd> wanted_;
};

}  // namespace cofab::detail::fabric
