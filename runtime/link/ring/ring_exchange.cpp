#include "link/ring/ring_exchange.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include "link/interfaces.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

// Any process on the host can see the name and call it, so a few callers may come before the right one.
constexpr int most_callers = 8;

unique_fd open_unix_socket() {
  unique_fd made(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) raise_errno("no Unix socket could be opened");
  return made;
}

/// Calls `bind` or `connect` with the invitation's name.
int with_name(decltype(&::connect) call, const unique_fd& socket, const protocol::ring_invitation& terms) {
  sockaddr_un address{AF_UNIX, {}};
  const char* const end = fmt::format_to(address.sun_path + 1, "cofab-{:016x}{:016x}", terms.name[0], terms.name[1]);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address)));
}

/// The secret, with one descriptor.
struct parcel {
  parcel() noexcept = default;
  parcel(const parcel&) = delete;
  parcel& operator=(const parcel&) = delete;
  ~parcel() = default;

  decltype(protocol::ring_invitation::secret) secret{};
  iovec data{secret.data(), sizeof secret};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
  // With no room for padding, the kernel closes any descriptor after the first.
  msghdr header{nullptr, 0, &data, 1, control.data(), CMSG_LEN(sizeof(int)), 0};
};

}  // namespace

ring_invitation::ring_invitation() : terms_(random_value<protocol::ring_invitation>()), listener_(open_unix_socket()) {
  if (with_name(&::bind, listener_, terms_) != 0 || ::listen(listener_.get(), most_callers - 1) != 0)
    raise_errno("a Unix socket cannot listen");
}

passed_ring ring_invitation::collect() {
  for (int count = 0; count < most_callers; ++count) {
    passed_ring found{unique_fd(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)), {}};
    if (!found.socket && errno == EAGAIN) break;
    if (!found.socket) raise_errno("the neighbour's socket could not be accepted");
    parcel got;
    const ssize_t size = ::recvmsg(found.socket.get(), &got.header, MSG_CMSG_CLOEXEC);
    const cmsghdr* const rights = size > 0 ? CMSG_FIRSTHDR(&got.header) : nullptr;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(rights), sizeof file);
      found.file = unique_fd(file);
    }
    if (size != sizeof got.secret || sodium_memcmp(got.secret.data(), terms_.secret.data(), sizeof got.secret) != 0)
      continue;
    if (!found.file) raise(errc::out_of_resources, "no descriptor was free for the shared memory");
    return found;
  }
  raise(errc::incompatible_peer, "it passed no shared memory");
}

unique_fd call_neighbour(const protocol::ring_invitation& terms) {
  unique_fd socket = open_unix_socket();
  if (with_name(&::connect, socket, terms) == 0) return socket;
  if (errno != ECONNREFUSED) raise_errno("the neighbour's socket could not be reached");
  return {};
}

void pass_ring(int socket, const unique_fd& file, const protocol::ring_invitation& terms) {
  parcel sent;
  sent.secret = terms.secret;
  cmsghdr* const rights = CMSG_FIRSTHDR(&sent.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int passed = file.get();
  std::memcpy(CMSG_DATA(rights), &passed, sizeof passed);
  if (::sendmsg(socket, &sent.header, MSG_NOSIGNAL) != sizeof sent.secret)
    raise_errno("the shared memory could not be passed");
}

}  // namespace cofab::detail
