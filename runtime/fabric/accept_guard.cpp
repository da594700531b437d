#include "fabric/accept_guard.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "link/interfaces.hpp"
#include "support/log.hpp"
#include "support/process_origin.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr int provider_header_size = 32;

/// The socket is not readable until it holds that much, or has ended.
void set_low_water(int socket, int bytes) noexcept {
  ::setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

}  // namespace

accept_guard::accept_guard(int wait_fd, std::size_t most_waiting) : most_waiting_(most_waiting) {
  if (!find_listener(wait_fd, 0)) {
    raise(errc::not_supported, "this libfabric's listening socket is not in its epoll set: use libfabric 1.17 or 2.6");
  }
}

// libfabric 2 keeps its sockets in a second epoll set, inside the one that it gives out.
bool accept_guard::find_listener(int epoll_fd, int depth) {
  unique_fd listing = open_listing(epoll_fd);
  if (!listing) {
    const int code = errno;
    throw error(classify_errno(code), fmt::format("/proc/self/fdinfo cannot be read ({}): a tcp listener needs /proc "
                                                  "mounted and a free file descriptor",
                                                  std::generic_category().message(code)));
  }
  std::vector<member> found = members_of(listing);
  for (const member& next : found) {
    int listening = 0;
    socklen_t size = sizeof listening;
    if (::getsockopt(next.fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) != 0) {
      if (depth != 0 || !find_listener(next.fd, 1)) continue;
      epoll_sets_.push_back(epoll_fd);
      return true;
    }
    if (listening != 0) {
      listener_ = next.fd;
      epoll_sets_.push_back(epoll_fd);
      listing_ = std::move(listing);
      permanent_ = std::move(found);
      return true;
    }
  }
  return false;
}

bool accept_guard::survey(time_point now) {
  std::map<member, time_point> present;
  bool any_new = false;
  for (const member& next : members_of(listing_)) {
    if (std::ranges::count(permanent_, next) != 0) continue;
    const auto known = waiting_.find(next);
    present.emplace(next, known == waiting_.end() ? now : known->second);
    if (known != waiting_.end()) continue;
    any_new = true;
    ::fcntl(next.fd, F_SETFL, O_NONBLOCK);
    ::fcntl(next.fd, F_SETFD, FD_CLOEXEC);  // For where there is no copy of libfabric to accept it so.
    // libfabric 2 forgets a socket, without closing it, if it finds a header and nothing after it.
    set_low_water(next.fd, provider_header_size + 1);
  }
  for (const auto& [socket, accepted] : std::exchange(waiting_, std::move(present))) {
    struct stat status{};
    const bool handed_on =
        !waiting_.contains(socket) && ::fstat(socket.fd, &status) == 0 && status.st_ino == socket.inode;
    if (handed_on) set_low_water(socket.fd, 1);
  }
  if (any_new && waiting_.size() > most_waiting_) {
    ::shutdown(std::ranges::min_element(waiting_, {}, [](const auto& entry) { return entry.second; })->first.fd,
               SHUT_RDWR);
  }
  return any_new;
}

void accept_guard::drop_accepted_before(time_point limit) noexcept {
  for (const auto& [socket, accepted] : waiting_) {
    if (accepted <= limit) ::shutdown(socket.fd, SHUT_RDWR);
  }
}

void accept_guard::stop_listening() const noexcept { ::shutdown(listener_, SHUT_RDWR); }

void accept_guard::leave_to_child() const noexcept {
  for (const int set : epoll_sets_) blank_fd(set);
}

bool accept_guard::client_is_queued() const noexcept {
  pollfd query{listener_, POLLIN, 0};
  return ::poll(&query, 1, 0) > 0 && (query.revents & POLLIN) != 0;
}

// Accepted sockets inherit the limit. The provider does not give out its socket, so that is found by its address.
void limit_blocking_reads(const socket_address& listening_on) {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unreadable)) {
    const int fd = std::stoi(entry.path().filename());
    if (socket_address::local_of(fd) != listening_on) continue;
    const timeval limit{0, 1000};
    ::setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  }
  if (unreadable)
    raise(errc::out_of_resources, "/proc/self/fd cannot be read ({}), and tcp needs it", unreadable.message());
}

}  // namespace cofab::detail::fabric
