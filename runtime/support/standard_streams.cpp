#include "support/standard_streams.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <initializer_list>

namespace cofab::detail {
namespace {

constinit struct stat first_standard_error{};

[[gnu::constructor(101)]] void note_standard_error() noexcept { ::fstat(STDERR_FILENO, &first_standard_error); }

// As the journal's is. Neither cofab nor libfabric connects to a socket that has a path.
bool leads_to_a_path(int socket) noexcept {
  sockaddr_un peer{};
  socklen_t size = sizeof peer;
  return ::getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) == 0 && peer.sun_family == AF_UNIX &&
         peer.sun_path[0] != '\0';
}

}  // namespace

void fill_standard_fds() noexcept {
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(standard, F_GETFD) != -1) continue;
    const int filler = ::open("/dev/null", O_RDWR | O_CLOEXEC);
    if (filler > STDERR_FILENO) ::close(filler);  // Another thread took the number first.
  }
}

// A redirection never closes on exec, and all that cofab, Asio and rdma-core open does. libfabric's sockets and epoll
// sets do not, and are known by their type.
bool has_standard_error() noexcept {
  struct stat now{};
  if (::fstat(STDERR_FILENO, &now) != 0) return false;
  const bool has_no_type = (now.st_mode & S_IFMT) == 0;
  if (has_no_type) return false;
  if (now.st_dev == first_standard_error.st_dev && now.st_ino == first_standard_error.st_ino) return true;
  return ::fcntl(STDERR_FILENO, F_GETFD) == 0 && (!S_ISSOCK(now.st_mode) || leads_to_a_path(STDERR_FILENO));
}

}  // namespace cofab::detail
