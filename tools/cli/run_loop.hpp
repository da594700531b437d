#pragma once

#include <csignal>
#include <exception>
#include <initializer_list>

#include <cofab/cofab.hpp>

#include "cli/console.hpp"

namespace cofab::cli {

/// Runs `io` until `work` ends, and throws what that threw. One of `signals` stops it and throws `interrupted`.
inline void run_loop(asio::io_context& io, asio::awaitable<void> work,
                     std::initializer_list<int> signals = {SIGINT, SIGTERM}) {
  asio::signal_set stop_requests(io);
  for (const int signal : signals) stop_requests.add(signal);
  stop_requests.async_wait([](std::error_code error, int signal) {
    if (error) return;
    show_status({});
    throw interrupted(signal);
  });
  asio::co_spawn(io, std::move(work), [&io](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
    io.stop();
  });
  io.run();
}

}  // namespace cofab::cli
