// How the services start and stop.
#pragma once

#include <cofab/cofab.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <csignal>
#include <cstdlib>
#include <iostream>

namespace service {

/// Whom a server admits. Even one that listens on loopback can be reached by every user of its host.
class admission {
 public:
  explicit admission(CLI::App& serving) : serving_(serving) {
    serving.add_flag("--public", public_, "With no secret, serve anyone who can connect");
  }

  /// Throws if this is a server, and nobody has said whom it is for.
  [[nodiscard]] cofab::options options() const {
    if (public_) return {.trust_network = true};
    // The runtime refuses a secret that is empty or does not load.
    if (!serving_ || std::getenv("COFAB_SECRET") || std::getenv("COFAB_SECRET_FILE")) return {};
    throw std::runtime_error(
        "with no secret, anyone who can connect would be served. Run `export COFAB_SECRET=$(head -c 32 /dev/urandom | "
        "base64)` and give the clients the same, or pass --public");
  }

 private:
  const CLI::App& serving_;
  bool public_ = false;
};

/// Runs `work` and throws what it threw. SIGTERM and SIGINT reach it as cancellation.
inline void run(asio::io_context& io, asio::awaitable<void> work) {
  asio::cancellation_signal stop;
  asio::signal_set signals(io, SIGTERM, SIGINT);
  signals.async_wait([&stop](std::error_code cancelled, int /*signal*/) {
    if (!cancelled) stop.emit(asio::cancellation_type::terminal);
  });
  std::exception_ptr failure;
  asio::co_spawn(io, std::move(work), asio::bind_cancellation_slot(stop.slot(), [&](std::exception_ptr thrown) {
                   failure = std::move(thrown);
                   signals.cancel();
                 }));
  io.run();
  if (failure) std::rethrow_exception(failure);
}

/// Serves until cancelled, and then gives the calls that are running five seconds to finish.
inline asio::awaitable<void> serve(cofab::runtime runtime, cofab::rpc::server server, std::string address) {
  const cofab::listener listener = runtime.listen(address);
  server.serve(listener);
  std::cout << "listening on " << listener.address() << '\n' << std::flush;

  auto ended = asio::error::make_error_code(asio::error::operation_aborted);  // Of the type that this Asio uses.
  auto no_throw = asio::redirect_error(asio::use_awaitable, ended);
  co_await runtime.async_sleep(std::chrono::hours::max(), no_throw);
  co_await asio::this_coro::reset_cancellation_state();
  co_await server.async_drain(cofab::within(std::chrono::seconds(5), no_throw));
  server.close();
  std::cout << (ended ? "stopped, cutting off the clients that were left\n" : "drained\n");
}

/// A channel that waits out a server's restart, but not for so long that a wrong address looks like a hang.
inline cofab::rpc::channel dial(const cofab::runtime& runtime, const std::string& address) {
  return {runtime, address, {.max_wait = std::chrono::seconds(2)}};
}

}  // namespace service
