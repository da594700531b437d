#include "support/relay.hpp"

#include "link/address.hpp"

namespace test {

using asio::ip::tcp;

struct relay::state {
  explicit state(asio::io_context& io)
      : acceptor(io, endpoint_of(any_port())), sockets{tcp::socket(io), tcp::socket(io)}, changed(io) {
    changed.expires_at(asio::steady_timer::time_point::max());
  }

  task<> change() {
    std::error_code woken;
    co_await changed.async_wait(asio::redirect_error(asio::use_awaitable, woken));
  }

  tcp::acceptor acceptor;
  std::array<tcp::socket, 2> sockets;  // By the direction that reads from it.
  std::array<std::size_t, 2> allowed{SIZE_MAX, SIZE_MAX};
  asio::steady_timer changed;
  std::size_t rate = 0;
  std::string transcript;
  int ended = 0;
};

namespace {

task<> copy(std::shared_ptr<relay::state> shared, std::size_t way) {
  std::vector<char> buffer(64 * KiB);
  asio::steady_timer pause(shared->changed.get_executor(), 0s);
  std::error_code failure;
  auto token = asio::redirect_error(asio::use_awaitable, failure);
  while (!failure) {
    const std::size_t size = co_await shared->sockets[way].async_read_some(asio::buffer(buffer), token);
    if (shared->transcript.size() < 64 * KiB) shared->transcript.append(buffer.data(), size);
    for (std::size_t passed = 0; passed < size && !failure;) {
      while (shared->allowed[way] == 0) co_await shared->change();
      const std::size_t part = std::min(size - passed, shared->allowed[way]);
      shared->allowed[way] -= part;
      passed += co_await asio::async_write(shared->sockets[1 - way], asio::buffer(&buffer[passed], part), token);
    }
    if (shared->rate == 0 || failure) continue;
    pause.expires_at(std::max(pause.expiry(), std::chrono::steady_clock::now() - 5ms) +
                     1'000'000us * size / shared->rate);
    co_await pause.async_wait(token);
  }
  for (tcp::socket& socket : shared->sockets) ::shutdown(socket.native_handle(), SHUT_RDWR);
  ++shared->ended;
  shared->changed.cancel();
}

task<> serve(std::shared_ptr<relay::state> shared, tcp::endpoint server) {
  co_await shared->acceptor.async_accept(shared->sockets[relay::to_server], asio::use_awaitable);
  co_await shared->sockets[relay::to_client].async_connect(server, asio::use_awaitable);
  for (std::size_t way = 0; way < 2; ++way) {
    shared->sockets[way].set_option(tcp::no_delay(true));
    asio::co_spawn(shared->changed.get_executor(), copy(shared, way), asio::detached);
  }
}

}  // namespace

tcp::endpoint endpoint_of(const std::string& address) {
  const auto parts = cofab::detail::split_address(address);
  return {asio::ip::make_address(parts.host), parts.port};
}

relay::relay(asio::io_context& io, const std::string& server) : state_(std::make_shared<state>(io)) {
  asio::co_spawn(io, serve(state_, endpoint_of(server)), asio::detached);
}

relay::~relay() {
  ::shutdown(state_->acceptor.native_handle(), SHUT_RDWR);
  state_->rate = 0;
  release(to_server);
  release(to_client);
}

std::string relay::address() const { return host() + ":" + std::to_string(state_->acceptor.local_endpoint().port()); }

void relay::allow(direction way, std::size_t bytes) const {
  state_->allowed[way] = bytes;
  state_->changed.cancel();
}

void relay::limit_rate(std::size_t bytes_per_second) const { state_->rate = bytes_per_second; }
const std::string& relay::transcript() const { return state_->transcript; }

task<> relay::finished() const {
  while (state_->ended < 2) co_await state_->change();
}

}  // namespace test
