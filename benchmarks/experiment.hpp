// What the benchmarks that are written with cofab share.
#pragma once

#include <cofab/cofab.hpp>

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>

#include "harness.hpp"
#include "measure/process.hpp"

namespace cofab::bench {

inline double resident_bytes(pid_t process) {
  double mapped_pages = 0;
  double resident_pages = 0;
  if (!(std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped_pages >> resident_pages)) {
    throw std::runtime_error("cannot read the resident size from /proc");
  }
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

inline void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

inline asio::awaitable<void> echo(session peer) {
  for (;;) {
    const message arrived = co_await peer.async_receive();
    co_await peer.async_send(arrived.bytes());
  }
}

inline asio::awaitable<void> receive_for_ever(session peer) {
  for (;;) co_await peer.async_receive();
}

/// Starts `Serve` in another process, and gives what an `Experiment` against it finds.
template <class Experiment, void (*Serve)(const arguments&, const measure::announce&)>
std::vector<figures> run_against_server(const arguments& given) {
  measure::local_server server([&given](const measure::announce& listening) { Serve(given, listening); });
  asio::io_context io{1};
  Experiment trial(runtime(io, {.provider = given.provider}), given, server);
  std::vector<figures> results;
  asio::co_spawn(io, trial.run(), [&](const std::exception_ptr& failure, figures found) {
    rethrow(failure);
    results.push_back(std::move(found));
    io.stop();
  });
  io.run();
  server.stop();
  return results;
}

}  // namespace cofab::bench
