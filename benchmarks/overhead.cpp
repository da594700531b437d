// Repeats one kind of operation over an in-memory link, for callgrind to count: overhead MODE COUNT [--awaiter]
#include <cofab/cofab.hpp>
#include <cofab/task.hpp>

#include <CLI/CLI.hpp>

#include "bare_ring.hpp"
#include "loop/service.hpp"
#include "memory_network.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace {

using cofab::session;

template <class Token, class T = void>
using coroutine = std::conditional_t<std::same_as<Token, cofab::use_awaiter_t>, cofab::task<T>, asio::awaitable<T>>;

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

void start(asio::io_context& io, asio::awaitable<void> body) { asio::co_spawn(io, std::move(body), rethrow); }
void start(asio::io_context& io, cofab::task<> body) { cofab::spawn(io, std::move(body), rethrow); }

template <class Token>
coroutine<Token> receive(Token token, session peer, std::size_t count, bool echoing) {
  for (; count > 0; --count) {
    const cofab::message next = co_await peer.async_receive(token);
    if (echoing) co_await peer.async_send(next.bytes(), token);
  }
}

template <class Token>
coroutine<Token> call(Token token, cofab::rpc::client client, std::size_t& left, asio::io_context& io) {
  const std::string argument(64, 'x');
  for (; left > 0; left -= left > 0 ? 1 : 0) co_await client.async_call("echo", argument, token);
  io.stop();
}

template <class Token>
coroutine<Token> write(Token token, session peer, cofab::region local, cofab::remote_region remote, std::size_t& left,
                       asio::io_context& io) {
  for (; left > 0; left -= left > 0 ? 1 : 0) co_await peer.async_write(local, remote, token);
  io.stop();
}

template <class Token>
coroutine<Token> repeat(Token token, asio::io_context& io, cofab::runtime runtime, std::string mode,
                        std::size_t count) {
  const cofab::listener listener = runtime.listen("127.0.0.1:1");
  const session ours = co_await runtime.async_connect("127.0.0.1:1", token);
  const session theirs = co_await listener.async_accept(token);
  const cofab::region local = runtime.allocate(64);
  const cofab::region target = runtime.allocate(64, cofab::access::remote_read_write);
  const cofab::remote_region remote = target.remote();
  const bool echoing = mode == "round-trip";

  if (mode == "calls" || mode == "call" || mode == "coroutine-calls") {
    const cofab::rpc::server server(runtime);
    if (mode == "coroutine-calls") {
      server.add("echo", [](std::string_view text) -> coroutine<Token, std::string_view> { co_return text; });
    } else {
      server.add("echo", [](std::string_view text) { return text; });
    }
    server.serve(theirs);
    const cofab::rpc::client client(runtime, ours);
    for (int worker = 0; worker < (mode == "call" ? 1 : 64); ++worker) start(io, call(token, client, count, io));
    co_await ours.async_wait_closed(token);
  } else if (mode == "writes") {
    for (int worker = 0; worker < 64; ++worker) start(io, write(token, ours, local, remote, count, io));
    co_await ours.async_wait_closed(token);
  } else if (mode == "read") {
    for (; count > 0; --count) co_await ours.async_read(remote, local, token);
  } else {
    start(io, receive(token, theirs, count, echoing));
    for (; count > 0; --count) {
      co_await ours.async_send(local.bytes(), token);
      if (echoing) co_await ours.async_receive(token);
    }
    while (theirs.stats().messages_received < ours.stats().messages_sent)
      co_await runtime.async_sleep(std::chrono::seconds(0), token);
  }
  io.stop();
}

[[gnu::noinline]] void pass_through_bare_rings(std::size_t count, std::size_t size) {
  namespace bare = cofab::bench::bare;
  std::vector<bare::ring> rings(2);
  bare::payload bytes{};
  for (std::uint64_t number = 1; number <= count; ++number) {
    for (bare::ring& way : rings) {
      bare::send(way, number, bytes, size);
      bare::receive(way, number, bytes, size);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::string mode;
  std::size_t count = 0;
  bool awaiter = false;
  CLI::App app("Repeats an operation over an in-memory link");
  app.add_option("mode", mode)
      ->required()
      ->check(CLI::IsMember({"floor", "await", "round-trip", "read", "writes", "call", "calls", "coroutine-calls"}));
  app.add_option("count", count)->required();
  app.add_flag("--awaiter", awaiter, "Await with use_awaiter from a task");
  CLI11_PARSE(app, argc, argv);

  if (mode == "floor") {
    const volatile std::size_t size = 64;  // As unknown to the compiler as a message's is.
    pass_through_bare_rings(count, size);
    return 0;
  }

  namespace detail = cofab::detail;
  // A clock that stands still: under callgrind a real one would end each turn a hundred times too early.
  const detail::time_point clock;
  asio::io_context io{1};
  const detail::shared_resources shared(detail::settings(), std::make_shared<cofab::bench::memory_network>());
  const auto runtime = detail::internals::make<cofab::runtime>(
      std::make_shared<detail::runtime_core>(detail::loop_for(io, &clock), shared, 0));
  awaiter ? start(io, repeat(cofab::use_awaiter, io, runtime, mode, count))
          : start(io, repeat(asio::use_awaitable, io, runtime, mode, count));
  io.run();
}
