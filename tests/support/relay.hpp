#pragma once

#include "support/stage.hpp"

namespace test {

/// A TCP relay for one connection, which can hold a stream at an exact byte or slow it down. For the tcp provider.
class relay {
 public:
  enum direction : std::uint8_t { to_server, to_client };

  relay(asio::io_context& io, const std::string& server);
  relay(const relay&) = delete;
  relay& operator=(const relay&) = delete;
  ~relay();

  [[nodiscard]] std::string address() const;

  /// Passes this many more bytes that way, and then holds the rest.
  void allow(direction way, std::size_t bytes) const;
  void release(direction way) const { allow(way, SIZE_MAX); }
  void limit_rate(std::size_t bytes_per_second) const;
  /// Every byte that has passed, in both directions, up to the first 64 KiB.
  [[nodiscard]] const std::string& transcript() const;
  /// Waits until both directions have ended.
  [[nodiscard]] task<> finished() const;

  struct state;

 private:
  std::shared_ptr<state> state_;
};

asio::ip::tcp::endpoint endpoint_of(const std::string& address);

}  // namespace test
