// What the RPC tests share.
#pragma once

#include <deque>

#include "support/stage.hpp"

namespace test {

namespace rpc = cofab::rpc;

/// A call that runs while the test goes on.
class started_call {
 public:
  started_call(const rpc::caller& client, std::string_view method, std::string_view argument,
               rpc::call_options options = {}) {
    client.async_call(method, argument, std::move(options), handler{ended_.token(), seen_});
  }

  [[nodiscard]] bool done() const { return ended_.done(); }
  void cancel(asio::cancellation_type type = asio::cancellation_type::terminal) const { ended_.cancel(type); }
  [[nodiscard]] task<std::error_code> result() const { return ended_.result(); }
  /// The reply, or the error's text.
  [[nodiscard]] const std::string& text() const { return *seen_; }

 private:
  struct handler : pending::handler {
    std::shared_ptr<std::string> seen;

    void operator()(const std::exception_ptr& failure, const rpc::payload& reply) const {
      *seen = reply.text();
      try {
        if (failure) std::rethrow_exception(failure);
      } catch (const cofab::error& cause) {
        *seen = cause.what();
      }
      pending::handler::operator()(failure);
    }
  };

  pending ended_;
  std::shared_ptr<std::string> seen_ = std::make_shared<std::string>();
};

/// A server with "echo", and "hold", which echoes once the test lets it or ends when it is cancelled.
struct service : stage {
  explicit service(const rpc::server_options& limits = {}, const cofab::options& both = {})
      : stage(both), handlers(server, limits) {
    handlers.add("echo", [](std::string_view text) -> task<std::string_view> { co_return text; });
    handlers.add("hold", [this](std::string_view text) { return hold(text); });
  }

  task<rpc::client> dial() {
    const session_pair ends = co_await connect(client, server);
    handlers.serve(ends.accepted);
    co_return rpc::client(client, ends.dialled);
  }

  void run_client(const std::function<task<>(rpc::client)>& body) {
    run([&]() -> task<> { co_await body(co_await dial()); });
  }

  task<> until_held(std::size_t count) {
    while (held.size() < count) co_await server.async_sleep(200us);
  }
  task<> until_cancelled(std::size_t count) {
    while (cancelled < count) co_await server.async_sleep(200us);
  }
  void release(std::size_t index) { held.at(index).emit(asio::cancellation_type::total); }

  task<std::string_view> hold(std::string_view text) {
    asio::cancellation_signal& wake = held.emplace_back();
    asio::steady_timer gate(io, asio::steady_timer::time_point::max());
    wake.slot().assign([&gate](asio::cancellation_type) { gate.cancel(); });
    most_running = std::max(most_running, ++running);
    std::error_code woken;
    co_await gate.async_wait(asio::redirect_error(asio::use_awaitable, woken));
    wake.slot().clear();
    --running;
    const asio::cancellation_state state = co_await asio::this_coro::cancellation_state;
    if (state.cancelled() == asio::cancellation_type::terminal) ++cancelled;
    co_return text;
  }

  rpc::server handlers;
  std::deque<asio::cancellation_signal> held;
  std::size_t running = 0;
  std::size_t most_running = 0;
  std::size_t cancelled = 0;
};

/// Takes the process's log for as long as it lives.
struct captured_log {
  captured_log() {
    cofab::set_log_sink([this](cofab::log_level /*level*/, std::string_view line) { lines.emplace_back(line); });
  }
  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;
  ~captured_log() { cofab::set_log_sink({}); }

  mutable std::vector<std::string> lines;
};

/// As `until`, for a lambda: g++ 12 destroys a std::function that is made inside a co_await twice.
template <class Condition>
task<> eventually(cofab::runtime on, Condition condition) {
  while (!condition()) co_await on.async_sleep(200us);
}

inline task<> check_echo(rpc::caller client) {
  const started_call call(client, "echo", "still here");
  CHECK(co_await call.result() == success);
  CHECK(call.text() == "still here");
}

inline std::string text_of(std::size_t size, std::uint64_t seed) {
  std::string text(size, '\0');
  fill(std::as_writable_bytes(std::span(text)), seed);
  return text;
}

}  // namespace test
