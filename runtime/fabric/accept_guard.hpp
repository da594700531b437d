#pragma once

#include <map>
#include <vector>

#include <cofab/detail/timer.hpp>

#include "fabric/epoll_members.hpp"
#include "link/address.hpp"

namespace cofab::detail::fabric {

/// Looks after the sockets that the tcp provider has accepted and not yet heard from. Left alone, they block the thread
/// if a client sends half a request, stay open for ever if it sends nothing, and leak when the listener closes.
///
/// The provider never reads a socket in the call that accepts it, so a survey after each call is soon enough.
class accept_guard {
 public:
  /// `wait_fd` is the listener's event queue's. Throws cofab::error.
  accept_guard(int wait_fd, std::size_t most_waiting);

  /// Makes new sockets non-blocking, and drops the oldest beyond the limit. Returns whether there were new ones.
  bool survey(time_point now);
  /// The provider closes a dropped socket the next time that it runs.
  void drop_accepted_before(time_point limit) noexcept;
  void stop_listening() const noexcept;
  /// Closing the listener then changes nothing that a forked child shares.
  void leave_to_child() const noexcept;

  [[nodiscard]] bool client_is_queued() const noexcept;
  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }

 private:
  using member = epoll_member;

  bool find_listener(int epoll_fd, int depth);

  unique_fd listing_;  // Kept open, so that it works when fds have run out.
  int listener_ = -1;
  std::vector<int> epoll_sets_;  // That lead to it.
  std::vector<member> permanent_;
  std::map<member, time_point> waiting_;
  std::size_t most_waiting_;
};

/// For a listener whose accepted sockets cannot be told from its established ones: has a read of any of them give up
/// after a millisecond. Throws cofab::error.
void limit_blocking_reads(const socket_address& listening_on);

}  // namespace cofab::detail::fabric
