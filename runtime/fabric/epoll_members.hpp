// The tcp provider does not give out its sockets, but it waits for them with epoll, and the kernel lists an epoll set's
// members in /proc.
#pragma once

#include <vector>

#include "support/unique_fd.hpp"

namespace cofab::detail::fabric {

struct epoll_member {
  int fd;
  unsigned long inode;  // Tells a socket from an earlier one that had its number.
  auto operator<=>(const epoll_member&) const = default;
};

/// Null, with `errno` set, if /proc cannot be read.
unique_fd open_listing(int epoll_fd);
/// The members now.
std::vector<epoll_member> members_of(const unique_fd& listing);

}  // namespace cofab::detail::fabric
