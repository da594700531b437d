#pragma once

#include "support/stage.hpp"

namespace test {

/// A TCP relay for one session, which can hold a stream at an exact byte, cut it, or slow them all down. For the tcp
/// provider.
class relay {
 public:
  enum direction : std::uint8_t { to_server, to_client };
  /// Connections are numbered as they come.
  static constexpr std::size_t frames = 0;
  static constexpr std::size_t first_rail = 1;

  relay(asio::io_context& io, const std::string& server);
  relay(const relay&) = delete;
  relay& operator=(const relay&) = delete;
  ~relay();

  [[nodiscard]] std::string address() const;

  /// Passes this many more bytes that way, and then holds the rest. The connection may be yet to come.
  void allow(direction way, std::size_t bytes, std::size_t connection = first_rail) const;
  void release(direction way, std::size_t connection = first_rail) const { allow(way, SIZE_MAX, connection); }
  void cut(std::size_t connection = first_rail) const;
  void limit_rate(std::size_t bytes_per_second) const;
  /// Every byte that has passed, in both directions, up to the first 64 KiB.
  [[nodiscard]] const std::string& transcript() const;
  /// Waits until both directions have ended.
  [[nodiscard]] task<> finished(std::size_t connection = first_rail) const;

  struct state;

 private:
  std::shared_ptr<state> state_;
};

/// A session whose bytes pass through a relay.
struct relayed {
  explicit relayed(stage& s)
      : listener(s.server.listen(any_port())), wire(s.io, listener.address()), client(s.client) {}

  task<> open() {
    a = co_await client.async_connect(wire.address());
    b = co_await listener.async_accept();
  }

  cofab::listener listener;
  relay wire;
  cofab::runtime client;
  cofab::session a;
  cofab::session b;
};

/// Starts a write of one chunk, and returns when only a part of it has landed.
task<pending> half_a_write(stage& s, relayed& link, cofab::region target, std::size_t connection = relay::first_rail);

asio::ip::tcp::endpoint endpoint_of(const std::string& address);

}  // namespace test
