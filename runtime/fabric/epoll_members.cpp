#include "fabric/epoll_members.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <string>

namespace cofab::detail::fabric {

unique_fd open_listing(int epoll_fd) {
  return unique_fd(::open(fmt::format("/proc/self/fdinfo/{}", epoll_fd).c_str(), O_RDONLY | O_CLOEXEC));
}

// Each member is a line like "tfd: 5 events: 19 data: 55d0c0 pos:0 ino:61af sdev:8".
std::vector<epoll_member> members_of(const unique_fd& listing) {
  std::string text;
  std::array<char, 4096> part{};
  for (ssize_t size = 0;
       (size = ::pread(listing.get(), part.data(), part.size(), static_cast<off_t>(text.size()))) > 0;) {
    text.append(part.data(), static_cast<std::size_t>(size));
  }
  std::vector<epoll_member> found;
  for (std::size_t at = text.find("tfd:"); at != std::string::npos; at = text.find("tfd:", at + 1)) {
    const std::size_t inode = text.find("ino:", at);
    if (inode == std::string::npos) break;
    found.push_back(
        {static_cast<int>(std::strtol(&text[at + 4], nullptr, 10)), std::strtoul(&text[inode + 4], nullptr, 16)});
  }
  return found;
}

}  // namespace cofab::detail::fabric
