// A C++ peer for the Python tests: cpp_peer ADDRESS. It checks what Python gives it, and then serves Python's calls.
#include <cofab/cofab.hpp>

#include <algorithm>
#include <iostream>

namespace {

namespace rpc = cofab::rpc;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("wrong: ") + what);
}

asio::awaitable<void> use_memory(cofab::runtime runtime, cofab::session python) {
  const cofab::message named = co_await python.async_receive();
  const cofab::region mine = runtime.allocate(4096, cofab::access::remote_read);
  std::ranges::fill(mine.bytes(), std::byte{7});
  co_await python.async_write(mine, cofab::remote_region::decode(named.bytes()));
  co_await python.async_send(mine.remote().encode());
  co_await python.async_receive();
}

asio::awaitable<void> make_calls(cofab::runtime runtime, rpc::client python) {
  const std::string echoed = co_await python.async_call<std::string>("echo", "hello");
  require(echoed == "hello", "the echo");

  const auto refused = co_await python.async_try_call<void>("refuse", "");
  require(refused.is(404) && refused.text() == "no such page", "the status");
  const auto missing = co_await python.async_try_call<void>("open", "");
  require(missing.code() == std::errc::no_such_file_or_directory, "the errno");

  const cofab::region page = runtime.allocate(4096, cofab::access::remote_write);
  const rpc::call_options lending{rpc::loan(page)};
  const auto items = python.open_stream<std::string>("fill", "", lending);
  const auto notice = co_await items.async_next();
  require(notice == "filled" && page.bytes().back() == std::byte{9}, "the loan");
  const auto after = co_await items.async_next();
  require(!after, "the stream's end");
}

asio::awaitable<void> run(cofab::runtime runtime, std::string address) {
  const cofab::session python = co_await runtime.async_connect(address);
  co_await use_memory(runtime, python);

  const rpc::server server(runtime);
  server.add("count", [](rpc::call call, std::uint32_t last) -> asio::awaitable<std::string> {
    for (std::uint32_t next = 1; next <= last; ++next) co_await call.async_yield(next);
    co_return call.metadata().at("trace");
  });
  server.add("refuse", []() -> asio::awaitable<void> {
    throw rpc::status(17, "bad \xff\n text");
    co_return;
  });
  server.serve(python);
  const rpc::client client(runtime, python);
  co_await make_calls(runtime, client);
  co_await python.lane(1).async_send("all is well");
  co_await python.async_wait_closed();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: cpp_peer ADDRESS");
  asio::io_context io{1};
  asio::co_spawn(io, run(cofab::runtime(io), argv[1]), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.run();
} catch (const std::exception& failure) {
  std::cerr << "cpp_peer: " << failure.what() << '\n';
  return 1;
}
