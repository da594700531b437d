// An echo service and a client of it, in one process.
#include <cofab/cofab.hpp>

#include <iostream>

asio::awaitable<void> greet(cofab::runtime runtime) {
  const cofab::listener listener = runtime.listen("127.0.0.1:0");
  const cofab::rpc::server server(runtime);
  server.add("echo", [](std::string text) -> asio::awaitable<std::string> { co_return text; });
  server.serve(listener);

  const cofab::rpc::client client(runtime, co_await runtime.async_connect(listener.address()));
  std::cout << co_await client.async_call<std::string>("echo", "hello") << '\n';
}

int main() {
  asio::io_context io{1};
  asio::co_spawn(io, greet(cofab::runtime(io)), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.run();
}
