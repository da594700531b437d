#include "link/packet/side_socket.hpp"

#include <netinet/tcp.h>

#include "link/interfaces.hpp"

namespace cofab::detail {

unique_fd side_socket::open(int family, const socket_address& source) {
  unique_fd socket(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) raise_errno("no socket could be opened");
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // Accepted sockets inherit it.
  if (source.valid() && ::bind(socket.get(), source.data(), source.size()) != 0)
    raise_errno("a socket cannot be bound");
  return socket;
}

side_socket::side_socket(loop& owner, events& target, unique_fd socket) noexcept
    : poller(owner, {}), target_(target), socket_(std::move(socket)) {}

void side_socket::dial(const socket_address& peer, std::vector<std::byte> opening) {
  opening_ = std::move(opening);
  if (::connect(socket_.get(), peer.data(), peer.size()) != 0 && errno != EINPROGRESS) failure_ = errno;
  watch(socket_.get(), readiness::writable);
}

// A peer that lets the buffer fill with records this few and small is not following the protocol.
void side_socket::send_bytes(const unique_fd& socket, std::span<const std::byte> bytes) noexcept {
  if (::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes))
    ::shutdown(socket.get(), SHUT_RDWR);
}

unique_fd side_socket::release() noexcept {
  unwatch();
  return std::move(socket_);
}

// A forked child holds the socket too, so closing alone would tell the peer nothing.
void side_socket::close() noexcept {
  if (const unique_fd closing = release()) ::shutdown(closing.get(), SHUT_RDWR);
}

void side_socket::on_readable() noexcept {
  ready_ = true;
  wake();
}

bool side_socket::poll() {
  if (socket_ && failure_ != 0) end(failure_);
  if (socket_ && std::exchange(ready_, false)) opening_.empty() ? read() : finish_dialling();
  return false;  // The fd says if there is more.
}

void side_socket::finish_dialling() {
  int code = 0;
  socklen_t size = sizeof code;
  ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &code, &size);
  if (code != 0) return end(code);
  send(protocol::introduce{std::exchange(opening_, {})});
  unwatch();
  begin_reading();
}

void side_socket::read() {
  const ssize_t count = ::recv(socket_.get(), received_.data() + size_, received_.size() - size_, 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) return end(count == 0 ? 0 : errno);
  size_ += static_cast<std::size_t>(count);

  const auto bytes = std::span(received_).first(size_);
  const std::size_t whole = protocol::whole_records(bytes, bytes.size());
  try {
    if (whole != 0) target_.on_records(protocol::reader(bytes.first(whole)));
  } catch (const protocol::violation&) {
    return end(EPROTO);
  }
  size_ -= whole;
  std::memmove(received_.data(), received_.data() + whole, size_);
  if (size_ >= protocol::record_header_size && protocol::first_record_size(received_) > received_.size()) end(EPROTO);
}

void side_socket::end(int code) {
  if (!socket_) return;
  close();
  target_.on_ended(code);
}

}  // namespace cofab::detail
