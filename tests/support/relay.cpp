#include "support/relay.hpp"

#include <map>

#include "link/address.hpp"

namespace test {

using asio::ip::tcp;

struct relay::state {
  struct connection {
    std::vector<tcp::socket> sockets;  // By the direction that reads from it.
    std::array<std::size_t, 2> allowed{SIZE_MAX, SIZE_MAX};
    int ended = 0;
  };

  explicit state(asio::io_context& io) : acceptor(io, endpoint_of(any_port())), changed(io) {
    changed.expires_at(asio::steady_timer::time_point::max());
  }

  task<> change() {
    asio_code woken;
    co_await changed.async_wait(asio::redirect_error(asio::use_awaitable, woken));
  }

  tcp::acceptor acceptor;
  std::map<std::size_t, connection> connections;
  asio::steady_timer changed;
  std::size_t rate = 0;
  std::array<std::chrono::steady_clock::time_point, 2> busy_until{};
  std::string transcript;
};

namespace {

// A direction ends only after all that it holds has been passed on, as a path's would.
task<> copy(std::shared_ptr<relay::state> shared, relay::state::connection& own, std::size_t way) {
  std::vector<char> buffer(64 * KiB);
  asio::steady_timer pause(shared->changed.get_executor());
  asio_code failure;
  auto token = asio::redirect_error(asio::use_awaitable, failure);
  while (!failure) {
    const std::size_t most = shared->rate == 0 ? buffer.size() : shared->rate / 100;
    const std::size_t size = co_await own.sockets[way].async_read_some(asio::buffer(buffer, most), token);
    if (shared->transcript.size() < 64 * KiB) shared->transcript.append(buffer.data(), size);
    for (std::size_t passed = 0; passed < size && !failure;) {
      while (own.allowed[way] == 0) co_await shared->change();
      const std::size_t part = std::min(size - passed, own.allowed[way]);
      own.allowed[way] -= part;
      passed += co_await asio::async_write(own.sockets[1 - way], asio::buffer(&buffer[passed], part), token);
    }
    if (shared->rate == 0 || failure) continue;
    auto& until = shared->busy_until[way];
    pause.expires_at(until =
                         std::max(until, std::chrono::steady_clock::now() - 5ms) + 1'000'000us * size / shared->rate);
    co_await pause.async_wait(token);
  }
  while (own.allowed[1 - way] == 0) co_await shared->change();
  for (tcp::socket& socket : own.sockets) ::shutdown(socket.native_handle(), SHUT_RDWR);
  ++own.ended;
  shared->changed.cancel();
}

task<> serve(std::shared_ptr<relay::state> shared, tcp::endpoint server) {
  const auto executor = shared->changed.get_executor();
  for (std::size_t number = 0;; ++number) {
    tcp::socket client = co_await shared->acceptor.async_accept(asio::use_awaitable);
    relay::state::connection& own = shared->connections[number];
    own.sockets.push_back(std::move(client));
    co_await own.sockets.emplace_back(executor).async_connect(server, asio::use_awaitable);
    for (std::size_t way = 0; way < 2; ++way) {
      own.sockets[way].set_option(tcp::no_delay(true));
      asio::co_spawn(executor, copy(shared, own, way), asio::detached);
    }
  }
}

}  // namespace

tcp::endpoint endpoint_of(const std::string& address) {
  const auto parts = cofab::detail::split_address(address);
  return {asio::ip::make_address(parts.host), parts.port};
}

task<pending> half_a_write(stage& s, relayed& link, cofab::region target, std::size_t connection) {
  const cofab::region source = s.client.allocate(target.size());
  fill(source.bytes(), 1);
  link.wire.allow(relay::to_server, target.size() / 2, connection);
  const pending writing;
  link.a.async_write(source, target.remote(), writing.token());
  co_await until_touched(s.server, target.bytes());
  co_return writing;
}

relay::relay(asio::io_context& io, const std::string& server) : state_(std::make_shared<state>(io)) {
  asio::co_spawn(io, serve(state_, endpoint_of(server)), asio::detached);
}

relay::~relay() {
  ::shutdown(state_->acceptor.native_handle(), SHUT_RDWR);
  state_->rate = 0;
  for (auto& [number, own] : state_->connections) own.allowed = {SIZE_MAX, SIZE_MAX};
  state_->changed.cancel();
}

std::string relay::address() const { return host() + ":" + std::to_string(state_->acceptor.local_endpoint().port()); }

void relay::allow(direction way, std::size_t bytes, std::size_t connection) const {
  state_->connections[connection].allowed[way] = bytes;
  state_->changed.cancel();
}

void relay::cut(std::size_t connection) const {
  for (tcp::socket& socket : state_->connections[connection].sockets) ::shutdown(socket.native_handle(), SHUT_RDWR);
}

void relay::limit_rate(std::size_t bytes_per_second) const { state_->rate = bytes_per_second; }
const std::string& relay::transcript() const { return state_->transcript; }

task<> relay::finished(std::size_t connection) const {
  while (state_->connections[connection].ended < 2) co_await state_->change();
}

}  // namespace test
