// An echo server, and a client for it.
//
//   echo --listen 127.0.0.1:7471
//   echo 127.0.0.1:7471 hello world
#include <cofab/cofab.hpp>

#include <iostream>

using namespace std::chrono_literals;

namespace {

// Ends with asio::error::eof when the client closes.
asio::awaitable<void> echo(cofab::session peer) {
  for (;;) {
    const cofab::message message = co_await peer.async_receive();
    co_await peer.async_send(message.bytes());
  }
}

asio::awaitable<void> serve(cofab::runtime runtime, std::string address) {
  const cofab::listener listener = runtime.listen(address);
  std::cout << "listening on " << listener.address() << '\n' << std::flush;
  for (;;) asio::co_spawn(runtime.get_executor(), echo(co_await listener.async_accept()), asio::detached);
}

asio::awaitable<void> say(cofab::runtime runtime, std::string address, std::vector<std::string> words) {
  const cofab::session server = co_await runtime.async_connect(address);
  for (const std::string& word : words) {
    co_await server.async_send(word);
    const cofab::message reply = co_await server.async_receive(cofab::within(5s));
    std::cout << reply.text() << '\n';
  }
  co_await server.async_close();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 2) {
    std::cerr << "usage: echo --listen HOST:PORT\n       echo HOST:PORT WORD...\n";
    return 2;
  }
  asio::io_context io{1};
  const cofab::runtime runtime{io};
  asio::co_spawn(io,
                 arguments[0] == "--listen" ? serve(runtime, arguments[1])
                                            : say(runtime, arguments[0], {arguments.begin() + 1, arguments.end()}),
                 [](const std::exception_ptr& failure) {
                   if (failure) std::rethrow_exception(failure);
                 });
  io.run();
} catch (const std::exception& failure) {
  std::cerr << "echo: " << failure.what() << '\n';
  return 1;
}
