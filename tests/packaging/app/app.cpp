// A program outside the project: it sends itself a message, and succeeds if that arrives.
#include <cofab/cofab.hpp>

#include <algorithm>
#include <array>

namespace {

constexpr std::array greeting{std::byte{'h'}, std::byte{'i'}};

asio::awaitable<void> greet(cofab::runtime runtime, std::string address) {
  cofab::session peer = co_await runtime.async_connect(address);
  co_await peer.async_send(greeting);
  co_await peer.async_close();
}

asio::awaitable<void> expect_greeting(cofab::listener listener, bool& greeted) {
  cofab::session peer = co_await listener.async_accept();
  listener.close();
  const cofab::message message = co_await peer.async_receive();
  greeted = std::ranges::equal(message.bytes(), greeting);
  co_await peer.async_close();
}

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int main() {
  asio::io_context io{1};
  cofab::runtime runtime{io};
  cofab::listener listener = runtime.listen("127.0.0.1:0");
  bool greeted = false;
  asio::co_spawn(io, greet(runtime, listener.address()), &rethrow);
  asio::co_spawn(io, expect_greeting(listener, greeted), &rethrow);
  io.run();
  return greeted ? 0 : 1;
}
