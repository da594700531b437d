#include "link/packet/side_listener.hpp"

#include "link/interfaces.hpp"
#include "protocol/handshake.hpp"
#include "support/log.hpp"

namespace cofab::detail {

void side_request::reject(std::span<const std::byte> data) noexcept {
  if (const unique_fd closing = std::move(socket)) side_socket::send_to(closing, protocol::reject{data});
}

class side_listener::caller final : public disposable, side_socket::events, timer {
 public:
  caller(side_listener& from, unique_fd accepted)
      : timer(from.owner()),
        address(socket_address::peer_of(accepted.get())),
        socket(from.owner(), *this, std::move(accepted)),
        listener_(from) {
    socket.begin_reading();
    expire_after(from.patience_);
  }

  using timer::stop;

  socket_address address;
  side_socket socket;
  std::list<std::unique_ptr<caller>>::iterator place;

 private:
  void on_records(protocol::reader records) override {
    std::optional<protocol::introduction> said;
    protocol::parse_as<protocol::introduce>(records, [&said](const protocol::introduce& record, std::uint8_t /*lane*/) {
      said = protocol::introduction::decode(record.payload);
    });
    if (!said) return;
    auto request = std::make_unique<side_request>(socket.release(), std::move(*said));
    listener_.drop(*this);
    request->took_last_fd = !listener_.spare_.take_back();
    listener_.on_request_(std::move(request));
    listener_.spare_.take_back();
  }

  void on_ended(int code) override {
    if (code == EPROTO)
      log(log_level::info, "refused {}: it is not cofab on a connectionless provider", address.text());
    listener_.drop(*this);
  }
  void on_expiry() override { listener_.drop(*this); }

  side_listener& listener_;
};

side_listener::side_listener(loop& owner, const socket_address& address, bool shares_port, const settings& config,
                             request_handler on_request)
    : poller(owner, {}),
      socket_(side_socket::open(address.family())),
      on_request_(std::move(on_request)),
      patience_(config.connect_timeout),
      most_callers_(config.max_handshakes),
      pause_(owner, *this) {
  const int on = 1;
  const int off = 0;
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (shares_port) ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
  if (address.family() == AF_INET6) ::setsockopt(socket_.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (::bind(socket_.get(), address.data(), address.size()) != 0 || ::listen(socket_.get(), SOMAXCONN) != 0) {
    raise_errno("the socket cannot listen");
  }
  resume();
}

side_listener::~side_listener() {
  unwatch();
  // A wait that is being cancelled, or a forked child, may still hold it.
  if (!owner().runner()->on_offer()) ::shutdown(socket_.get(), SHUT_RDWR);
  while (!callers_.empty()) turn_away(*callers_.front(), {});
}

void side_listener::resume() {
  spare_.take_back();
  watch(socket_.get());
}

void side_listener::turn_away(caller& which, std::span<const std::byte> reason) {
  which.socket.send(protocol::reject{reason});
  drop(which);
}

void side_listener::drop(caller& which) {
  which.stop();
  which.socket.close();
  std::unique_ptr<caller> last = std::move(*which.place);
  callers_.erase(which.place);
  owner().dispose(std::move(last));
}

bool side_listener::poll() {
  unique_fd accepted(::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!accepted) {
    if (classify_errno(errno) != errc::out_of_resources) return false;
    if (spare_.give_up()) return true;
    // The fd stays readable, so waiting on it would spin.
    log(log_level::debug, "the listener on {} cannot accept: out of file descriptors?", address().text());
    unwatch();
    pause_.expire_after(pause_without_fds);
    return false;
  }
  if (callers_.size() == most_callers_)
    turn_away(*callers_.front(), protocol::server_handshake::refuse(protocol::refusal::busy).reply);
  callers_.push_back(std::make_unique<caller>(*this, std::move(accepted)));
  callers_.back()->place = std::prev(callers_.end());
  return true;
}

}  // namespace cofab::detail
